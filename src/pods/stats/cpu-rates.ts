import type { Reading } from "./pod-stats.ts";

/** The shortest and the longest time over which a rate is taken. */
export const RATE_WINDOW = { minMs: 1000, maxMs: 300_000 };

interface Sample {
  seconds: number;
  atMs: number;
  nanoCores: number | undefined;
}

/** Turns CPU time into a rate: that since the last request. Nothing is sampled between requests. */
export class CpuRates {
  #byPath = new Map<string, Sample>();

  /** Takes the readings of all cgroups, and says whether each now has a rate. */
  update(readings: Reading[]): boolean {
    const next = ({ path, cpu: { usageSeconds: seconds = 0 }, atMs }: Reading): Sample => {
      const last = this.#byPath.get(path);
      const elapsedMs = atMs - (last?.atMs ?? 0);
      // The clock may have been stepped, or the cgroup made again.
      if (!last || elapsedMs < 0 || elapsedMs > RATE_WINDOW.maxMs || seconds < last.seconds)
        return { seconds, atMs, nanoCores: undefined };
      if (elapsedMs < RATE_WINDOW.minMs / 2) return last;
      return { seconds, atMs, nanoCores: Math.round((1e12 * (seconds - last.seconds)) / elapsedMs) };
    };
    this.#byPath = new Map(readings.map((reading) => [reading.path, next(reading)]));
    return [...this.#byPath.values()].every(({ nanoCores }) => nanoCores !== undefined);
  }

  nanoCores(path: string): number | undefined {
    return this.#byPath.get(path)?.nanoCores;
  }
}
