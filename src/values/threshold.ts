import { InvalidValue, quote } from "./invalid.ts";
import { parseQuantity } from "./quantity.ts";

export const EVICTION_SIGNALS = [
  "memory.available",
  "allocatableMemory.available",
  "nodefs.available",
  "nodefs.inodesFree",
  "imagefs.available",
  "imagefs.inodesFree",
  "containerfs.available",
  "containerfs.inodesFree",
  "pid.available",
] as const;

export type EvictionSignal = (typeof EVICTION_SIGNALS)[number];
export type Threshold = { kind: "amount"; amount: number } | { kind: "share"; share: number; atMost?: number };
export type Thresholds = Partial<Record<EvictionSignal, Threshold>>;

/** A quantity or a percentage. As for the kubelet, `0%` and `100%` both turn the threshold off. */
export function parseThreshold(text: string): Threshold {
  if (!text.endsWith("%")) {
    const amount = parseQuantity(text);
    if (amount < 0) throw new InvalidValue(`${quote(text)} is negative`, "Give 0 or more.");
    return { kind: "amount", amount };
  }
  const percent = /^\+?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?%+$/i.test(text) ? Number.parseFloat(text) : Number.NaN;
  if (!(percent <= 100)) throw new InvalidValue(`${quote(text)} is not a percentage`, "Give one from 0% to 100%.");
  return { kind: "share", share: percent === 100 ? 0 : percent / 100 };
}

/** How much of `total` must stay available. */
export function thresholdAmount(threshold: Threshold | undefined, total: number): number {
  if (!threshold) return 0;
  if (threshold.kind === "amount") return threshold.amount;
  return Math.min(Math.ceil(total * threshold.share), threshold.atMost ?? total);
}
