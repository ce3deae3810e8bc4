import { onAbort } from "../system/async.ts";
import type { Cancel, Clock } from "../system/clock.ts";

/** How long an address may be silent before the next is tried beside it. */
const SILENT_MS = 500;
/** The same, once it has shown progress. */
const PROGRESSING_MS = 3000;

/**
 * Tries addresses in order, without letting one that hangs hold up the others. The first success wins and the rest
 * are aborted. If all fail, the error is that of the one that got furthest.
 */
export function firstToSucceed<T>(
  clock: Clock,
  addresses: string[],
  attempt: (address: string, signal: AbortSignal, progressed: () => void) => Promise<T>,
  discard: (late: T) => void,
  signal: AbortSignal,
): Promise<T> {
  const { promise, resolve, reject } = Promise.withResolvers<T>();
  const waiting = [...addresses];
  const running = new Set<AbortController>();
  let best: { error: unknown; progressed: boolean } | undefined;
  let cancelTimer: Cancel = () => {};

  const stopAll = (): void => {
    waiting.length = 0;
    cancelTimer();
    for (const each of running) each.abort(signal.reason ?? "another address answered");
    running.clear();
  };
  const nextIn = (delayMs: number): void => {
    cancelTimer();
    if (waiting.length > 0) cancelTimer = clock.after(delayMs, next);
  };
  function next(): void {
    const address = waiting.shift();
    if (address === undefined) {
      if (running.size === 0) reject(best?.error);
      return;
    }
    const own = new AbortController();
    let progressed = false;
    running.add(own);
    nextIn(SILENT_MS);
    attempt(address, own.signal, () => {
      progressed = true;
      nextIn(PROGRESSING_MS);
    }).then(
      (result) => {
        if (!running.delete(own)) return discard(result);
        stopAll();
        resolve(result);
      },
      (error: unknown) => {
        if (!best || (progressed && !best.progressed)) best = { error, progressed };
        if (running.delete(own)) next();
      },
    );
  }

  const detach = onAbort(signal, () => {
    stopAll();
    reject(signal.reason);
  });
  next();
  return promise.finally(detach);
}
