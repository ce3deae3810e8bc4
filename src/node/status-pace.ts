import type { Node } from "../kube/objects.ts";
import { TokenBucket } from "../system/backoff.ts";

/**
 * Why the Node's status needs a write.
 * - `change`: the device has something new to say, or a report is due.
 * - `return`: the node controller has marked the Node Unknown.
 * - `correction`: somebody else has overwritten what the device said, and may do so again at once.
 */
export type WriteCause = "change" | "return" | "correction";

/** Paces each cause apart, so that a fight over the status costs little and holds back no news. */
export class StatusPace {
  readonly budgets: Record<WriteCause, TokenBucket>;
  #lastAgreed: unknown;

  constructor(metered: boolean) {
    this.budgets = {
      change: new TokenBucket(10, 5000),
      return: new TokenBucket(10, 30_000),
      correction: new TokenBucket(10, metered ? 1_800_000 : 900_000),
    };
  }

  /** `wanted` stands for the whole status that the device would report. The Node has had it. */
  agreed(wanted: unknown): void {
    this.#lastAgreed = wanted;
  }

  causeOf(wanted: unknown, held: Node["status"]): WriteCause {
    if (!Bun.deepEquals(wanted, this.#lastAgreed)) return "change";
    return held.conditions.some(({ type, status }) => type === "Ready" && status === "Unknown")
      ? "return"
      : "correction";
  }
}
