/** The cluster's names, as Kubernetes's DNS specification 1.1.0 has them, with the device's pods as endpoints. Pure. */
import { isIP } from "node:net";
import type { Answer } from "dns-packet";
import { type Cidr, canonicalIp, familyOf, ipFromBytes, isInRanges } from "../../values/cidr.ts";
import type { LocalPod } from "../local-pod.ts";
import type { Service } from "../service.ts";
import { isPublished, selectedPods, targetPortOf } from "../service-ports.ts";

export const TTL_SECONDS = 5;

export interface ZoneInput {
  /** In lower case, with no dot at its end. */
  domain: string;
  ranges: Cidr[];
  /** By namespace/name. Undefined while they are not known. */
  services: Map<string, Service> | undefined;
  pods: LocalPod[];
}

/** All that a name has, of every type. A name can exist and have nothing. */
export type Found =
  | { kind: "records"; records: Answer[]; service?: Service }
  | { kind: "no-such-name"; service?: Service }
  | { kind: "not-known-yet" }
  | { kind: "not-ours" };

const NO_SUCH_NAME: Found = { kind: "no-such-name" };
const ttl = TTL_SECONDS;

const addressRecord = (name: string, data: string): Answer => ({
  name,
  type: familyOf(data) === 4 ? "A" : "AAAA",
  ttl,
  data,
});

export function isHeadless({ spec }: Service): boolean {
  return !spec.clusterIPs?.length && !spec.externalName;
}

export function soaRecord(domain: string): Answer {
  const times = { serial: 1, refresh: 7200, retry: 1800, expire: 86_400, minimum: ttl };
  return {
    name: domain,
    type: "SOA",
    ttl,
    data: { mname: `ns.dns.${domain}`, rname: `hostmaster.${domain}`, ...times },
  };
}

function nameOf({ metadata }: Service, domain: string): string {
  return `${metadata.name}.${metadata.namespace}.svc.${domain}`;
}

/** The addresses of a headless Service, each with the first label of its own name. */
function membersOf(service: Service, pods: LocalPod[]): { pod: LocalPod; ip: string; host: string }[] {
  const published = selectedPods(service, pods).filter((pod) => isPublished(service, pod));
  return published.flatMap((pod) =>
    pod.ips.map((ip) => {
      const host = (pod.subdomain === service.metadata.name && pod.hostname) || ip.replace(/[.:]/g, "-");
      return { pod, ip, host };
    }),
  );
}

/** `labels` are those before the Service's own name. Undefined if there is no such name. */
function serviceRecords(name: string, labels: string[], service: Service, zone: ZoneInput): Answer[] | undefined {
  const { clusterIPs = [], ports = [], externalName } = service.spec;
  if (externalName)
    return labels.length === 0 ? [{ name, type: "CNAME", ttl, data: externalName.replace(/\.$/, "") }] : undefined;
  const own = nameOf(service, zone.domain);
  const members = isHeadless(service) ? membersOf(service, zone.pods) : undefined;
  if (members?.length === 0) return undefined;
  const srv = (target: string, port: number | undefined): Answer[] =>
    port ? [{ name, type: "SRV", ttl, data: { priority: 0, weight: 100, port, target } }] : [];
  const srvRecords = (wanted: typeof ports): Answer[] =>
    wanted.flatMap((port) =>
      members
        ? members.flatMap(({ pod, host }) => srv(`${host}.${own}`, targetPortOf(port, pod)))
        : srv(own, port.port),
    );
  const [first, second] = labels;
  if (first === undefined) {
    const ips = members?.map(({ ip }) => ip) ?? clusterIPs;
    return [...ips.map((ip) => addressRecord(name, ip)), ...srvRecords(ports)];
  }
  const ofProtocol = ports.filter(({ protocol }) => `_${protocol.toLowerCase()}` === labels.at(-1));
  if (second === undefined && ofProtocol.length > 0) return [];
  const records =
    second === undefined
      ? (members ?? []).filter(({ host }) => host === first).map(({ ip }) => addressRecord(name, ip))
      : srvRecords(ofProtocol.filter((port) => port.name && `_${port.name}` === first));
  return labels.length <= 2 && records.length > 0 ? records : undefined;
}

function inCluster(name: string, labels: string[], zone: ZoneInput): Found {
  const exists = (records: Answer[] = []): Found => ({ kind: "records", records });
  const [kind, namespace, object, ...rest] = labels.toReversed();
  if (kind === undefined) return exists([soaRecord(zone.domain)]);
  if (kind === "dns-version" && !namespace) return exists([{ name, type: "TXT", ttl, data: "1.1.0" }]);
  if (kind !== "svc" && kind !== "pod") return NO_SUCH_NAME;
  if (namespace === undefined) return exists();
  if (kind === "pod") {
    if (object === undefined) return exists();
    const ip = [".", ":"].map((separator) => object.replaceAll("-", separator)).find((it) => isIP(it));
    return ip && !ip.includes("%") && rest.length === 0 ? exists([addressRecord(name, ip)]) : NO_SUCH_NAME;
  }
  if (!zone.services) return { kind: "not-known-yet" };
  if (object === undefined)
    return zone.services.values().some(({ metadata }) => metadata.namespace === namespace) ? exists() : NO_SUCH_NAME;
  const service = zone.services.get(`${namespace}/${object}`);
  if (!service) return NO_SUCH_NAME;
  const records = serviceRecords(name, rest.reverse(), service, zone);
  return records ? { kind: "records", records, service } : { kind: "no-such-name", service };
}

function reversedIp(name: string): string | undefined {
  const ipv4 = /^(.*)\.in-addr\.arpa$/.exec(name)?.[1]?.split(".").reverse().join(".");
  if (ipv4 && isIP(ipv4) === 4) return ipv4;
  const nibbles = /^((?:[\da-f]\.){32})ip6\.arpa$/.exec(name)?.[1];
  return nibbles && ipFromBytes(Buffer.from(nibbles.split(".").reverse().join(""), "hex"));
}

function pointers(name: string, ip: string, zone: ZoneInput): Found {
  const pods = zone.pods.filter(({ ips }) => ips.includes(ip));
  const namesOf = (service: Service): string[] => {
    const own = nameOf(service, zone.domain);
    if (service.spec.clusterIPs?.some((each) => canonicalIp(each) === ip)) return [own];
    if (pods.length === 0 || !isHeadless(service)) return [];
    return membersOf(service, pods).flatMap((member) => (member.ip === ip ? `${member.host}.${own}` : []));
  };
  const names = [...(zone.services?.values() ?? [])].flatMap(namesOf);
  if (names.length > 0) return { kind: "records", records: names.map((data) => ({ name, type: "PTR", ttl, data })) };
  return isInRanges(zone.ranges, ip) ? NO_SUCH_NAME : { kind: "not-ours" };
}

/** The records carry `name` as it was asked, capitals and all. */
export function lookUp(name: string, zone: ZoneInput): Found {
  const lower = name.toLowerCase();
  if (lower === zone.domain) return inCluster(name, [], zone);
  if (lower.endsWith(`.${zone.domain}`))
    return inCluster(name, lower.slice(0, -zone.domain.length - 1).split("."), zone);
  const ip = reversedIp(lower);
  return ip ? pointers(name, ip, zone) : { kind: "not-ours" };
}
