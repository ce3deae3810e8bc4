/** What a month would cost, from a count of bytes that grows. */
import { MONTH_MS } from "./data-watch.ts";

/** A start, with its lists, pulls and first statuses, happens once, and must not be multiplied up to a month. */
const START_MS = 15 * 60_000;
/** The average since then is believed once it covers this long. Until then, the median of the latest rates stands in. */
const AVERAGE_AFTER_MS = 45 * 60_000;
const RATES = { least: 5, most: 60 };

interface Sample {
  atMs: number;
  bytes: number;
}

const rateBetween = (from: Sample, to: Sample): number => (to.bytes - from.bytes) / (to.atMs - from.atMs);

export class MonthlyProjection {
  #firstMs: number | undefined;
  #afterStart: Sample | undefined;
  #last: Sample | undefined;
  readonly #rates: number[] = [];

  add(sample: Sample): void {
    this.#firstMs ??= sample.atMs;
    if (sample.atMs - this.#firstMs >= START_MS) this.#afterStart ??= sample;
    if (this.#last && sample.atMs > this.#last.atMs) this.#rates.push(rateBetween(this.#last, sample));
    if (this.#rates.length > RATES.most) this.#rates.shift();
    this.#last = sample;
  }

  /** Null while it is too early to say. `now` is a count that is later than the last sample. */
  bytesPerMonth(now = this.#last): number | null {
    const since = this.#afterStart;
    if (since && now && now.atMs - since.atMs >= AVERAGE_AFTER_MS)
      return Math.round(MONTH_MS * rateBetween(since, now));
    if (this.#rates.length < RATES.least) return null;
    const sorted = this.#rates.toSorted((a, b) => a - b);
    return Math.round(MONTH_MS * (sorted[(sorted.length - 1) >> 1] ?? 0));
  }
}
