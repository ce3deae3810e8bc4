/** A volume with `mountPropagation` must lie on a shared mount. systemd makes every mount so, and other inits do not. */
import { mkdir } from "node:fs/promises";
import { type Problem, problem } from "../../problems/problem.ts";
import { messageOf } from "../../system/errors.ts";
import { isUnder, mountTable } from "../../system/mount-table.ts";
import { resolveExisting } from "./host-paths.ts";
import type { Tool } from "./programs.ts";

/** `in-use` is private too, and has volumes mounted in it, which a new mount on top would hide. */
type Propagation = "shared" | "private-mount" | "private" | "in-use";

export async function propagationOf(folder: string): Promise<Propagation> {
  const path = await resolveExisting(folder);
  const table = await mountTable();
  const above = table.filter(({ point }) => isUnder(point, path));
  const holder = above.sort((a, b) => a.point.length - b.point.length).at(-1);
  if (holder?.shared) return "shared";
  if (holder?.point === path) return "private-mount";
  return table.some(({ point }) => isUnder(path, point)) ? "in-use" : "private";
}

export function notShared(folder: string, why = "pods' volumes are mounted in it already"): Problem {
  const message = `${folder} is not a shared mount, so a volume with mountPropagation cannot start: ${why}`;
  return problem("mount-not-shared", message);
}

/** Makes the folder a shared mount, unless it is on one. Gives the problem if it cannot. */
export async function share(tool: Tool, folder: string): Promise<Problem | undefined> {
  try {
    const propagation = await propagationOf(folder);
    if (propagation === "shared") return undefined;
    if (propagation === "in-use") return notShared(folder);
    await mkdir(folder, { recursive: true, mode: 0o750 });
    if (propagation === "private") await tool(["mount", "--bind", folder, folder]);
    await tool(["mount", "--make-rshared", folder]);
    return undefined;
  } catch (error) {
    return notShared(folder, messageOf(error));
  }
}
