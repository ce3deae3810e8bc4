/** Takes over the volumes that a kubelet made, so that its containers, which have them mounted, need no restart. */
import * as fs from "node:fs/promises";
import { dirname, join } from "node:path";
import { orMissing } from "../../system/disk.ts";
import { codeOf } from "../../system/errors.ts";
import { mountTable } from "../../system/mount-table.ts";
import type { AdoptedVolume } from "../host/host.ts";
import type { Tool } from "../host/programs.ts";
import { removeTree } from "../host/removal.ts";

const list = async (folder: string): Promise<string[]> => (await orMissing(fs.readdir(folder))) ?? [];

/** Says whether the kubelet's folder must stay, because the volume is only a link to it. */
async function adopt(tool: Tool, source: string, { path, inMemory }: AdoptedVolume): Promise<boolean> {
  if ((await orMissing(fs.lstat(path)))?.isSymbolicLink()) return true;
  const real = await fs.realpath(source);
  // After a reboot nothing is left of a volume in memory.
  if (inMemory && !(await mountTable()).some(({ point }) => point === real)) return false;
  await removeTree(tool, path);
  await fs.mkdir(inMemory ? path : dirname(path), { recursive: true, mode: 0o750 });
  try {
    await (inMemory ? tool(["mount", "--bind", real, path]) : fs.rename(real, path));
    return false;
  } catch (error) {
    if (codeOf(error) !== "EXDEV") throw error;
    await fs.symlink(real, path);
    return true;
  }
}

/** A container keeps what it has mounted, whatever becomes of the path that it came from. */
export async function adoptVolumes(tool: Tool, folder: string, volumes: AdoptedVolume[]): Promise<void> {
  await removeTree(tool, join(folder, "volume-subpaths"));
  for (const plugin of await list(join(folder, "volumes"))) {
    for (const name of await list(join(folder, "volumes", plugin))) {
      const source = join(folder, "volumes", plugin, name);
      const isPlain = /~(empty-dir|configmap|secret|projected|downward-api)$/.test(plugin);
      const volume = isPlain && volumes.find((it) => it.name === name);
      if (!volume || !(await adopt(tool, source, volume))) await removeTree(tool, source);
    }
  }
}
