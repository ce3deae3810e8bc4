/** Dates what happens on a device whose clock may be wrong: by the uptime, and by when each boot began. */
import * as v from "valibot";
import type { TrustedTime } from "../pki/trusted-time.ts";
import type { Clock } from "../system/clock.ts";

export const MomentSchema = v.object({ boot: v.number(), uptimeMs: v.number() });
export type Moment = v.InferOutput<typeof MomentSchema>;

export const BootSchema = v.object({
  number: v.number(),
  id: v.string(),
  /** The date at an uptime of zero. */
  startMs: v.pipe(v.number(), v.minValue(-1e14), v.maxValue(1e14)),
  /** False while `startMs` is only a guess. */
  isDated: v.boolean(),
  firstUptimeMs: v.number(),
  lastUptimeMs: v.number(),
});
export type Boot = v.InferOutput<typeof BootSchema>;

type Time = Pick<TrustedTime, "nowMs" | "isDateKnown" | "floorMs">;

/** The uptime and the API server's date each count whole seconds. */
const TOLERANCE_MS = 5000;

export class Dates {
  /** Oldest first. The last is this one. */
  #boots: Boot[];
  readonly #current: Boot;

  constructor(
    private readonly clock: Clock,
    private readonly time: Time,
    bootId: string,
    stored: Boot[],
  ) {
    const [last, uptimeMs] = [stored.at(-1), clock.uptimeMs()];
    const guessMs = Math.max(time.nowMs(), time.floorMs(), last ? last.startMs + last.lastUptimeMs : 0);
    this.#current =
      last?.id === bootId
        ? last
        : {
            number: (last?.number ?? 0) + 1,
            id: bootId,
            startMs: guessMs - uptimeMs,
            isDated: false,
            firstUptimeMs: uptimeMs,
            lastUptimeMs: uptimeMs,
          };
    this.#boots = this.#current === last ? stored : [...stored, this.#current];
  }

  get boots(): readonly Boot[] {
    return this.#boots;
  }

  get isDated(): boolean {
    return this.#current.isDated;
  }

  /** The moment to note for what happens now. */
  stamp(): Moment {
    this.learn();
    this.#current.lastUptimeMs = this.clock.uptimeMs();
    return { boot: this.#current.number, uptimeMs: this.#current.lastUptimeMs };
  }

  /** Takes the true date, if that is known, for all of this boot. Says whether any date has changed. */
  learn(): boolean {
    if (!this.time.isDateKnown()) return false;
    const startMs = this.time.nowMs() - this.clock.uptimeMs();
    if (this.#current.isDated && Math.abs(startMs - this.#current.startMs) <= TOLERANCE_MS) return false;
    this.#current.startMs = startMs;
    this.#current.isDated = true;
    // A boot that never learnt the date ended before the next began, whatever its clock said.
    let next = this.#current;
    for (const boot of this.#boots.slice(0, -1).reverse()) {
      if (!boot.isDated) boot.startMs = Math.min(boot.startMs, next.startMs + next.firstUptimeMs - boot.lastUptimeMs);
      next = boot;
    }
    return true;
  }

  dateMs(moment: Moment): number {
    return dateOf(this.#boots, moment).ms;
  }

  forgetBootsExcept(moments: Moment[]): void {
    const used = new Set(moments.map(({ boot }) => boot));
    this.#boots = this.#boots.filter((boot) => boot === this.#current || used.has(boot.number));
  }
}

export function dateOf(boots: readonly Boot[], moment: Moment): { ms: number; isGuess: boolean } {
  const boot = boots.find(({ number }) => number === moment.boot);
  return { ms: (boot?.startMs ?? 0) + moment.uptimeMs, isGuess: !boot?.isDated };
}
