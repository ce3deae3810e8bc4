/** Gives a volume's files to a pod's fsGroup, with the modes that the kubelet gives them. */

import type { Stats } from "node:fs";
import * as fs from "node:fs/promises";
import { orMissing } from "../../system/disk.ts";
import { codeOf, reasonOf } from "../../system/errors.ts";
import { O_PATH } from "./mounts.ts";

/** Each level holds two descriptors. */
const MAX_DEPTH = 256;
/** These may pass. Any other error says that the file takes no owner, as on FAT, and keeps no pod from starting. */
const WORTH_RETRYING = ["ENOSPC", "EDQUOT", "EIO", "ENOMEM"];

function wantedMode(found: Stats): number {
  return (found.mode & 0o7777) | (found.isDirectory() ? 0o2770 : 0o660);
}

function isGiven(found: Stats, group: number): boolean {
  return found.gid === group && (found.mode & 0o7777) === wantedMode(found);
}

/**
 * It follows no link and enters no other file system. A container may swap a file for a link meanwhile, so each is
 * changed through its descriptor. The top is changed last, and so shows that the whole was done.
 */
export async function giveToGroup(
  volume: string,
  group: number,
  trustTop: boolean,
  signal: AbortSignal,
): Promise<void> {
  const top = await fs.stat(volume);
  if (trustTop && isGiven(top, group)) return;
  async function visit(path: string | Buffer, depth: number): Promise<void> {
    signal.throwIfAborted();
    if (depth > MAX_DEPTH) throw new Error(`cannot apply fsGroup: ${volume} has folders over ${MAX_DEPTH} deep`);
    await using file = await orMissing(fs.open(path, O_PATH | fs.constants.O_NOFOLLOW));
    const found = await file?.stat();
    if (!file || !found || (found.isDirectory() && found.dev !== top.dev)) return;
    const opened = `/proc/self/fd/${file.fd}`;
    // Latin-1 keeps a name's bytes, which need not be UTF-8.
    for await (const { name } of found.isDirectory() ? await fs.opendir(opened, { encoding: "latin1" }) : [])
      await visit(Buffer.from(`${opened}/${name}`, "latin1"), depth + 1);
    if (isGiven(found, group)) return;
    await (found.isSymbolicLink()
      ? fs.lchown(path, -1, group)
      : fs.chown(opened, -1, group).then(() => fs.chmod(opened, wantedMode(found)))
    ).catch((error) => {
      if (WORTH_RETRYING.includes(codeOf(error) ?? ""))
        throw new Error(`cannot apply fsGroup to ${volume}: ${reasonOf(error)}`);
    });
  }
  await visit(await fs.realpath(volume), 0);
}
