import { isIP } from "node:net";
import { join } from "node:path";
import { sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Files } from "../host/host.ts";

/** By default host-local keeps a folder here for each network, and in it a file for each address. It syncs none. */
const NETWORKS = "/var/lib/cni/networks";
/** It makes the file and then writes the sandbox's id, so a new lease is blank for a moment. */
const SECOND_LOOK_MS = 5000;

async function blankOnes(files: Files, paths: string[]): Promise<string[]> {
  const blank: string[] = [];
  for (const path of paths) {
    const size = await files.sizeOf(path);
    if (size !== undefined && /^\0*$/.test(await files.readTail(path, 4096))) blank.push(path);
  }
  return blank;
}

/** A lease that a power cut has left blank names no sandbox, so the plugin would never free its address. */
export async function freeBlankLeases(files: Files, clock: Clock, signal: AbortSignal): Promise<void> {
  const leases: string[] = [];
  for (const folder of (await files.list(NETWORKS)).map((name) => join(NETWORKS, name))) {
    const isFolder = (await files.sizeOf(folder)) === undefined;
    if (isFolder) leases.push(...(await files.list(folder)).filter(isIP).map((name) => join(folder, name)));
  }
  const blank = await blankOnes(files, leases);
  if (blank.length === 0) return;
  await sleep(clock, SECOND_LOOK_MS, signal);
  for (const path of await blankOnes(files, blank)) await files.remove(path);
}
