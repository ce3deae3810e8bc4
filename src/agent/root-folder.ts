import { join } from "node:path";
import { unwritable } from "../identity/store.ts";
import { ProblemError } from "../problems/problem.ts";
import { sleep } from "../system/async.ts";
import type { Cancel } from "../system/clock.ts";
import { orMissing } from "../system/disk.ts";
import { ensureFolder } from "../system/durable.ts";
import type { Libc } from "../system/libc.ts";
import { lockFolder } from "../system/lock.ts";
import type { System } from "../system/system.ts";

/** `--once` takes the lock for an instant to see whether it is free, so the agent tries more than once. */
const LOCK_TRIES = 4;
const LOCK_RETRY_MS = 100;

/** It exists from the first step of `limpet reset` to the last, so that half a node never runs or joins. */
export function resetMarker(rootDir: string): string {
  return join(rootDir, "resetting");
}

export function isResetUnfinished(rootDir: string): Promise<boolean> {
  return Bun.file(resetMarker(rootDir)).exists();
}

/** Makes the root folder, and holds it until the result is called or this process ends. */
export async function claimRootFolder(
  folder: string,
  system: System,
  libc: Libc | undefined,
  signal: AbortSignal,
): Promise<Cancel> {
  try {
    await ensureFolder(system.disk, folder);
    await system.disk.list(folder);
  } catch (error) {
    throw unwritable(folder, error);
  }
  for (let tries = 1; ; tries++) {
    const unlock = await lockFolder(libc, folder);
    if (unlock) return unlock;
    if (tries === LOCK_TRIES) throw new ProblemError("agent-running", `another limpet is already running on ${folder}`);
    await sleep(system.clock, LOCK_RETRY_MS, signal);
  }
}

export async function isRootFolderClaimed(folder: string, libc: Libc | undefined): Promise<boolean> {
  const claimed = lockFolder(libc, folder).then((unlock) => {
    unlock?.();
    return !unlock;
  });
  return (await orMissing(claimed)) ?? false;
}
