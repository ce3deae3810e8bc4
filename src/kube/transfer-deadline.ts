/** The deadline of one reply or watch event. It measures silence, not the size of the job. */
import type { Cancel, Clock } from "../system/clock.ts";

/** However steadily it arrives, a transfer gets this long, and more only for the bytes that have come. */
const FREE_MS = 300_000;
const MS_PER_BYTE = 10;
export const MAX_TRANSFER_MS = 7_200_000;
/** While other replies bring this much in each period, a silent one may only be queued behind them. */
const BUSY_LINK_BYTES = 4096;

export class TransferDeadline {
  readonly #startedMs: number;
  #bytes = 0;
  #lastArrivalMs: number;
  #cancelTimer: Cancel = () => {};

  /** `linkBytes` counts what has arrived for all transfers. The caller owes `cancel`. */
  constructor(
    private readonly clock: Clock,
    private readonly silenceMs: number,
    private readonly linkBytes: () => number,
    private readonly expire: (why: "silent" | "trickling") => void,
  ) {
    this.#startedMs = clock.monotonicMs();
    this.#lastArrivalMs = this.#startedMs;
    this.#checkIn(silenceMs);
  }

  arrived(bytes: number): void {
    this.#bytes += bytes;
    this.#lastArrivalMs = this.clock.monotonicMs();
  }

  readonly cancel = (): void => this.#cancelTimer();

  #checkIn(delayMs: number): void {
    const othersBefore = this.linkBytes() - this.#bytes;
    this.#cancelTimer = this.clock.after(delayMs, () => {
      const nowMs = this.clock.monotonicMs();
      const leftMs = this.#lastArrivalMs + this.silenceMs - nowMs;
      const isQueued = this.linkBytes() - this.#bytes - othersBefore >= BUSY_LINK_BYTES;
      const allowedMs = Math.min(MAX_TRANSFER_MS, FREE_MS + this.#bytes * MS_PER_BYTE);
      if (leftMs < 1 && !isQueued) this.expire("silent");
      else if (nowMs - this.#startedMs >= allowedMs) this.expire("trickling");
      else this.#checkIn(leftMs < 1 ? this.silenceMs : leftMs);
    });
  }
}
