import type { Observed } from "../plan/runtime-state.ts";

/** Forgives a pod's containers the crashes that they had while it lacked the API server or a token. */
export class Outage {
  /** When the present one began. One that is there from the start may have begun under an earlier agent. */
  #sinceMs: number | undefined;
  #isFirstLook = true;
  #forgiven = new Set<string>();

  /** Gives `observed` with no crash counted before a run that started or exited in an outage which is now over. */
  forgive(observed: Observed, isLacking: boolean, nowMs: number): Observed {
    if (isLacking) this.#sinceMs ??= this.#isFirstLook ? -Infinity : nowMs;
    this.#isFirstLook = false;
    const fromMs = isLacking ? Infinity : (this.#sinceMs ?? Infinity);
    if (!isLacking) this.#sinceMs = undefined;
    const ids = observed.runs
      .filter(({ id, sinceMs }) => this.#forgiven.has(id) || sinceMs >= fromMs)
      .map(({ id }) => id);
    this.#forgiven = new Set(ids);
    if (ids.length === 0) return observed;
    return { ...observed, runs: observed.runs.map((run) => (ids.includes(run.id) ? { ...run, crashes: 0 } : run)) };
  }
}
