import { basename, dirname, join } from "node:path";
import { type Disk, orMissing } from "./disk.ts";
import { codeOf } from "./errors.ts";

/** Makes a folder and its missing parents, so that they survive a power cut. */
export async function ensureFolder(disk: Disk, path: string): Promise<void> {
  try {
    await disk.mkdir(path);
  } catch (error) {
    if (codeOf(error) === "EEXIST") return;
    if (codeOf(error) !== "ENOENT") throw error;
    await ensureFolder(disk, dirname(path));
    await disk.mkdir(path);
  }
  await disk.sync(dirname(path));
}

/**
 * Replaces a file so that a power cut at any instant leaves either the old content or the new, whole.
 * Writes nothing if the content is the same. The caller owes that two writes to one path do not overlap.
 */
export async function writeDurably(disk: Disk, path: string, data: string | Uint8Array, mode = 0o600): Promise<void> {
  const bytes = Buffer.from(data);
  const old = await disk.read(path, bytes.length).catch(() => undefined);
  if (old?.equals(bytes)) return;
  const folder = dirname(path);
  const scratch = join(folder, `.${basename(path)}.tmp`);
  await ensureFolder(disk, folder);
  await disk.remove(scratch);
  try {
    await disk.create(scratch, bytes, mode);
    await disk.sync(scratch);
    await disk.rename(scratch, path);
  } catch (error) {
    await disk.remove(scratch).catch(() => {});
    throw error;
  }
  await disk.sync(folder);
}

export async function removeDurably(disk: Disk, path: string): Promise<void> {
  await disk.remove(path);
  await orMissing(disk.sync(dirname(path)));
}
