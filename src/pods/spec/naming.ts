/** A pod's host name, resolver settings and hosts file. */
import type { Settings } from "../../config/settings.ts";
import type { Pod } from "./pod.ts";

export interface Resolver {
  servers: string[];
  searches: string[];
  options: string[];
}

/** What C libraries read of resolv.conf. */
const MAX_SERVERS = 3;
const MAX_SEARCHES = 32;

function names({ metadata, spec }: Pod, clusterDomain: string): { short: string; full: string | undefined } {
  const short = (spec.hostname || metadata.name).slice(0, 63).replace(/[-.]+$/, "");
  return { short, full: spec.subdomain && `${short}.${spec.subdomain}.${metadata.namespace}.svc.${clusterDomain}` };
}

/** Empty on the host's network, where the pod has the device's name. */
export function hostnameOf(pod: Pod, clusterDomain: string): string {
  if (pod.spec.hostNetwork) return "";
  const { short, full } = names(pod, clusterDomain);
  if (!full || !pod.spec.setHostnameAsFQDN) return short;
  if (full.length > 64) throw new Error(`the FQDN ${full} is longer than the 64 characters that a host name may have`);
  return full;
}

/** As the hosts file lists them. */
export function hostNamesOf(pod: Pod, clusterDomain: string): string[] {
  const { short, full } = names(pod, clusterDomain);
  return full ? [full, short] : [short];
}

const LOOPBACK_HOSTS = [
  "127.0.0.1\tlocalhost",
  "::1\tlocalhost ip6-localhost ip6-loopback",
  "fe00::0\tip6-localnet",
  "fe00::0\tip6-mcastprefix",
  "fe00::1\tip6-allnodes",
  "fe00::2\tip6-allrouters",
];

export function hostsFile(pod: Pod, hostNames: string[], podIps: string[], deviceHosts: string): string {
  const lines = (all: string[]): string => all.map((line) => `${line}\n`).join("");
  const ours = podIps.map((ip) => [ip, ...hostNames].join("\t"));
  const base = pod.spec.hostNetwork
    ? `# Kubernetes-managed hosts file (host network).\n${deviceHosts}`
    : lines(["# Kubernetes-managed hosts file.", ...LOOPBACK_HOSTS, ...ours]);
  const aliases = (pod.spec.hostAliases ?? []).map(({ ip, hostnames = [] }) => `${ip}\t${hostnames.join("\t")}`);
  return aliases.length > 0 ? base + lines(["", "# Entries added by HostAliases.", ...aliases]) : base;
}

export function parseResolvConf(text: string): Resolver {
  const resolver: Resolver = { servers: [], searches: [], options: [] };
  for (const line of text.split("\n")) {
    const [keyword, ...values] = line.trim().split(/\s+/);
    if (keyword === "nameserver") resolver.servers.push(...values.slice(0, 1));
    if (keyword === "search") resolver.searches = values.map((name) => name.replace(/\.$/, "")).filter(Boolean);
    if (keyword === "options") resolver.options.push(...values);
  }
  return resolver;
}

export function wantsClusterDns({ spec }: Pod): boolean {
  return spec.dnsPolicy === "ClusterFirstWithHostNet" || (spec.dnsPolicy === "ClusterFirst" && !spec.hostNetwork);
}

/** `device` is undefined where the setting names no file. */
export function resolverOf(
  pod: Pod,
  { clusterDNS, clusterDomain }: Pick<Settings, "clusterDNS" | "clusterDomain">,
  device: Resolver | undefined,
): Resolver {
  let base = device ?? { servers: ["127.0.0.1"], searches: ["."], options: [] };
  // A link-local server is named with one of the device's interfaces, which the pod lacks.
  if (!pod.spec.hostNetwork) base = { ...base, servers: base.servers.filter((server) => !server.includes("%")) };
  if (pod.spec.dnsPolicy === "None") base = { servers: [], searches: [], options: [] };
  else if (wantsClusterDns(pod) && clusterDNS.length > 0) {
    const prefixes = clusterDomain ? [`${pod.metadata.namespace}.svc.`, "svc.", ""] : [];
    const searches = [...prefixes.map((prefix) => prefix + clusterDomain), ...(device?.searches ?? [])];
    base = { servers: clusterDNS, searches, options: ["ndots:5"] };
  }
  const { nameservers = [], searches = [], options = [] } = pod.spec.dnsConfig ?? {};
  const allOptions = [...base.options, ...options.map(({ name, value }) => (value ? `${name}:${value}` : name))];
  return {
    servers: [...new Set([...base.servers, ...nameservers])].slice(0, MAX_SERVERS),
    searches: [...new Set([...base.searches, ...searches])].slice(0, MAX_SEARCHES),
    options: [...new Map(allOptions.map((option) => [option.split(":")[0], option])).values()],
  };
}
