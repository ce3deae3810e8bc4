import { dirname } from "node:path";
import type { Settings } from "../config/settings.ts";
import { unwritable } from "../identity/store.ts";
import type { Finding } from "../problems/checklist.ts";
import { problem } from "../problems/problem.ts";
import type { Disk } from "../system/disk.ts";
import { codeOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { formatBytes } from "../values/quantity.ts";

const LOW_BYTES = 10_000_000;
const LOW_SHARE = 0.05;

/** Resolves to whether the folder exists. A missing one is no error, so long as it could be created. */
async function checkFolder(disk: Disk, folder: string): Promise<boolean> {
  for (let path = folder; ; path = dirname(path)) {
    try {
      await disk.list(path);
      await disk.checkWritable(path);
      return path === folder;
    } catch (error) {
      if (codeOf(error) !== "ENOENT" || path === "/") throw unwritable(folder, error);
    }
  }
}

/** Checks that the state folders are writable and have room, without writing to them. */
export async function checkStateFolders(
  settings: Settings,
  certDir: string,
  { disk, machine }: System,
): Promise<Finding> {
  const exists = await checkFolder(disk, settings.rootDir);
  await checkFolder(disk, certDir);
  const usage = (await machine.usage(settings.rootDir)).disk;
  const detail = exists ? settings.rootDir : `${settings.rootDir} can be made`;
  if (!usage) return { detail };
  const { bytes, inodes } = usage;
  const free = `${formatBytes(bytes.available)} of ${formatBytes(bytes.total)} free`;
  const fewInodes = inodes.available < inodes.total * LOW_SHARE;
  const low = fewInodes || bytes.available < Math.max(LOW_BYTES, bytes.total * LOW_SHARE);
  const message = `the disk of ${settings.rootDir} has ${fewInodes ? `${inodes.available} inodes free` : free}`;
  return { detail: `${detail}, ${free}`, warning: low ? problem("disk-nearly-full", message) : undefined };
}
