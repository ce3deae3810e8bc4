/** The device's firewall rules, as a script for `nft`. Pure. Only addresses and numbers from outside get into it. */
import { type Cidr, canonicalIp, type Family, familyOf, formatCidr, gatewayOf } from "../values/cidr.ts";
import { joinHostPort } from "../values/url.ts";
import type { LocalPod } from "./local-pod.ts";
import type { Address, ServicePort } from "./service-ports.ts";

export const TABLE = "limpet";
/** Packets put here each ClusterIP and port that has no pod on the device. */
export const TRIED_SET = "tried";
/** Port 53 leads here, since dnsmasq and its like hold port 53 of every address. */
export const DNS_PORT = 10553;
/** A refused call is led here. One that was only left alone would be taken up by a kube-proxy on the device. */
const REFUSAL_PORT = 10554;
/** The kernel drops the rest, so that a flood never reaches the agent's event loop. */
export const DNS_PACKETS_PER_SECOND = { caller: 500, all: 1000 };
/** How the bridges of containers and virtual machines begin their names. Their owners filter for them. */
export const GUEST_LINKS = ["docker", "br-", "podman", "cni", "virbr", "lxcbr", "lxdbr", "incusbr"];

export interface RulesInput {
  ranges: Cidr[];
  /** The families in which the device was no router until limpet turned forwarding on. */
  forwardsOnlyPods: Family[];
  dnsAddresses: string[];
  /** The device's own. Some kernels lack `fib`, which would tell. */
  deviceAddresses: string[];
  ports: ServicePort[];
  pods: LocalPod[];
}

/** The callers in an affinity set of the table that is being replaced. */
export type Affinities = (family: Family, set: string) => { ip: string; expiresInMs: number }[];

export const familyWord = (family: Family): string => (family === 4 ? "ip" : "ip6");
const block = (head: string, lines: string[]): string => `${head} {\n${lines.join("\n")}\n}`;
const elements = (items: string[]): string[] => (items.length > 0 ? [`elements = { ${items.join(",\n")} }`] : []);
const dnat = ({ ip, port }: Address): string => `dnat to ${joinHostPort(ip, port)}`;
const label = ({ ip, port }: Address): string => `${ip.replaceAll(":", "_")}-${port}`;
const lower = (protocol: string): string => protocol.toLowerCase();
const noteTried = (ip: string): string => `update @${TRIED_SET} { ${ip} daddr . th dport }`;
const chainOf = (port: ServicePort): string => `service-${label(port)}-${lower(port.protocol)}`;

/** The first of each key. nft refuses a map in which a key stands twice. */
function firstOfEach<T>(items: T[], key: (item: T) => string): T[] {
  return [...Map.groupBy(items, key).values()].flatMap((group) => group.slice(0, 1));
}

/** `meta random` picks among several endpoints, since some kernels lack `numgen`. */
function serviceChain(port: ServicePort, family: Family, affinities: Affinities): string[] {
  const { endpoints, affinitySeconds } = port;
  const [ip, protocol] = [familyWord(family), `meta l4proto ${lower(port.protocol)}`];
  const setOf = (endpoint: Address): string => `affinity-${label(port)}-${lower(port.protocol)}-${label(endpoint)}`;
  const chance = (left: number): string => (left > 1 ? ` meta random < ${Math.floor(2 ** 32 / left)}` : "");
  // A load balancer's name is looked up again only while somebody calls it.
  const noted = port.isLocal ? [] : [noteTried(ip)];
  if (!affinitySeconds) {
    const picks = endpoints.map((endpoint, at) => `${protocol}${chance(endpoints.length - at)} ${dnat(endpoint)}`);
    return [block(`chain ${chainOf(port)}`, [...noted, ...picks])];
  }
  const stick = (endpoint: Address): string[] => [
    block(`set ${setOf(endpoint)}`, [
      `type ipv${family}_addr; flags dynamic,timeout; timeout ${affinitySeconds}s; size 65535`,
      ...elements(
        affinities(family, setOf(endpoint)).map(({ ip: caller, expiresInMs }) => {
          const seconds = Math.max(1, Math.min(affinitySeconds, Math.ceil(expiresInMs / 1000)));
          return `${caller} expires ${seconds}s`;
        }),
      ),
    ]),
    // Two rules, so that a full set costs a caller its affinity and not its connection.
    block(`chain to-${setOf(endpoint)}`, [
      `update @${setOf(endpoint)} { ${ip} saddr }`,
      `${protocol} ${dnat(endpoint)}`,
    ]),
  ];
  return [
    ...endpoints.flatMap(stick),
    block(`chain ${chainOf(port)}`, [
      ...noted,
      ...endpoints.map((endpoint) => `${ip} saddr @${setOf(endpoint)} goto to-${setOf(endpoint)}`),
      ...endpoints.map((endpoint, at) => `${chance(endpoints.length - at)} goto to-${setOf(endpoint)}`),
    ]),
  ];
}

function hostPortRules(pods: LocalPod[], family: Family): string[] {
  const ip = familyWord(family);
  return pods.flatMap(({ ips, hostPorts }) => {
    const podIp = ips.find((each) => familyOf(each) === family);
    return hostPorts.flatMap(({ protocol, hostIp, hostPort, containerPort }) => {
      if (!podIp || (hostIp && familyOf(hostIp) !== family)) return [];
      // IPv6 cannot route its loopback address to a pod.
      const everywhere = family === 4 ? ["@device-ips", "127.0.0.0/8"] : ["@device-ips"];
      const places = !hostIp || /^(0\.0\.0\.0|::)$/.test(hostIp) ? everywhere : [canonicalIp(hostIp)];
      const target = dnat({ ip: podIp, port: containerPort });
      return places.map((place) => `${ip} daddr ${place} ${lower(protocol)} dport ${hostPort} ${target}`);
    });
  });
}

function natChains(range: Cidr, pods: LocalPod[]): string[] {
  const { family } = range;
  const [ip, cidr, gateway] = [familyWord(family), formatCidr(range), gatewayOf(range)];
  const toGateway = (port: number): string => dnat({ ip: gateway, port });
  // Before kube-proxy's -100, where that runs too: the first translation stands.
  const hooked = (hook: string): string =>
    block(`chain nat-${hook}`, [`type nat hook ${hook} priority -105`, "jump services"]);
  return [
    block("chain refuse", [`meta l4proto { tcp, udp, sctp } ${toGateway(REFUSAL_PORT)}`, "drop"]),
    block("chain unserved", [noteTried(ip), "goto refuse"]),
    block("chain services", [
      `${ip} daddr @dns meta l4proto { tcp, udp } th dport 53 ${toGateway(DNS_PORT)}`,
      `${ip} daddr . meta l4proto . th dport vmap @cluster-ports`,
      `${ip} daddr @cluster-ips goto refuse`,
      ...hostPortRules(pods, family),
      `${ip} daddr @device-ips meta l4proto . th dport vmap @node-ports`,
    ]),
    hooked("prerouting"),
    hooked("output"),
    block("chain nat-postrouting", [
      "type nat hook postrouting priority 95",
      'oifname "lo" accept',
      `${ip} saddr ${cidr} ${ip} daddr != ${cidr} masquerade`,
      `${ip} saddr . ${ip} daddr @hairpins masquerade`,
      ...(family === 4 ? [`ip saddr 127.0.0.0/8 ip daddr ${cidr} masquerade`] : []),
    ]),
  ];
}

const ONLY_PODS = [
  "ct state established,related accept",
  "ct status dnat accept",
  'iifname "veth*" accept',
  // With br_netfilter, frames that only cross a bridge come here too.
  'iifname "br*" oifname "br*" accept',
  ...GUEST_LINKS.flatMap((start) => [`iifname "${start}*" accept`, `oifname "${start}*" accept`]),
  "drop",
];

function filterChains(range: Cidr, forwardsOnlyPods: boolean): string[] {
  const { family } = range;
  const [ip, cidr, gateway] = [familyWord(family), formatCidr(range), gatewayOf(range)];
  const icmp = family === 4 ? "icmp" : "icmpv6";
  const toDns = `${ip} daddr ${gateway} meta l4proto { tcp, udp } th dport ${DNS_PORT}`;
  const over = (rate: number): string => `limit rate over ${rate}/second burst ${rate} packets`;
  // The destination port of the UDP packet that an ICMP error quotes.
  const quotedPort = `@th,${family === 4 ? 240 : 400},16`;
  const loopback = ["saddr", "daddr"].map((side) => `iifname "veth*" ip ${side} 127.0.0.0/8 drop`);
  return [
    // After connection tracking and before any translation, so it sees what the caller asked for.
    block("chain guard", [
      "type filter hook prerouting priority -150",
      ...(family === 4 ? loopback : ["icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept"]),
      'iifname "lo" accept',
      `iifname "veth*" ${ip} saddr ${cidr} accept`,
      `${ip} saddr ${cidr} drop`,
      "ct state established,related accept",
      // A host port's translation comes before the kernel would drop a packet for a loopback address.
      ...(family === 4 ? ["ip daddr 127.0.0.0/8 drop"] : []),
      ...[cidr, "@cluster-ips"].map((place) => `${ip} daddr ${place} drop`),
      `${ip} daddr @dns meta l4proto { tcp, udp } th dport 53 drop`,
    ]),
    block("chain input", [
      "type filter hook input priority -10",
      // ICMP errors are rate-limited, so TCP would often hang on one.
      `${ip} daddr ${gateway} tcp dport ${REFUSAL_PORT} reject with tcp reset`,
      `${ip} daddr ${gateway} meta l4proto { udp, sctp } th dport ${REFUSAL_PORT} reject`,
      `${toDns} update @dns-callers { ${ip} saddr ${over(DNS_PACKETS_PER_SECOND.caller)} } drop`,
      `${toDns} ${over(DNS_PACKETS_PER_SECOND.all)} drop`,
    ]),
    // While the agent restarts, a resolver that hears nothing asks again. One that is refused gives up.
    block("chain output", [
      "type filter hook output priority -10",
      `${ip} saddr ${gateway} ${icmp} type destination-unreachable ${quotedPort} ${DNS_PORT} drop`,
      `${ip} saddr ${gateway} tcp sport ${DNS_PORT} tcp flags & rst == rst tcp sequence 0 drop`,
    ]),
    block("chain forward", [
      "type filter hook forward priority -150",
      // A pod keeps the MTU that it was made with, and the uplink may have come or changed since.
      `${ip} saddr ${cidr} tcp flags & syn == syn tcp option maxseg size set rt mtu`,
      ...(forwardsOnlyPods ? ONLY_PODS : []),
    ]),
  ];
}

function table(range: Cidr, input: RulesInput, affinities: Affinities): string {
  const { family } = range;
  const address = `ipv${family}_addr`;
  const own = (ips: string[]): string[] => [...new Set(ips.filter((ip) => familyOf(ip) === family).map(canonicalIp))];
  const set = (name: string, type: string, items: string[]): string =>
    block(name, [`type ${type}`, ...elements(items)]);
  const clusterKey = ({ ip, protocol, port }: ServicePort): string => `${ip} . ${lower(protocol)} . ${port}`;
  const nodeKey = ({ protocol, nodePort }: ServicePort): string => `${lower(protocol)} . ${nodePort}`;
  const ports = firstOfEach(
    input.ports.filter(({ ip }) => familyOf(ip) === family),
    clusterKey,
  );
  const served = ports.filter(({ endpoints }) => endpoints.length > 0);
  const clusterPorts = ports.map((it) => `${clusterKey(it)} : goto ${it.endpoints[0] ? chainOf(it) : "unserved"}`);
  const nodePorts = firstOfEach(
    ports.filter(({ nodePort }) => nodePort),
    nodeKey,
  ).map((port) => `${nodeKey(port)} : goto ${port.isLocal ? chainOf(port) : "refuse"}`);
  const podIps = own(input.pods.flatMap(({ hostNetwork, ips }) => (hostNetwork ? [] : ips)));
  return block(`table ${familyWord(family)} ${TABLE}`, [
    set("set dns", address, own([gatewayOf(range), ...input.dnsAddresses])),
    set("set device-ips", address, own([gatewayOf(range), ...input.deviceAddresses])),
    set("set cluster-ips", address, own(ports.map(({ ip }) => ip))),
    set("set hairpins", `${address} . ${address}`, podIps.map((ip) => `${ip} . ${ip}`).sort()),
    set(`set ${TRIED_SET}`, `${address} . inet_service; flags dynamic,timeout; timeout 1m; size 1024`, []),
    set("set dns-callers", `${address}; flags dynamic,timeout; timeout 1m; size 1024`, []),
    set("map cluster-ports", `${address} . inet_proto . inet_service : verdict`, clusterPorts),
    set("map node-ports", "inet_proto . inet_service : verdict", nodePorts),
    ...served.flatMap((port) => serviceChain(port, family, affinities)),
    ...natChains(range, input.pods),
    ...filterChains(range, input.forwardsOnlyPods.includes(family)),
  ]);
}

/** A table is added first, so that it can be deleted whether or not it was there. */
export function removalScript(families: Family[]): string {
  return families.map((it) => `table ${familyWord(it)} ${TABLE}\ndelete table ${familyWord(it)} ${TABLE}\n`).join("");
}

/** Replaces the table of each range's family. */
export function rulesScript(input: RulesInput, affinities: Affinities = () => []): string {
  return input.ranges.map((range) => `${removalScript([range.family])}${table(range, input, affinities)}\n`).join("");
}
