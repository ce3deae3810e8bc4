/** What a pod asks for and may use. CPU is in thousandths, the rest in bytes. */
import { isExtendedResource } from "../../values/labels.ts";
import { parseMilliQuantity, parseQuantity } from "../../values/quantity.ts";
import type { Container, Pod } from "./pod.ts";
import { containerNamed, isSidecar, plannedContainers } from "./traits.ts";

/** Those that a container may ask for, besides extended ones. */
export const RESOURCES = ["cpu", "memory", "ephemeral-storage"] as const;
export type QosClass = "Guaranteed" | "Burstable" | "BestEffort";

export function amountOf(resource: string, quantity = "0"): number {
  return resource === "cpu" ? parseMilliQuantity(quantity) : parseQuantity(quantity);
}

/** 0 means no limit. */
export function limitOf({ resources }: Container, resource: string): number {
  return amountOf(resource, resources?.limits?.[resource]);
}

export function requestOf({ resources }: Container, resource: string): number {
  return amountOf(resource, resources?.requests?.[resource] ?? resources?.limits?.[resource]);
}

/** The names of the extended resources that some containers ask for. */
export function extendedResources(containers: Container[]): string[] {
  const asked = containers.flatMap((container) =>
    Object.keys({ ...container.resources?.requests, ...container.resources?.limits }).filter(
      (name) => isExtendedResource(name) && requestOf(container, name) > 0,
    ),
  );
  return [...new Set(asked)];
}

/** The most that is needed at once: each init container runs beside the sidecars before it, and no others. */
function peak(pod: Pod, resource: string, of: typeof requestOf): number {
  let sidecars = 0;
  let duringInit = 0;
  for (const container of pod.spec.initContainers ?? []) {
    duringInit = Math.max(duringInit, sidecars + of(container, resource));
    if (isSidecar(container)) sidecars += of(container, resource);
  }
  const afterInit = pod.spec.containers.reduce((sum, container) => sum + of(container, resource), sidecars);
  return Math.max(duringInit, afterInit) + amountOf(resource, pod.spec.overhead?.[resource]);
}

export function podRequest(pod: Pod, resource: string): number {
  return peak(pod, resource, requestOf);
}

/** 0 unless every container has a limit. */
export function podLimit(pod: Pod, resource: string): number {
  return plannedContainers(pod).every((each) => limitOf(each, resource) > 0) ? peak(pod, resource, limitOf) : 0;
}

export function qosOf(pod: Pod): QosClass {
  const amounts = plannedContainers(pod).flatMap((container) =>
    (["cpu", "memory"] as const).map((name) => ({
      request: requestOf(container, name),
      limit: limitOf(container, name),
    })),
  );
  if (amounts.every(({ request, limit }) => request === 0 && limit === 0)) return "BestEffort";
  return amounts.every(({ request, limit }) => limit > 0 && request === limit) ? "Guaranteed" : "Burstable";
}

/** Gives `wanted` itself if it asks for what is allocated. Otherwise that version of the spec has not taken effect. */
export function withResourcesOf(allocated: Pod, wanted: Pod): Pod {
  const held = ({ name }: Container): Container["resources"] => containerNamed(allocated, name)?.resources;
  if (plannedContainers(wanted).every((each) => Bun.deepEquals(each.resources, held(each)))) return wanted;
  const keep = (container: Container): Container => ({ ...container, resources: held(container) });
  const { initContainers, containers } = wanted.spec;
  return {
    ...wanted,
    metadata: { ...wanted.metadata, generation: allocated.metadata.generation },
    spec: { ...wanted.spec, initContainers: initContainers?.map(keep), containers: containers.map(keep) },
  };
}

export const CPU_PERIOD_US = 100_000;

/** The kernel takes shares from 2 to 2^18. */
export function cpuShares(milliCpu: number): number {
  return Math.min(2 ** 18, Math.max(2, Math.floor((milliCpu * 1024) / 1000)));
}

/** 0 means no quota. The kernel takes none under a millisecond. */
export function cpuQuotaUs(milliCpu: number): number {
  return milliCpu === 0 ? 0 : Math.max(1000, (milliCpu * CPU_PERIOD_US) / 1000);
}

/** The less memory a container has asked for, the sooner the kernel picks it. */
export function oomScoreAdjustment(pod: Pod, container: Container, memoryCapacityBytes: number): number {
  const qos = qosOf(pod);
  if (qos === "Guaranteed" || pod.spec.priorityClassName === "system-node-critical") return -997;
  if (qos === "BestEffort") return 1000;
  const score = (each: Container): number =>
    1000 - Math.floor((1000 * requestOf(each, "memory")) / memoryCapacityBytes);
  // A sidecar must outlast the containers that it serves.
  const ceiling = isSidecar(container) ? Math.max(...pod.spec.containers.map(score)) : 1000;
  return Math.max(3, Math.min(999, ceiling, score(container)));
}
