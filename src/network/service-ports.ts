/** Works out where each port of each Service leads. Pure. */
import { isReachable } from "../system/routes.ts";
import { canonicalIp, familyOf } from "../values/cidr.ts";
import type { LocalPod } from "./local-pod.ts";
import { API_SERVICE, type Protocol, type Service, type ServicePortSpec, serviceName } from "./service.ts";

export interface Address {
  ip: string;
  port: number;
}

/** One port of one of a Service's ClusterIPs. */
export interface ServicePort extends Address {
  /** namespace/name. */
  service: string;
  protocol: Protocol;
  nodePort: number | undefined;
  /** With none, callers are refused. */
  endpoints: Address[];
  /** The endpoints are the device's own pods. No others are offered to the LAN. */
  isLocal: boolean;
  affinitySeconds: number | undefined;
}

export interface Remote {
  apiServer: Address | undefined;
  /** The addresses of a load balancer that has only a name. */
  addressesOf(hostname: string): string[];
}

/** A Service with no selector selects nothing. */
export function selectedPods({ metadata, spec }: Service, pods: LocalPod[]): LocalPod[] {
  const selector = Object.entries(spec.selector ?? {});
  if (selector.length === 0) return [];
  return pods.filter(
    ({ namespace, labels }) =>
      namespace === metadata.namespace && selector.every(([key, value]) => labels[key] === value),
  );
}

/** As an EndpointSlice's `ready`. */
export function isPublished({ spec }: Service, pod: LocalPod): boolean {
  return Boolean(spec.publishNotReadyAddresses) || (pod.isReady && !pod.isTerminating);
}

export function targetPortOf(
  { port, protocol, targetPort = port }: ServicePortSpec,
  pod: LocalPod,
): number | undefined {
  if (typeof targetPort === "number") return targetPort;
  return pod.namedPorts.find((named) => named.name === targetPort && named.protocol === protocol)?.containerPort;
}

function localEndpoints(service: Service, port: ServicePortSpec, pods: LocalPod[], clusterIp: string): Address[] {
  const addressOf = (pod: LocalPod): Address[] => {
    const [ip, target] = [pod.ips.find((each) => familyOf(each) === familyOf(clusterIp)), targetPortOf(port, pod)];
    return ip && target ? [{ ip, port: target }] : [];
  };
  const ready = pods.filter((pod) => isPublished(service, pod)).flatMap(addressOf);
  return ready.length > 0 ? ready : pods.filter(({ isReady }) => isReady).flatMap(addressOf);
}

export function balancerNames({ status }: Service): string[] {
  return (status?.loadBalancer.ingress ?? []).flatMap(({ ip, hostname }) => (!ip && hostname) || []);
}

function remoteEndpoints(service: Service, port: number, remote: Remote, clusterIp: string): Address[] {
  const isSameFamily = (ip: string): boolean => familyOf(ip) === familyOf(clusterIp);
  if (serviceName(service) === API_SERVICE)
    return remote.apiServer && isSameFamily(remote.apiServer.ip) ? [remote.apiServer] : [];
  const balancers = (service.status?.loadBalancer.ingress ?? []).flatMap(({ ip }) => ip ?? []);
  const choices = [[...balancers, ...balancerNames(service).flatMap(remote.addressesOf)], service.spec.externalIPs];
  const usable = choices.map((ips = []) => ips.map(canonicalIp).filter((ip) => isSameFamily(ip) && isReachable(ip)));
  return (usable.find((ips) => ips.length > 0) ?? []).map((ip) => ({ ip, port }));
}

/** Sorted, so that the same endpoints give the same rules. */
function distinct(addresses: Address[]): Address[] {
  const byText = new Map(addresses.map((address) => [`${address.ip} ${address.port}`, address]));
  return [...byText].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, address]) => address);
}

export function servicePorts(services: Iterable<Service>, pods: LocalPod[], remote: Remote): ServicePort[] {
  const found: ServicePort[] = [];
  for (const service of services) {
    const { clusterIPs = [], ports = [], sessionAffinityConfig } = service.spec;
    const selected = selectedPods(service, pods);
    for (const ip of clusterIPs.map(canonicalIp))
      for (const port of ports) {
        const local = localEndpoints(service, port, selected, ip);
        found.push({
          service: serviceName(service),
          ip,
          port: port.port,
          protocol: port.protocol,
          nodePort: port.nodePort,
          endpoints: distinct(local.length > 0 ? local : remoteEndpoints(service, port.port, remote, ip)),
          isLocal: local.length > 0,
          affinitySeconds: sessionAffinityConfig?.clientIP.timeoutSeconds,
        });
      }
  }
  return found;
}
