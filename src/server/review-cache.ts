import { BoundedMap } from "../system/bounded-map.ts";
import type { Clock } from "../system/clock.ts";

/** Answers that are kept for a while. Past its size, the one stored longest ago goes. */
export class ReviewCache<T> {
  readonly #entries: BoundedMap<string, { value: T; untilMs: number }>;

  constructor(
    private readonly clock: Clock,
    size: number,
    private readonly ttlMs: number,
  ) {
    this.#entries = new BoundedMap(size);
  }

  /** Uptime counts suspend, so a permission does not outlive its time in a device's sleep. */
  get(key: string): T | undefined {
    const entry = this.#entries.get(key);
    return entry && this.clock.uptimeMs() < entry.untilMs ? entry.value : undefined;
  }

  /** Whether there is an answer, even one that is too old to use. */
  knows(key: string): boolean {
    return this.#entries.has(key);
  }

  set(key: string, value: T): void {
    this.#entries.set(key, { value, untilMs: this.clock.uptimeMs() + this.ttlMs });
  }

  delete(key: string): void {
    this.#entries.delete(key);
  }
}
