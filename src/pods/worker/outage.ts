import type { Observed } from "../plan/runtime-state.ts";

/** Crashes that a pod's containers had while it lacked the API server or a token do not count towards their back-off. */
export class Outage {
  /** When the present one began. One that is there from the start may have begun under an earlier agent. */
  #sinceMs: number | undefined;
  #isFirstCall = true;
  #resetIds = new Set<string>();

  /** Gives `observed` with no crash counted before a run that started or exited in an outage which is now over. */
  resetCrashCounts(observed: Observed, isLacking: boolean, nowMs: number): Observed {
    if (isLacking) this.#sinceMs ??= this.#isFirstCall ? -Infinity : nowMs;
    this.#isFirstCall = false;
    const fromMs = isLacking ? Infinity : (this.#sinceMs ?? Infinity);
    if (!isLacking) this.#sinceMs = undefined;
    const ids = observed.runs
      .filter(({ id, sinceMs }) => this.#resetIds.has(id) || sinceMs >= fromMs)
      .map(({ id }) => id);
    this.#resetIds = new Set(ids);
    if (ids.length === 0) return observed;
    return { ...observed, runs: observed.runs.map((run) => (ids.includes(run.id) ? { ...run, crashes: 0 } : run)) };
  }
}
