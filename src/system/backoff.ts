import { sleep } from "./async.ts";
import type { Clock } from "./clock.ts";

/** A number in [0, 1). */
export type Random = () => number;

/** After this many failures in a row, about ten minutes of them, the delay's cap rises. */
export const LASTING_FAILURES = 18;

/** Delays that double up to a cap. Each is drawn from the upper half of its range, so that a fleet spreads out. */
export class Backoff {
  #failures = 0;

  constructor(
    private readonly random: Random,
    private readonly firstMs: number,
    private readonly capMs: number,
    /** The cap for a failure that lasts. */
    private readonly lastingCapMs: number = capMs,
  ) {}

  get failures(): number {
    return this.#failures;
  }

  nextMs(): number {
    const capMs = this.#failures < LASTING_FAILURES ? this.capMs : this.lastingCapMs;
    const ceilingMs = Math.min(capMs, this.firstMs * 2 ** Math.min(this.#failures++, 30));
    return ceilingMs * (0.5 + this.random() / 2);
  }

  reset(): void {
    this.#failures = 0;
  }
}

/**
 * Runs `attempt` until it succeeds, and pauses by `backoff` after each failure. `onFailure` reports the failure, or
 * throws to give up.
 */
export async function retry<T>(
  clock: Clock,
  backoff: Backoff,
  signal: AbortSignal,
  attempt: () => Promise<T>,
  onFailure: (error: unknown) => void,
): Promise<T> {
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      signal.throwIfAborted();
      onFailure(error);
    }
    await sleep(clock, backoff.nextMs(), signal);
  }
}

/** For tries that each cost a whole handshake, which is as much data as five minutes of metered heartbeats. */
export function handshakeBackoff(random: Random, metered = false): Backoff {
  return new Backoff(random, 1000, 60_000, metered ? 600_000 : 60_000);
}

/** Allows `burst` actions at once, then one every `refillMs`. */
export class TokenBucket {
  #fullAtMs = Number.NEGATIVE_INFINITY;

  constructor(
    private readonly burst: number,
    private readonly refillMs: number,
  ) {}

  /** How long until `take` would succeed. */
  waitMs(nowMs: number): number {
    return Math.max(0, this.#fullAtMs - nowMs - (this.burst - 1) * this.refillMs);
  }

  take(nowMs: number): boolean {
    if (this.waitMs(nowMs) > 0) return false;
    this.#fullAtMs = Math.max(this.#fullAtMs, nowMs) + this.refillMs;
    return true;
  }

  /** Undoes one `take`. */
  giveBack(): void {
    this.#fullAtMs -= this.refillMs;
  }
}
