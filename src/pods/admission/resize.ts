import type { Resources } from "../../node/resources.ts";
import type { PendingResize } from "../managed-pod.ts";
import type { Pod } from "../spec/pod.ts";
import { podRequest } from "../spec/resources.ts";

/** Why a pod cannot have what it now asks for, if it cannot. `active` may include the pod itself. */
export function admitResize(
  { pod, wanted }: { pod: Pod; wanted: Pod },
  active: Pod[],
  allocatable: Resources,
): PendingResize | undefined {
  if (!Bun.deepEquals(pod.spec.resources, wanted.spec.resources))
    return { reason: "Infeasible", message: "limpet does not resize spec.resources" };
  const others = active.filter(({ metadata }) => metadata.uid !== pod.metadata.uid);
  const growing = (["memory", "cpu"] as const)
    .map((name) => ({ name, requested: podRequest(wanted, name), capacity: allocatable[name] }))
    .filter(({ name, requested }) => requested > podRequest(pod, name));
  for (const { name, requested, capacity } of growing) {
    const message = `Node didn't have enough capacity: ${name}, requested: ${requested}, capacity: ${capacity}`;
    if (requested > capacity) return { reason: "Infeasible", message };
  }
  for (const { name, requested, capacity } of growing) {
    const used = others.reduce((sum, other) => sum + podRequest(other, name), 0);
    const message = `Node didn't have enough resource: ${name}, requested: ${requested}, used: ${used}, capacity: ${capacity}`;
    if (used + requested > capacity) return { reason: "Deferred", message };
  }
  return undefined;
}
