/** What systemd starts the agent from: the binary, the unit, its drop-ins and its environment files. */
import { stat } from "node:fs/promises";
import { join } from "node:path";
import * as v from "valibot";
import { orMissing } from "../system/disk.ts";
import type { System } from "../system/system.ts";
import { MAX_FILE_BYTES } from "../values/yaml.ts";
import { BINARY, ENVIRONMENT_DROP_IN, installedBinary } from "./files.ts";
import { attempt, environmentFiles, isBooted, SERVICE } from "./service.ts";

/** systemd's search path, without the folders that it fills itself. */
const UNIT_FOLDERS = [
  ...["/etc", "/run"].flatMap((root) => [`${root}/systemd/system`, `${root}/systemd/system.control`]),
  "/usr/local/lib/systemd/system",
  "/usr/lib/systemd/system",
];

export const Installation = v.object({
  version: v.literal(1),
  /** `stamp` changes with any write to the file, which spares reading it at each start. */
  binary: v.object({ path: v.string(), stamp: v.string() }),
  files: v.record(v.string(), v.object({ base64: v.string(), mode: v.number() })),
  /** The environment files, one after the other, in base64. */
  environment: v.string(),
  /** As `systemctl cat` prints it, which also has the drop-ins for all services. */
  unitText: v.string(),
});
export type Installation = v.InferOutput<typeof Installation>;

export async function stampOf(path: string): Promise<string> {
  const stats = await orMissing(stat(path));
  return stats ? `${stats.size}:${stats.ctimeMs}` : "";
}

export async function readUnitFiles({ disk }: System): Promise<Installation["files"]> {
  const paths = UNIT_FOLDERS.map((folder) => join(folder, SERVICE));
  for (const folder of paths.map((unit) => `${unit}.d`)) {
    const names = (await orMissing(disk.list(folder))) ?? [];
    paths.push(...names.filter((name) => /^[^.].*\.conf$/.test(name)).map((name) => join(folder, name)));
  }
  const files: Installation["files"] = {};
  for (const path of paths.filter((each) => each !== ENVIRONMENT_DROP_IN)) {
    const stats = await orMissing(stat(path));
    if (!stats?.isFile()) continue;
    // Of a file that is too large to be meant, it is enough to know that it is there.
    const bytes = stats.size > MAX_FILE_BYTES ? Buffer.alloc(0) : await disk.read(path, MAX_FILE_BYTES);
    files[path] = { base64: bytes.toString("base64"), mode: stats.mode & 0o777 };
  }
  return files;
}

export async function readEnvironment(system: System): Promise<string> {
  const contents = (await environmentFiles(system, SERVICE)).map((bytes) => bytes.toString("latin1"));
  return btoa(contents.join("\n"));
}

export async function readUnitText(system: System): Promise<string> {
  return (await isBooted()) ? (await attempt(system, ["systemctl", "cat", SERVICE])).stdout : "";
}

export async function readInstallation(system: System): Promise<Installation> {
  const path = (await installedBinary()) ?? BINARY;
  return {
    version: 1,
    binary: { path, stamp: await stampOf(path) },
    files: await readUnitFiles(system),
    environment: await readEnvironment(system),
    unitText: await readUnitText(system),
  };
}
