/** Unmounts and removes what is under a path, and reaches no mount and no file outside it. */
import * as fs from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { orMissing } from "../../system/disk.ts";
import { codeOf, messageOf } from "../../system/errors.ts";
import { isUnder, type MountEntry, mountsUnder } from "../../system/mount-table.ts";
import type { Tool } from "./programs.ts";

const { O_DIRECTORY, O_NOFOLLOW, O_RDONLY } = fs.constants;
/** A folder below this depth is moved to the top, so that neither descriptors nor paths grow with a tree's depth. */
const MAX_DEPTH = 16;
const UNLINKS_AT_ONCE = 8;
/** When a mount point is removed in one namespace, the kernel drops its mounts in all others, and tells no peer. */
const DROP_MOUNT_POINT = 'while umount -l "$1" 2>/dev/null; do :; done; rmdir "$1" 2>/dev/null || rm "$1"';

/**
 * An unmount spreads to the peers of the mount that lies beneath it. A bind mount is a peer of its source, so to unmount
 * the copy of a disk that shows inside one would unmount the disk itself. Slaves have no such peers.
 */
async function detach(tool: Tool, point: string, tree: MountEntry[]): Promise<void> {
  const carriesPeers = (mounts: MountEntry[]): boolean =>
    mounts.some(({ id, shared }) => shared && mounts.some(({ parentId }) => parentId === id));
  if (carriesPeers(tree)) {
    await tool(["mount", "--make-rslave", point]);
    // A mount that another one covers cannot be named, and so cannot be made a slave.
    if (carriesPeers(await mountsUnder(point)))
      return void (await tool(["unshare", "-m", "--propagation", "private", "sh", "-c", DROP_MOUNT_POINT, "-", point]));
  }
  for (const _ of tree.filter((mount) => mount.point === point)) await tool(["umount", "-l", point]);
}

/** Throws unless nothing is mounted there any more. The path must have no link in it. */
export async function unmountAll(tool: Tool, path: string): Promise<void> {
  const mounts = await mountsUnder(path);
  if (mounts.length === 0) return;
  const points = [...new Set(mounts.map(({ point }) => point))];
  let cause = "";
  for (const top of points.filter((point) => !points.some((other) => other !== point && isUnder(other, point)))) {
    const tree = mounts.filter(({ point }) => isUnder(top, point));
    await detach(tool, top, tree).catch((error) => {
      cause ||= `: ${messageOf(error)}`;
    });
  }
  const [left] = await mountsUnder(path);
  if (left) throw new Error(`cannot unmount ${left.point}, so ${path} is left in place${cause}`);
}

/** Says whether it is gone. False is for a folder that holds something. A mount point throws, and so is never entered. */
async function removeIfBare(path: string | Buffer): Promise<boolean> {
  try {
    await fs.unlink(path).catch((error) => (codeOf(error) === "EISDIR" ? fs.rmdir(path) : Promise.reject(error)));
  } catch (error) {
    if (codeOf(error) === "ENOTEMPTY") return false;
    if (codeOf(error) !== "ENOENT") throw error;
  }
  return true;
}

/** A container may swap a folder for a link meanwhile, so each is reached through its parent's descriptor. */
async function empty(folder: string | Buffer, depth: number, postpone: (path: Buffer) => Promise<void>): Promise<void> {
  await using handle = await fs.open(folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
  const opened = `/proc/self/fd/${handle.fd}`;
  // Latin-1 keeps a name's bytes, which need not be UTF-8.
  const names = await fs.readdir(opened, "latin1");
  while (names.length > 0) {
    const paths = names.splice(-UNLINKS_AT_ONCE).map((name) => Buffer.from(`${opened}/${name}`, "latin1"));
    // All must have ended before the descriptor is closed, since its number may then lead anywhere.
    const outcomes = await Promise.allSettled(paths.map(removeIfBare));
    for (const [at, path] of paths.entries()) {
      const outcome = outcomes[at];
      if (outcome?.status !== "fulfilled") throw outcome?.reason;
      if (outcome.value) continue;
      await (depth < MAX_DEPTH ? empty(path, depth + 1, postpone).then(() => fs.rmdir(path)) : postpone(path));
    }
  }
}

async function removeFolder(path: string): Promise<void> {
  for (let hasMore = true; hasMore; ) {
    if (await removeIfBare(path)) return;
    hasMore = false;
    await empty(path, 0, (deep) => {
      hasMore = true;
      return fs.rename(deep, join(path, crypto.randomUUID()));
    });
  }
  await fs.rmdir(path);
}

export async function removeTree(tool: Tool, given: string): Promise<void> {
  // Most are files, for which the mount table need not be read.
  if (await removeIfBare(given).catch(() => false)) return;
  if (!(await orMissing(fs.lstat(given)))) return;
  const path = join(await fs.realpath(dirname(given)), basename(given));
  await unmountAll(tool, path);
  await removeFolder(path).catch((error) => {
    throw new Error(`cannot remove ${path}: ${codeOf(error) ?? messageOf(error)}`, { cause: error });
  });
}
