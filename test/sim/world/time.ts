/** Simulated time: one queue of events, and a device's view of it. */
import type { Cancel, Clock } from "../../../src/system/clock.ts";

export const SECOND = 1000;
export const MINUTE = 60 * SECOND;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;

/** More events than this at one instant are a loop that never waits. */
const MAX_EVENTS_AT_ONCE = 10_000;

export class Dice {
  #state: number;

  constructor(seed: number | string) {
    this.#state = Bun.hash.crc32(String(seed));
  }

  readonly random = (): number => {
    this.#state = (this.#state + 0x9e3779b9) | 0;
    let mixed = Math.imul(this.#state ^ (this.#state >>> 16), 0x21f0aaad);
    mixed = Math.imul(mixed ^ (mixed >>> 15), 0x735a2d97);
    return ((mixed ^ (mixed >>> 15)) >>> 0) / 2 ** 32;
  };

  /** A whole number from `min` to `max`. */
  between(min: number, max: number): number {
    return min + Math.floor(this.random() * (max - min + 1));
  }

  chance(share: number): boolean {
    return this.random() < share;
  }

  pick<T>(choices: readonly T[]): T {
    return choices[this.between(0, choices.length - 1)] as T;
  }
}

interface Event {
  atMs: number;
  action(): void;
}

/** Lets every promise that can settle do so. Nothing in the world waits for real I/O, so that is all of them. */
const settle = (): Promise<void> => new Promise((resolve) => setImmediate(resolve));

export class Time {
  /** Since the world began. */
  elapsedMs = 0;
  /** Each is called after every step, and throws to end the run. */
  readonly checks: (() => void)[] = [];
  /** Latest first. It holds a few dozen events, too few for a heap to pay. */
  readonly #queue: Event[] = [];

  constructor(private readonly epochMs = Date.UTC(2030, 0, 1)) {}

  /** The true date, which is the cluster's. */
  get dateMs(): number {
    return this.epochMs + this.elapsedMs;
  }

  after(delayMs: number, action: () => void): Cancel {
    const event = { atMs: this.elapsedMs + Math.max(0, Math.ceil(delayMs)), action };
    this.#queue.splice(this.#queue.findLastIndex(({ atMs }) => atMs > event.atMs) + 1, 0, event);
    return (): void => {
      const at = this.#queue.lastIndexOf(event);
      if (at >= 0) this.#queue.splice(at, 1);
    };
  }

  every(periodMs: number, action: () => void): Cancel {
    const tick = (): void => {
      cancel = this.after(periodMs, tick);
      action();
    };
    let cancel = this.after(periodMs, tick);
    return (): void => cancel();
  }

  /** Runs for `spanMs`, or until `done`. Says whether it was done. */
  async run(spanMs: number, done: () => boolean = () => false): Promise<boolean> {
    const endMs = this.elapsedMs + Math.ceil(spanMs);
    for (let atOnce = 0; ; ) {
      await settle();
      for (const check of this.checks) check();
      if (done()) return true;
      const next = this.#queue.at(-1);
      if (!next || next.atMs > endMs) break;
      this.#queue.pop();
      atOnce = next.atMs === this.elapsedMs ? atOnce + 1 : 0;
      if (atOnce > MAX_EVENTS_AT_ONCE) throw new Error("a loop turns without waiting");
      this.elapsedMs = next.atMs;
      next.action();
    }
    this.elapsedMs = endMs;
    return false;
  }
}

/** The clocks of one boot. */
export class DeviceClock implements Clock {
  readonly #timers = new Set<{ cancel: Cancel }>();
  readonly #bootMs: number;
  #sleptMs = 0;
  #wakesMs = 0;
  #stopped = false;
  /** What the kernel says, rightly or not. */
  synchronised = false;
  maySet = true;

  /** `skewMs` is how far the wall clock is ahead of the true date. */
  constructor(
    private readonly time: Time,
    public skewMs: number,
  ) {
    this.#bootMs = time.elapsedMs;
  }

  get timers(): number {
    return this.#timers.size;
  }

  monotonicMs(): number {
    return Math.max(this.time.elapsedMs, this.#wakesMs) - this.#bootMs - this.#sleptMs;
  }

  wallMs(): number {
    return this.time.dateMs + this.skewMs;
  }

  isSynchronised(): boolean {
    return this.synchronised;
  }

  set(wallMs: number): boolean {
    if (this.maySet) this.skewMs = wallMs - this.time.dateMs;
    return this.maySet;
  }

  uptimeMs(): number {
    return Math.floor((this.time.elapsedMs - this.#bootMs) / SECOND) * SECOND;
  }

  after(delayMs: number, action: () => void): Cancel {
    if (this.#stopped) return (): void => {};
    const dueMs = this.monotonicMs() + Math.max(1, Math.ceil(delayMs));
    const leftMs = (): number => dueMs + this.#bootMs + this.#sleptMs - this.time.elapsedMs;
    const fire = (): void => {
      if (leftMs() > 0) timer.cancel = this.time.after(leftMs(), fire);
      else if (this.#timers.delete(timer)) action();
    };
    const timer = { cancel: this.time.after(leftMs(), fire) };
    this.#timers.add(timer);
    return (): void => {
      if (this.#timers.delete(timer)) timer.cancel();
    };
  }

  suspend(spanMs: number): void {
    this.#wakesMs = Math.max(this.#wakesMs, this.time.elapsedMs) + spanMs;
    this.#sleptMs += spanMs;
  }

  stop(): void {
    this.#stopped = true;
    for (const timer of this.#timers) timer.cancel();
    this.#timers.clear();
  }
}
