/** What a pod asks for and may use. CPU is in thousandths, the rest in bytes. */

import { isExtendedResource } from "../../values/labels.ts";
import { parseMilliQuantity, parseQuantity } from "../../values/quantity.ts";
import type { Container, Pod } from "./pod.ts";
import { allStatuses } from "./pod-status.ts";
import { containerNamed, isSidecar, plannedContainers } from "./traits.ts";

/** Those that a container may ask for, besides extended ones. */
export const RESOURCES = ["cpu", "memory", "ephemeral-storage"] as const;
/** 0 means no limit. */
export type Limits = Record<"cpu" | "memory", number>;
export type QosClass = "Guaranteed" | "Burstable" | "BestEffort";

export function amountOf(resource: string, quantity = "0"): number {
  return resource === "cpu" ? parseMilliQuantity(quantity) : parseQuantity(quantity);
}

/** 0 means no limit. */
export function limitOf({ resources }: Pick<Container, "resources">, resource: string): number {
  return amountOf(resource, resources?.limits?.[resource]);
}

export function requestOf({ resources }: Pick<Container, "resources">, resource: string): number {
  return amountOf(resource, resources?.requests?.[resource] ?? resources?.limits?.[resource]);
}

/** A container with no limit of its own has its pod's. */
export function enforcedLimit({ spec }: Pod, container: Container, resource: string): number {
  return limitOf(container, resource) || limitOf(spec, resource);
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
  return Math.max(duringInit, afterInit);
}

/** Without the overhead. A limit for the whole pod is its request too, if nothing requests any. */
function ownRequest(pod: Pod, resource: string): number {
  const stated = pod.spec.resources?.requests?.[resource];
  return stated === undefined
    ? peak(pod, resource, requestOf) || limitOf(pod.spec, resource)
    : amountOf(resource, stated);
}

export function podRequest(pod: Pod, resource: string): number {
  return ownRequest(pod, resource) + amountOf(resource, pod.spec.overhead?.[resource]);
}

/** 0 unless the pod or every container has a limit. */
export function podLimit(pod: Pod, resource: string): number {
  const isLimited = plannedContainers(pod).every((each) => limitOf(each, resource) > 0);
  const limit = limitOf(pod.spec, resource) || (isLimited ? peak(pod, resource, limitOf) : 0);
  return limit && limit + amountOf(resource, pod.spec.overhead?.[resource]);
}

export function qosOf(pod: Pod): QosClass {
  const { requests, limits } = pod.spec.resources ?? {};
  const isPodLevel = Object.keys({ ...requests, ...limits }).length > 0;
  const amounts = ["cpu", "memory"].flatMap((name) =>
    isPodLevel
      ? { request: ownRequest(pod, name), limit: limitOf(pod.spec, name) }
      : plannedContainers(pod).map((each) => ({ request: requestOf(each, name), limit: limitOf(each, name) })),
  );
  if (amounts.every(({ request, limit }) => request === 0 && limit === 0)) return "BestEffort";
  return amounts.every(({ request, limit }) => limit > 0 && request === limit) ? "Guaranteed" : "Burstable";
}

/** The pod with other resources for its containers. */
export function withResources(pod: Pod, of: (container: Container) => Container["resources"]): Pod {
  const resize = (container: Container): Container => ({ ...container, resources: of(container) });
  const { initContainers, containers } = pod.spec;
  return {
    ...pod,
    spec: { ...pod.spec, initContainers: initContainers?.map(resize), containers: containers.map(resize) },
  };
}

/** Gives `wanted` itself if it asks for what is allocated. Otherwise that version of the spec has not taken effect. */
export function withResourcesOf(allocated: Pod, wanted: Pod): Pod {
  const held = ({ name }: Container): Container["resources"] => containerNamed(allocated, name)?.resources;
  const { resources } = allocated.spec;
  const isSame = plannedContainers(wanted).every((each) => Bun.deepEquals(each.resources, held(each)));
  if (isSame && Bun.deepEquals(resources, wanted.spec.resources)) return wanted;
  return {
    ...wanted,
    metadata: { ...wanted.metadata, generation: allocated.metadata.generation },
    spec: { ...withResources(wanted, held).spec, resources },
  };
}

/** A pod with no checkpoint entry, as it was allocated. Its status tells whether a resize is still to be admitted. */
export function asAllocated(pod: Pod): Pod {
  if (!pod.status.conditions?.some(({ type }) => type === "PodResizePending")) return pod;
  const statuses = allStatuses(pod.status);
  return withResources(pod, ({ name, resources }) => statuses.find((it) => it.name === name)?.resources ?? resources);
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
  // What the pod requests beyond its containers is shared between them.
  const share = (ownRequest(pod, "memory") - peak(pod, "memory", requestOf)) / plannedContainers(pod).length;
  const score = (each: Container): number =>
    1000 - Math.floor((1000 * (requestOf(each, "memory") + share)) / memoryCapacityBytes);
  // A sidecar must outlast the containers that it serves.
  const isMain = pod.spec.containers.some(({ name }) => name === container.name);
  const ceiling = isSidecar(container) && !isMain ? Math.max(...pod.spec.containers.map(score)) : 1000;
  return Math.max(3, Math.min(999, ceiling, score(container)));
}
