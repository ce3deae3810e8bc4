import { onAbort } from "../../system/async.ts";
import type { Cancel, Clock } from "../../system/clock.ts";

/** How long a candidate may be silent before the next is tried beside it. */
const SILENT_MS = 500;
/** The same once it has shown progress, plus this many times what that took: a handshake is a few round trips. */
const PROGRESSING = { ms: 1000, roundTrips: 4 };

/** A candidate succeeds, or gives its place in the list to others. */
export type Outcome<Candidate, T> = { result: T } | { instead: Candidate[] };

/**
 * Tries candidates in order, without letting one that hangs hold up the others. The first success wins and the rest
 * are aborted. If all fail, the error is that of the one that got furthest.
 */
export function firstToSucceed<Candidate, T>(
  clock: Clock,
  candidates: Candidate[],
  attempt: (candidate: Candidate, signal: AbortSignal, progressed: () => void) => Promise<Outcome<Candidate, T>>,
  discard: (late: T) => void,
  signal: AbortSignal,
): Promise<T> {
  const { promise, resolve, reject } = Promise.withResolvers<T>();
  const waiting = [...candidates];
  /** In the order that they began. */
  const running = new Set<{ candidate: Candidate; stop: AbortController; progressed: boolean }>();
  let best: { error: unknown; progressed: boolean } | undefined;
  let cancelTimer: Cancel = () => {};

  const stopAll = (): void => {
    waiting.length = 0;
    cancelTimer();
    for (const { stop } of running) stop.abort(signal.reason ?? "another answered");
    running.clear();
  };
  const nextIn = (delayMs: number): void => {
    cancelTimer();
    if (waiting.length > 0) cancelTimer = clock.after(delayMs, next);
  };
  function next(): void {
    const candidate = waiting.shift();
    if (candidate === undefined) {
      if (running.size === 0) reject(best?.error);
      return;
    }
    const own = { candidate, stop: new AbortController(), progressed: false };
    const startedMs = clock.monotonicMs();
    const progressed = (): void => {
      if (!running.has(own)) return;
      own.progressed = true;
      // It was only far away. Those begun after it go back in line before they cost a handshake.
      const later = [...running].slice([...running].indexOf(own) + 1).filter((other) => !other.progressed);
      for (const other of later) if (running.delete(other)) other.stop.abort("another answered");
      waiting.unshift(...later.map((other) => other.candidate));
      nextIn(PROGRESSING.ms + PROGRESSING.roundTrips * (clock.monotonicMs() - startedMs));
    };
    running.add(own);
    nextIn(SILENT_MS);
    attempt(candidate, own.stop.signal, progressed).then(
      (outcome) => {
        const isWanted = running.delete(own);
        if ("instead" in outcome) {
          if (!isWanted) return;
          waiting.unshift(...outcome.instead);
          return next();
        }
        if (!isWanted) return discard(outcome.result);
        stopAll();
        resolve(outcome.result);
      },
      (error: unknown) => {
        if (!running.delete(own)) return;
        if (!best || (own.progressed && !best.progressed)) best = { error, progressed: own.progressed };
        next();
      },
    );
  }

  const detach = onAbort(signal, () => {
    stopAll();
    reject(signal.reason);
  });
  if (!signal.aborted) next();
  return promise.finally(detach);
}
