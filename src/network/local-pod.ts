/** The part of one of the device's pods that Services, host ports and DNS need. */
import * as v from "valibot";
import type { Pod } from "../pods/spec/pod.ts";
import { allStatuses, type PodStatus } from "../pods/spec/pod-status.ts";
import { hostPorts, isSidecar } from "../pods/spec/traits.ts";
import { canonicalIp } from "../values/cidr.ts";
import { Ip, Port, Protocol } from "./service.ts";

const NamedPort = v.object({ name: v.string(), protocol: Protocol, containerPort: Port });
const HostPort = v.object({
  protocol: Protocol,
  containerPort: Port,
  hostPort: Port,
  hostIp: v.union([Ip, v.literal("")]),
});

export const LocalPodSchema = v.object({
  namespace: v.string(),
  name: v.string(),
  labels: v.record(v.string(), v.string()),
  hostname: v.optional(v.string()),
  subdomain: v.optional(v.string()),
  hostNetwork: v.boolean(),
  ips: v.array(Ip),
  namedPorts: v.array(NamedPort),
  hostPorts: v.array(HostPort),
  isReady: v.boolean(),
  isTerminating: v.boolean(),
  /** Readiness holds for these containers only. */
  containerIds: v.array(v.string()),
});
export type LocalPod = v.InferOutput<typeof LocalPodSchema>;

/** Undefined for a pod that has no sandbox, since its last address may be another pod's by now. */
export function localPodOf(pod: Pod, status: PodStatus): LocalPod | undefined {
  const { metadata, spec } = pod;
  const holds = (type: string): boolean =>
    status.conditions?.some((condition) => condition.type === type && condition.status === "True") ?? false;
  if (!holds("PodReadyToStartContainers")) return undefined;
  const containers = [...spec.containers, ...(spec.initContainers ?? []).filter(isSidecar)];
  return {
    namespace: metadata.namespace,
    name: metadata.name,
    labels: metadata.labels,
    hostname: spec.hostname,
    subdomain: spec.subdomain,
    hostNetwork: Boolean(spec.hostNetwork),
    ips: (status.podIPs ?? []).flatMap(({ ip }) => (v.is(Ip, ip) ? canonicalIp(ip) : [])),
    // No API server has validated a static pod.
    namedPorts: containers.flatMap(({ ports = [] }) =>
      ports.flatMap((port) => (v.is(NamedPort, port) ? v.parse(NamedPort, port) : [])),
    ),
    hostPorts: spec.hostNetwork ? [] : hostPorts(pod).flatMap((port) => (v.is(HostPort, port) ? port : [])),
    isReady: holds("Ready"),
    isTerminating: Boolean(metadata.deletionTimestamp),
    containerIds: allStatuses(status).flatMap(({ containerID }) => containerID ?? []),
  };
}
