/** Whether a pod that is bound to this Node may run on it. Reasons are the kubelet's, where it has one. */

import type { Pressure } from "../../node/pressure.ts";
import type { Resources } from "../../node/resources.ts";
import { isExtendedResource } from "../../values/labels.ts";
import type { Taint } from "../../values/taints.ts";
import { matchesNode, tolerationOf } from "../spec/placement.ts";
import type { Container, Pod } from "../spec/pod.ts";
import { podRequest, qosOf } from "../spec/resources.ts";
import { type RuntimeSupport, unsupportedByKernel, unsupportedByRuntime } from "../spec/runtime-support.ts";
import { appArmorOf, forbiddenSysctl } from "../spec/security.ts";
import { type HostPort, hasCriticalPriority, hostPorts, plannedContainers } from "../spec/traits.ts";
import { unsupportedFields } from "../spec/unsupported.ts";

export interface AdmitAttributes {
  nodeName: string;
  labels: Record<string, string>;
  taints: Taint[];
  allocatable: Resources;
  pressure: Pressure;
  /** The runtime can keep the image's own groups from a container. */
  strictGroups: boolean;
  /** The device can enforce an AppArmor profile. */
  appArmor: boolean;
  runtime: RuntimeSupport;
  kernelVersion: string;
  allowedUnsafeSysctls: string[];
  /** The pods that hold resources now. */
  others: Pod[];
}

export interface Rejection {
  reason: string;
  message: string;
  /** It rests on the Node object, which must be read afresh before it counts. */
  restsOnNode?: true;
}

/** What rules a pod out, whatever else the node runs. */
export function refusal(pod: Pod, allowedUnsafeSysctls: string[] = []): Rejection | undefined {
  if (pod.spec.os && pod.spec.os.name !== "linux") {
    return { reason: "PodOSNotSupported", message: "Failed to admit pod as the OS field doesn't match node OS" };
  }
  const unsupported = unsupportedFields(pod);
  if (unsupported) return { reason: "UnsupportedField", message: unsupported };
  const sysctl = forbiddenSysctl(pod, allowedUnsafeSysctls);
  return sysctl ? { reason: "SysctlForbidden", message: sysctl } : undefined;
}

function pressed(pod: Pod, { memory, disk, pids }: Pressure): Rejection | undefined {
  const tolerant =
    qosOf(pod) !== "BestEffort" ||
    tolerationOf(pod, { key: "node.kubernetes.io/memory-pressure", effect: "NoSchedule" });
  const conditions = [memory && !tolerant && "MemoryPressure", disk && "DiskPressure", pids && "PIDPressure"];
  const named = conditions.filter(Boolean).join(" ");
  if (!named || hasCriticalPriority(pod)) return undefined;
  return { reason: "Evicted", message: `The node had condition: [${named}]. ` };
}

function shortage(pod: Pod, { allocatable, others }: AdmitAttributes): Rejection | undefined {
  for (const [name, capacity] of [["pods", allocatable.pods] as const, ...Object.entries(allocatable)]) {
    const need = (each: Pod): number => (name === "pods" ? 1 : podRequest(each, name));
    const requested = need(pod);
    const used = requested > 0 ? others.reduce((sum, other) => sum + need(other), 0) : 0;
    if (used + requested <= capacity) continue;
    const figures = `requested: ${requested}, used: ${used}, capacity: ${capacity}`;
    const rejection = { reason: `OutOf${name}`, message: `Node didn't have enough resource: ${name}, ${figures}` };
    return isExtendedResource(name) ? { ...rejection, restsOnNode: true } : rejection;
  }
  return undefined;
}

function clash(a: HostPort, b: HostPort): boolean {
  const everywhere = [a, b].some(({ hostIp }) => hostIp === "" || hostIp === "0.0.0.0");
  return a.hostPort === b.hostPort && a.protocol === b.protocol && (everywhere || a.hostIp === b.hostIp);
}

function misplaced(pod: Pod, attributes: AdmitAttributes): Rejection | undefined {
  const failed = (reason: string, why: string): Rejection => ({
    reason,
    message: `Predicate ${reason} failed: ${why}`,
  });
  if ((pod.metadata.labels["kubernetes.io/os"] ?? "linux") !== "linux") {
    const message = "Failed to admit pod as the `kubernetes.io/os` label doesn't match node label";
    return { reason: "PodOSSelectorNodeLabelDoesNotMatch", message };
  }
  if (!matchesNode(pod, attributes.nodeName, attributes.labels)) {
    return { ...failed("NodeAffinity", "node(s) didn't match Pod's node affinity/selector"), restsOnNode: true };
  }
  if (hostPorts(pod).some((port) => attributes.others.flatMap(hostPorts).some((taken) => clash(port, taken)))) {
    return failed("NodePorts", "node(s) didn't have free ports for the requested pod ports");
  }
  if (attributes.taints.some((taint) => taint.effect === "NoExecute" && !tolerationOf(pod, taint))) {
    return { ...failed("TaintToleration", "node(s) had taints that the pod didn't tolerate"), restsOnNode: true };
  }
  if (pod.spec.securityContext?.supplementalGroupsPolicy === "Strict" && !attributes.strictGroups) {
    const message = "the container runtime does not support spec.securityContext.supplementalGroupsPolicy: Strict";
    return { reason: "SupplementalGroupsPolicyNotSupported", message };
  }
  return undefined;
}

/** Without AppArmor, CRI-O would run the container unconfined and say nothing. */
export function unconfinable(pod: Pod, containers: Container[], appArmor: boolean): Rejection | undefined {
  const profiles = containers.map((it) => appArmorOf(pod, it));
  if (appArmor || profiles.every((profile) => !profile || profile.type === "Unconfined")) return undefined;
  return { reason: "AppArmor", message: "Cannot enforce AppArmor: AppArmor is not enabled on the host" };
}

function unsupportedHere(pod: Pod, { runtime, kernelVersion }: AdmitAttributes): Rejection | undefined {
  const handler = pod.spec.runtimeClassName ? undefined : "";
  const message =
    unsupportedByRuntime(pod, plannedContainers(pod), runtime, handler) ?? unsupportedByKernel(pod, kernelVersion);
  return message ? { reason: "UnsupportedField", message } : undefined;
}

export function admit(pod: Pod, attributes: AdmitAttributes): Rejection | undefined {
  return (
    refusal(pod, attributes.allowedUnsafeSysctls) ??
    unsupportedHere(pod, attributes) ??
    unconfinable(pod, plannedContainers(pod), attributes.appArmor) ??
    pressed(pod, attributes.pressure) ??
    shortage(pod, attributes) ??
    misplaced(pod, attributes)
  );
}
