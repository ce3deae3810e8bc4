import { type Problem, problem } from "../problems/problem.ts";
import type { Clock } from "../system/clock.ts";
import type { LeaseObserver } from "./lease.ts";

/** Longer than any heartbeat that a control plane would put up with. */
const MAX_TWIN_GAP_MS = 90_000;
/** This many of our own renewal times are remembered, to recognise one whose reply was lost. */
const REMEMBERED_WRITES = 16;

/**
 * Notices another device that renews our Lease. One write by somebody else may be a restart or a person, so it takes
 * two.
 */
export class TwinDetector implements LeaseObserver {
  #ownRenewTimesMs: number[] = [];
  #lastForeignMs = Number.NEGATIVE_INFINITY;
  #untilMs = Number.NEGATIVE_INFINITY;

  constructor(
    private readonly nodeName: string,
    private readonly heartbeatMs: number,
    private readonly clock: Clock,
  ) {}

  writing(renewTimeMs: number): void {
    this.#ownRenewTimesMs = [renewTimeMs, ...this.#ownRenewTimesMs].slice(0, REMEMBERED_WRITES);
  }

  overwritten(renewTimeMs: number): void {
    if (this.#ownRenewTimesMs.includes(renewTimeMs)) return;
    const nowMs = this.clock.monotonicMs();
    const gapMs = nowMs - this.#lastForeignMs;
    if (gapMs <= MAX_TWIN_GAP_MS) this.#untilMs = nowMs + Math.max(5000, 3 * gapMs, 3 * this.heartbeatMs);
    this.#lastForeignMs = nowMs;
  }

  problem(): Problem | undefined {
    if (this.clock.monotonicMs() >= this.#untilMs) return undefined;
    return problem(
      "node-name-in-use",
      `another agent renews the Lease of ${this.nodeName} too, as a cloned image would`,
    );
  }
}
