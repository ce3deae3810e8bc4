import type { Duplex } from "node:stream";
import type { Cancel, Clock } from "../system/clock.ts";

/** A SPDY ping, in hexadecimal, is this and four bytes more. It may come in pieces, and the next waits for its answer. */
const PING_HEADER = "8003000600000004";
const PING_BYTES = 12;
/** A caller that has kept up for this long has taken all that the runtime had queued. */
const CAUGHT_UP_MS = 1000;

/**
 * The runtime closes its socket when a command ends, with megabytes still queued for a slow link. A ping would reset
 * that socket and lose them, so it waits while the output lags. Anything else goes at once: it may be a Ctrl-C.
 * Call this before piping the two together.
 */
export function delayPingsWhileBehind(clock: Clock, caller: Duplex, runtime: Duplex): void {
  let behind = false;
  let held = "";
  let cancel: Cancel | undefined;
  const release = (): void => {
    held = "";
    while (runtime.writableCorked) runtime.uncork();
  };
  caller.on("data", (chunk: Buffer) => {
    if (!behind) return;
    held += chunk.toString("hex", 0, PING_BYTES + 1);
    if (held.length <= 2 * PING_BYTES && PING_HEADER.startsWith(held.slice(0, PING_HEADER.length))) runtime.cork();
    else release();
  });
  runtime.on("pause", () => {
    behind = true;
  });
  runtime.on("resume", () => {
    cancel?.();
    cancel = clock.after(CAUGHT_UP_MS, () => {
      behind = runtime.isPaused();
      if (!behind) release();
    });
  });
}
