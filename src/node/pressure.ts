import type { Amount, MachineUsage } from "../system/machine.ts";
import { type Threshold, type Thresholds, thresholdAmount } from "../values/threshold.ts";

export interface Pressure {
  memory: boolean;
  disk: boolean;
  pids: boolean;
}

/** A file system that does not count inodes gives a total of zero. */
export function isShort(amount: Amount | undefined, threshold: Threshold | undefined): boolean {
  return amount !== undefined && amount.total > 0 && amount.available < thresholdAmount(threshold, amount.total);
}

export function pressureNow({ memoryBytes, disk, pids }: MachineUsage, thresholds: Thresholds): Pressure {
  return {
    memory: isShort(memoryBytes, thresholds["memory.available"]),
    disk:
      isShort(disk?.bytes, thresholds["nodefs.available"]) || isShort(disk?.inodes, thresholds["nodefs.inodesFree"]),
    pids: isShort(pids, thresholds["pid.available"]),
  };
}

/** Keeps each pressure on for a while after its cause, so that a figure near its threshold does not flap the Node. */
export class LingeringPressure {
  readonly #untilMs = new Map<keyof Pressure, number>();

  constructor(private readonly lingerMs: number) {}

  update(now: Pressure, nowMs: number): Pressure {
    const lingering = (resource: keyof Pressure): boolean => {
      if (now[resource]) this.#untilMs.set(resource, nowMs + this.lingerMs);
      return now[resource] || nowMs < (this.#untilMs.get(resource) ?? 0);
    };
    return { memory: lingering("memory"), disk: lingering("disk"), pids: lingering("pids") };
  }
}
