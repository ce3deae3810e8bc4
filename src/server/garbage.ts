/**
 * Each piece of a log or a session leaves a dead buffer behind, and the runtime would let over 20 MiB of them gather.
 * A collection takes a few milliseconds, so one for each 2 MB is not felt at the speed of a device's link.
 */
const COLLECT_EVERY_BYTES = 2_000_000;

/** The heap is the process's, so all streams share one count. */
let movedBytes = 0;

export function collectGarbageAfter(bytes: number): void {
  movedBytes += bytes;
  if (movedBytes < COLLECT_EVERY_BYTES) return;
  movedBytes = 0;
  Bun.gc(true);
}
