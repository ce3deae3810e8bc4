/** The kubelet's `--config-dir`. */
import { join, resolve } from "node:path";
import type { Disk } from "../system/disk.ts";
import { codeOf, reasonOf } from "../system/errors.ts";
import { type Arguments, lastUse } from "./arguments.ts";
import { ConfigError, readConfigFile } from "./config-error.ts";
import type { ConfigText } from "./config-file.ts";

const MAX_ENTRIES = 256;

/** The files named *.conf, in the folder and below it, in the order of their names. */
export async function readDropIns(args: Arguments, disk: Disk): Promise<ConfigText[]> {
  const named = lastUse(args, "config-dir");
  if (!named) return [];
  const top = resolve(named);
  const found: ConfigText[] = [];
  let entries = 0;
  const visit = async (path: string): Promise<void> => {
    if (entries++ > MAX_ENTRIES)
      throw new ConfigError("--config-dir", `${top} has over ${MAX_ENTRIES} entries`, "Name the drop-ins' own folder.");
    // As for the kubelet, a link to a folder is not entered, so a mounted ConfigMap is read once.
    const isLink = path !== top && (await disk.readlink(path).catch(() => undefined)) !== undefined;
    const names = isLink
      ? undefined
      : await disk.list(path).catch((error: unknown) => {
          if (path !== top && codeOf(error) === "ENOTDIR") return undefined;
          const remedy = "Check the path and its permissions.";
          throw new ConfigError("--config-dir", `cannot read ${path}: ${reasonOf(error)}`, remedy);
        });
    if (names) for (const name of names.sort()) await visit(join(path, name));
    else if (path.endsWith(".conf"))
      found.push({ path, isDropIn: true, bytes: await readConfigFile(disk, "--config-dir", path) });
  };
  await visit(top);
  return found;
}
