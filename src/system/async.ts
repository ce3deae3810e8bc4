import type { Cancel, Clock } from "./clock.ts";

/** The timeout for a wait that should end only when something wakes it. */
export const IDLE_MS = 3_600_000;

/** Calls `action` when the signal aborts, or at once if it already has. */
export function onAbort(signal: AbortSignal, action: () => void): Cancel {
  if (signal.aborted) action();
  else signal.addEventListener("abort", action, { once: true });
  return (): void => signal.removeEventListener("abort", action);
}

/** Stops waiting for `work` when the signal aborts. The work itself goes on. */
export function abortable<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise<T>((resolve, reject) => {
    const detach = onAbort(signal, () => reject(signal.reason));
    work.then(resolve, reject).finally(detach);
  });
}

/** Rejects with the signal's reason if it aborts first. */
export function sleep(clock: Clock, delayMs: number, signal: AbortSignal): Promise<void> {
  const { promise, resolve } = Promise.withResolvers<void>();
  return abortable(promise, signal).finally(clock.after(delayMs, resolve));
}

/** Runs `work` with a signal that aborts with `parent`, and also once `work` is over, so nothing it began outlives it. */
export async function scoped<T>(
  parent: AbortSignal,
  work: (signal: AbortSignal, abort: (reason: unknown) => void) => Promise<T>,
): Promise<T> {
  const scope = new AbortController();
  const detach = onAbort(parent, () => scope.abort(parent.reason));
  try {
    return await abortable(
      work(scope.signal, (reason) => scope.abort(reason)),
      scope.signal,
    );
  } finally {
    detach();
    scope.abort("finished");
  }
}

/** Runs `work` for at most `timeoutMs`, then aborts it and rejects with `late()`. */
export function withDeadline<T>(
  clock: Clock,
  timeoutMs: number,
  parent: AbortSignal,
  late: () => Error,
  work: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  return scoped(parent, (signal, abort) => {
    onAbort(
      signal,
      clock.after(timeoutMs, () => abort(late())),
    );
    return work(signal);
  });
}

/** Whether `work` settles, either way, within `timeoutMs`. */
export function settlesWithin(clock: Clock, timeoutMs: number, work: Promise<unknown>): Promise<boolean> {
  const { promise, resolve } = Promise.withResolvers<boolean>();
  const settled = (): void => resolve(true);
  work.then(settled, settled);
  return promise.finally(clock.after(timeoutMs, () => resolve(false)));
}

/** Tells any number of listeners that something happened. */
export class Topic<T = void> {
  readonly #listeners = new Set<(value: T) => void>();

  subscribe(listener: (value: T) => void): Cancel {
    this.#listeners.add(listener);
    return (): void => void this.#listeners.delete(listener);
  }

  publish(value: T): void {
    for (const listener of [...this.#listeners]) listener(value);
  }

  /** Waits for the next publication, or for `timeoutMs`, which may be Infinity. Says whether there was one. */
  async next(clock: Clock, timeoutMs: number, signal: AbortSignal): Promise<boolean> {
    const { promise, resolve } = Promise.withResolvers<boolean>();
    const unsubscribe = this.subscribe(() => resolve(true));
    const cancel = timeoutMs === Infinity ? undefined : clock.after(timeoutMs, () => resolve(false));
    try {
      return await abortable(promise, signal);
    } finally {
      unsubscribe();
      cancel?.();
    }
  }
}

/** One loop's alarm clock. A ring while the loop is busy is remembered, so no wake-up is lost. */
export class Wakeup {
  readonly #rung = new Topic();
  #pending = false;

  readonly ring = (): void => {
    this.#pending = true;
    this.#rung.publish();
  };

  /** Waits for a ring, or for `timeoutMs`. Says whether it rang. */
  async wait(clock: Clock, timeoutMs: number, signal: AbortSignal): Promise<boolean> {
    signal.throwIfAborted();
    if (!this.#pending) await this.#rung.next(clock, timeoutMs, signal);
    const rang = this.#pending;
    this.#pending = false;
    return rang;
  }
}

/** Lets a fixed number of tasks run at once; the others wait in order. */
export class Slots {
  readonly #waiting = new Set<() => void>();
  #free: number;

  constructor(count: number) {
    this.#free = count;
  }

  /** Resolves to the function that gives the slot back. Calling that twice is harmless. */
  take(signal: AbortSignal): Promise<Cancel> {
    return new Promise<Cancel>((resolve, reject) => {
      if (signal.aborted) return reject(signal.reason);
      let held = true;
      const release = (): void => {
        if (held) this.#handOn();
        held = false;
      };
      if (this.#free > 0) {
        this.#free--;
        return resolve(release);
      }
      const grant = (): void => {
        detach();
        resolve(release);
      };
      const detach = onAbort(signal, () => {
        this.#waiting.delete(grant);
        reject(signal.reason);
      });
      this.#waiting.add(grant);
    });
  }

  #handOn(): void {
    const [next] = this.#waiting;
    if (next) {
      this.#waiting.delete(next);
      next();
    } else this.#free++;
  }
}
