/** Which of the device's addresses the kernel's routes lead out by. */
import { isIPv6 } from "node:net";
import type { NetworkInterfaceInfo } from "node:os";

/** Connecting a UDP socket only looks up the route. */
export async function addressTowards(ip: string): Promise<string | undefined> {
  try {
    const socket = await Bun.udpSocket({ hostname: isIPv6(ip) ? "::" : "0.0.0.0", connect: { hostname: ip, port: 9 } });
    const { address } = socket.address;
    socket.close();
    return address;
  } catch {
    return undefined;
  }
}

/** False for loopback, link-local and unspecified addresses. */
export function isReachable(ip: string): boolean {
  return !/^(127\.|169\.254\.|0\.0\.0\.0$|::1?$|fe[89ab].:)/i.test(ip);
}

/** The interfaces that have a default route, the cheapest first. */
function defaultInterfaces(table: string, pattern: RegExp, radix: number): string[] {
  const metric = (route: RegExpExecArray): number => Number.parseInt(route.groups?.metric ?? "", radix);
  return [...table.matchAll(pattern)].sort((a, b) => metric(a) - metric(b)).map((route) => route.groups?.name ?? "");
}

function routedInterfaces(routes4: string, routes6: string): Record<"IPv4" | "IPv6", string[]> {
  return {
    IPv4: defaultInterfaces(routes4, /^(?<name>\S+)\t0{8}\t(\S+\t){4}(?<metric>\d+)\t0{8}\t/gm, 10),
    IPv6: defaultInterfaces(routes6, /^0{32} 00 (\S+ ){3}(?<metric>\S+) (\S+ ){3} *(?<name>\S+)$/gm, 16),
  };
}

export function defaultInterface(routes4: string, routes6: string): string | undefined {
  // The kernel lists its unreachable IPv6 default as a route on loopback.
  return Object.values(routedInterfaces(routes4, routes6))
    .flat()
    .find((name) => name !== "lo");
}

/** `routes4` and `routes6` are the texts of /proc/net/route and /proc/net/ipv6_route. */
export function byDefaultRoute(
  interfaces: Record<string, Pick<NetworkInterfaceInfo, "address" | "family">[] | undefined>,
  routes4: string,
  routes6: string,
): string[] {
  const names = routedInterfaces(routes4, routes6);
  const routed = (["IPv4", "IPv6"] as const).flatMap((family) =>
    names[family].flatMap((name) => interfaces[name] ?? []).filter((entry) => entry.family === family),
  );
  // With no default route, any interface serves but those that only lead to containers.
  const others = Object.entries(interfaces).flatMap(([name, entries = []]) =>
    /^(lo$|cni|docker|veth|flannel|cali|cilium|kube-)/.test(name) ? [] : entries,
  );
  return [...new Set([...routed, ...others].map(({ address }) => address))].filter(isReachable);
}
