/** Which UDP flows the present rules would have sent elsewhere. Pure. */
import { canonicalIp, familyOf, gatewayOf, isInRanges } from "../values/cidr.ts";
import type { UdpFlow } from "./conntrack.ts";
import { DNS_PORT, type RulesInput } from "./rules.ts";
import type { Address } from "./service-ports.ts";

/** For each address and UDP port that the rules translate, where it may lead. */
export type UdpTargets = Map<string, string[]>;

const textOf = ({ ip, port }: Address): string => `${ip} ${port}`;

export function udpTargets({ ranges, dnsAddresses, deviceAddresses, ports, pods }: RulesInput): UdpTargets {
  const targets: UdpTargets = new Map();
  const device = [...deviceAddresses, ...ranges.map(gatewayOf)];
  const add = (ips: string[], port: number, endpoints: Address[]): void => {
    for (const ip of ips.map(canonicalIp)) {
      const [key, reached] = [textOf({ ip, port }), endpoints.filter((it) => familyOf(it.ip) === familyOf(ip))];
      targets.set(key, [...(targets.get(key) ?? []), ...reached.map(textOf)]);
    }
  };
  const responders = ranges.map((range) => ({ ip: gatewayOf(range), port: DNS_PORT }));
  add([...dnsAddresses, ...ranges.map(gatewayOf)], 53, responders);
  for (const { protocol, ip, port, nodePort, endpoints, isLocal } of ports) {
    if (protocol !== "UDP") continue;
    if (!targets.has(textOf({ ip, port }))) add([ip], port, endpoints);
    if (nodePort) add(device, nodePort, isLocal ? endpoints : []);
  }
  for (const { ips, hostPorts } of pods)
    for (const { protocol, hostIp, hostPort, containerPort } of hostPorts) {
      const places = /^(|0\.0\.0\.0|::)$/.test(hostIp) ? [...device, "127.0.0.1"] : [hostIp];
      const endpoints = ips.map((ip) => ({ ip, port: containerPort }));
      if (protocol === "UDP") add(places, hostPort, endpoints);
    }
  return targets;
}

/** `before` is what the replaced rules translated. */
export function isStale(flow: UdpFlow, input: RulesInput, now: UdpTargets, before: UdpTargets): boolean {
  const [called, reached] = [textOf(flow.called), textOf(flow.reached)];
  const allowed = now.get(called);
  if (allowed ? !allowed.includes(reached) : before.has(called)) return true;
  // It began while the rules were flushed, so no reply can find its way back.
  const isPods = (ip: string): boolean => isInRanges(input.ranges, ip);
  const staysHere = isPods(flow.reached.ip) || input.deviceAddresses.includes(flow.reached.ip);
  return !flow.isMasqueraded && isPods(flow.caller) && !staysHere;
}
