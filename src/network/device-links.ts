/** The device's own interfaces, as far as the pod network depends on them. */
import { readdir, readFile, writeFile } from "node:fs/promises";
import { networkInterfaces } from "node:os";
import { orMissing } from "../system/disk.ts";
import { isReachable } from "../system/routes.ts";
import { type Cidr, canonicalIp, cidrAround, ipFromBytes } from "../values/cidr.ts";

export interface DeviceAddress {
  link: string;
  ip: string;
  network: Cidr;
}

const read = async (path: string): Promise<string> => (await orMissing(readFile(path, "utf8")))?.trim() ?? "";

/** Without the gateway, which is on `lo` and on the device's end of each pod's link. */
export function deviceAddresses(gateways: string[]): DeviceAddress[] {
  return Object.entries(networkInterfaces()).flatMap(([link, entries = []]) =>
    entries.flatMap(({ address, cidr }) => {
      const ip = canonicalIp(address);
      const isGateway =
        link === "lo" ? gateways.includes(ip) : link.startsWith("veth") && /\/(32|128)$/.test(cidr ?? "");
      if (!isReachable(ip) || isGateway) return [];
      return { link, ip, network: cidrAround(ip, Number(cidr?.split("/")[1] ?? 128)) };
    }),
  );
}

/** The least MTU among the links that have a default route. Undefined while there is none. */
export async function uplinkMtu(): Promise<number | undefined> {
  const links = [
    ...(await read("/proc/net/route")).matchAll(/^(\S+)\t0{8}\t(?:\S+\t){5}0{8}\t/gm),
    ...(await read("/proc/net/ipv6_route")).matchAll(/^0{32} 00 .* (?!lo$)(\S+)$/gm),
  ];
  const mtus = await Promise.all(links.map(async ([, link]) => Number(await read(`/sys/class/net/${link}/mtu`))));
  return mtus.some(Boolean) ? Math.min(...mtus.filter(Boolean)) : undefined;
}

async function setIfDifferent(path: string, value: string): Promise<void> {
  if (![value, ""].includes(await read(path))) await orMissing(writeFile(path, value));
}

/** The CNI plugin turns it on too, but only as it makes a pod, and `sysctl --system` may turn it off again. */
export async function enableForwarding(ranges: Cidr[]): Promise<void> {
  if (ranges.some(({ family }) => family === 4)) await setIfDifferent("/proc/sys/net/ipv4/ip_forward", "1");
  const folder = "/proc/sys/net/ipv6/conf";
  if (!ranges.some(({ family }) => family === 6) || (await read(`${folder}/all/forwarding`)) !== "0") return;
  // A device that forwards ignores its router's advertisements, and would lose its default route. A pod must not be
  // taken for a router.
  for (const link of await readdir(folder))
    if (!/^(veth|default$|all$)/.test(link) && (await read(`${folder}/${link}/accept_ra`)) === "1")
      await writeFile(`${folder}/${link}/accept_ra`, "2");
  await writeFile(`${folder}/all/forwarding`, "1");
}

/** Lets translated packets pass between 127.0.0.1 and these pods. The rules drop those that a pod addresses so itself. */
export async function allowLoopbackTo(podIps: string[]): Promise<void> {
  if (podIps.length === 0) return;
  for (const [, link, hex = ""] of (await read("/proc/net/route")).matchAll(/^(veth\w+)\t(\w{8})\t/gm))
    if (podIps.includes(ipFromBytes(Buffer.from(hex, "hex").reverse())))
      await setIfDifferent(`/proc/sys/net/ipv4/conf/${link}/route_localnet`, "1");
}
