import type { Settings } from "../config/settings.ts";
import type { Node } from "../kube/objects.ts";
import type { MachineFacts, MachineUsage } from "../system/machine.ts";
import { isExtendedResource } from "../values/labels.ts";
import { formatBytesQuantity, formatMilliQuantity } from "../values/quantity.ts";
import { thresholdAmount } from "../values/threshold.ts";
import type { RuntimeReport } from "./runtime.ts";

/** Amounts by Kubernetes's name for the resource, of which there may be any. CPU is in thousandths. */
export interface Resources extends Record<string, number> {
  cpu: number;
  memory: number;
  "ephemeral-storage": number;
  pods: number;
}

export function capacityOf(settings: Settings, facts: MachineFacts, usage?: MachineUsage): Resources {
  return {
    cpu: facts.cpus * 1000,
    memory: usage?.memoryBytes?.total ?? 0,
    "ephemeral-storage": usage?.disk?.bytes.total ?? 0,
    pods: settings.containerRuntimeEndpoint
      ? Math.min(settings.maxPods, settings.podsPerCore * facts.cpus || Infinity)
      : 0,
  };
}

/** Capacity, less what is reserved and what the hard eviction thresholds keep free. */
export function allocatableOf(
  { systemReserved, kubeReserved, evictionHard }: Settings,
  capacity: Resources,
): Resources {
  const { cpu, memory, "ephemeral-storage": storage } = capacity;
  const less = (amount: number, reserved: "milliCpu" | "memoryBytes" | "storageBytes"): number =>
    Math.max(0, amount - systemReserved[reserved] - kubeReserved[reserved]);
  return {
    ...capacity,
    cpu: less(cpu, "milliCpu"),
    memory: less(memory - thresholdAmount(evictionHard["memory.available"], memory), "memoryBytes"),
    "ephemeral-storage": less(storage - thresholdAmount(evictionHard["nodefs.available"], storage), "storageBytes"),
  };
}

/**
 * What the Node should say of devices, and of the resources that an administrator has put in its capacity. As with the
 * kubelet, all of those is allocatable, and null removes one that has left the capacity.
 */
export function extendedResourceList(
  field: "capacity" | "allocatable",
  devices: RuntimeReport["devices"],
  held: Node["status"] | undefined,
): Record<string, string | null> {
  if (!devices) return {};
  const list: Record<string, string | null> = {};
  for (const name of field === "allocatable" ? Object.keys({ ...held?.capacity, ...held?.allocatable }) : [])
    if (isExtendedResource(name) && !devices[name]) list[name] = held?.capacity[name] ?? null;
  for (const [name, count] of Object.entries(devices))
    if (count[field] !== undefined) list[name] = String(count[field]);
  return list;
}

function formatAmount(name: string, amount: number): string {
  if (name === "cpu") return formatMilliQuantity(amount);
  return name === "memory" || name === "ephemeral-storage" ? formatBytesQuantity(amount) : String(amount);
}

export function toResourceList(resources: Resources): Record<string, string> {
  return Object.fromEntries(Object.entries(resources).map(([name, amount]) => [name, formatAmount(name, amount)]));
}
