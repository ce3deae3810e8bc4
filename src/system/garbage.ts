const COLLECT_AFTER_BYTES = 2 << 20;

let uncollectedBytes = 0;

/**
 * Tells of large buffers and strings that are no longer needed. Left alone, Bun lets tens of megabytes of them gather,
 * which a small device does not have. A collection takes a few milliseconds.
 */
export function noteGarbage(bytes: number): void {
  uncollectedBytes += bytes;
  if (uncollectedBytes < COLLECT_AFTER_BYTES) return;
  uncollectedBytes = 0;
  Bun.gc(true);
}
