import { type Problem, problem } from "../problems/problem.ts";

/** Longer than any heartbeat that a control plane would put up with. */
const MAX_TWIN_GAP_MS = 90_000;

/**
 * Notices another device that renews our Lease. One write by somebody else may be a restart or a person, so it takes
 * two.
 */
export class TwinDetector {
  #lastWriteMs = Number.NEGATIVE_INFINITY;
  #untilMs = Number.NEGATIVE_INFINITY;

  constructor(private readonly nodeName: string) {}

  foreignWrite(nowMs: number): void {
    const gapMs = nowMs - this.#lastWriteMs;
    if (gapMs <= MAX_TWIN_GAP_MS) this.#untilMs = nowMs + Math.max(5000, 3 * gapMs);
    this.#lastWriteMs = nowMs;
  }

  problem(nowMs: number): Problem | undefined {
    if (nowMs >= this.#untilMs) return undefined;
    return problem(
      "node-name-in-use",
      `another agent renews the Lease of ${this.nodeName} too, as a cloned image would`,
    );
  }
}
