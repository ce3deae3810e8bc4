import type { Settings } from "../config/settings.ts";
import type { MachineFacts, MachineUsage } from "../system/machine.ts";
import { formatBytesQuantity, formatMilliQuantity } from "../values/quantity.ts";
import { thresholdAmount } from "../values/threshold.ts";

export interface Resources {
  milliCpu: number;
  memoryBytes: number;
  storageBytes: number;
  pods: number;
}

export function capacityOf(settings: Settings, facts: MachineFacts, usage: MachineUsage): Resources {
  return {
    milliCpu: facts.cpus * 1000,
    memoryBytes: usage.memoryBytes?.total ?? 0,
    storageBytes: usage.disk?.bytes.total ?? 0,
    pods: settings.containerRuntimeEndpoint ? settings.maxPods : 0,
  };
}

/** Capacity, less what is reserved and what the hard eviction thresholds keep free. */
export function allocatableOf(
  { systemReserved, kubeReserved, evictionHard }: Settings,
  capacity: Resources,
): Resources {
  const left = (resource: "milliCpu" | "memoryBytes" | "storageBytes", keptFree: number): number =>
    Math.max(0, capacity[resource] - systemReserved[resource] - kubeReserved[resource] - keptFree);
  return {
    milliCpu: left("milliCpu", 0),
    memoryBytes: left("memoryBytes", thresholdAmount(evictionHard["memory.available"], capacity.memoryBytes)),
    storageBytes: left("storageBytes", thresholdAmount(evictionHard["nodefs.available"], capacity.storageBytes)),
    pods: capacity.pods,
  };
}

export function toResourceList(resources: Resources): Record<string, string> {
  return {
    cpu: formatMilliQuantity(resources.milliCpu),
    memory: formatBytesQuantity(resources.memoryBytes),
    "ephemeral-storage": formatBytesQuantity(resources.storageBytes),
    pods: String(resources.pods),
  };
}
