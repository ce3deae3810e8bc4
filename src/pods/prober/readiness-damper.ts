/** On a metered link each change of readiness costs data. Not-ready passes at once; a return to ready must hold. */
const FIRST_HOLD_MS = 30_000;
const MAX_HOLD_MS = 300_000;
/** A container that has been ready for this long starts afresh. */
const FORGIVEN_MS = 600_000;

/** Takes one run's probe verdicts, and says what to report. */
export class ReadinessDamper {
  #holdMs = 0;
  #passingSinceMs: number | undefined;
  #readySinceMs: number | undefined;

  report(passing: boolean, nowMs: number): boolean {
    if (!passing) {
      if (this.#readySinceMs !== undefined) {
        const isRelapse = this.#holdMs > 0 && nowMs - this.#readySinceMs < FORGIVEN_MS;
        this.#holdMs = isRelapse ? Math.min(MAX_HOLD_MS, 2 * this.#holdMs) : FIRST_HOLD_MS;
      }
      this.#passingSinceMs = undefined;
      this.#readySinceMs = undefined;
      return false;
    }
    this.#passingSinceMs ??= nowMs;
    if (nowMs - this.#passingSinceMs >= this.#holdMs) this.#readySinceMs ??= nowMs;
    return this.#readySinceMs !== undefined;
  }
}
