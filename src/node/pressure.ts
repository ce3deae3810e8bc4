import type { Amount, DiskUsage, MachineUsage } from "../system/machine.ts";
import type { EvictionSignal } from "../values/threshold.ts";
import { type Threshold, type Thresholds, thresholdAmount } from "../values/threshold.ts";

export interface Pressure {
  memory: boolean;
  disk: boolean;
  pids: boolean;
}

/** A file system that does not count inodes gives a total of zero. */
function isShort(amount: Amount | undefined, threshold: Threshold | undefined): boolean {
  return amount !== undefined && amount.total > 0 && amount.available < thresholdAmount(threshold, amount.total);
}

export type Scarce = "memory" | "ephemeral-storage" | "inodes" | "pids";

/** What only the code that runs pods can measure. */
export interface PodsUsage {
  /** The disk that holds images, which may not be the root folder's. */
  imageDisk?: DiskUsage | undefined;
  /** The memory that is not reserved. Pods can use it up while the device still has room. */
  memoryBytes?: Amount | undefined;
  /** Pods hold nearly all that the kernel lets them have, which on a small device is less than is allocatable. */
  isAtMemoryLimit?: boolean;
}

export function isDiskShort(scarce: readonly Scarce[]): boolean {
  return scarce.includes("ephemeral-storage") || scarce.includes("inodes");
}

/** What is below its hard eviction threshold, the most urgent first. */
export function scarceNow(
  { memoryBytes, disk, pids }: MachineUsage,
  pods: PodsUsage,
  thresholds: Thresholds,
): Scarce[] {
  const low = (signal: EvictionSignal, amount: Amount | undefined): boolean => isShort(amount, thresholds[signal]);
  // A percentage is of the device's whole memory, as in the Node's allocatable.
  const forPods = thresholds["allocatableMemory.available"] ?? thresholds["memory.available"];
  const amount = thresholdAmount(forPods, memoryBytes?.total ?? 0);
  const podsAreShort = pods.isAtMemoryLimit || (amount > 0 && isShort(pods.memoryBytes, { kind: "amount", amount }));
  const verdicts: [Scarce, boolean][] = [
    ["memory", low("memory.available", memoryBytes) || podsAreShort],
    ["ephemeral-storage", low("nodefs.available", disk?.bytes) || low("imagefs.available", pods.imageDisk?.bytes)],
    ["inodes", low("nodefs.inodesFree", disk?.inodes) || low("imagefs.inodesFree", pods.imageDisk?.inodes)],
    ["pids", low("pid.available", pids)],
  ];
  return verdicts.filter(([, isLow]) => isLow).map(([name]) => name);
}

/** Keeps each pressure on for a while after its cause, so that a figure near its threshold does not flap the Node. */
export class LingeringPressure {
  readonly #untilMs = new Map<keyof Pressure, number>();

  constructor(private readonly lingerMs: number) {}

  update(scarce: Scarce[], nowMs: number): Pressure {
    const now = { memory: scarce.includes("memory"), disk: isDiskShort(scarce), pids: scarce.includes("pids") };
    const lingering = (resource: keyof Pressure): boolean => {
      if (now[resource]) this.#untilMs.set(resource, nowMs + this.lingerMs);
      return now[resource] || nowMs < (this.#untilMs.get(resource) ?? 0);
    };
    return { memory: lingering("memory"), disk: lingering("disk"), pids: lingering("pids") };
  }
}
