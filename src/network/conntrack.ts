/** A UDP flow keeps the destination of its first packet for as long as packets come, unless the kernel forgets it. */
import { type Family, ipFromBytes } from "../values/cidr.ts";
import { attribute, attributes, dump, NESTED, NETLINK_NETFILTER, request, unlessAbsent } from "./netlink.ts";
import type { Address } from "./service-ports.ts";
import { ADDRESS_FAMILY } from "./syscalls.ts";

const [GET, DELETE] = [0x101, 0x102];
const [ORIGINAL, REPLY] = [1, 2];
const UDP = 17;

export interface UdpFlow {
  caller: string;
  /** Where the caller sends. */
  called: Address;
  /** Where the packets arrive. */
  reached: Address;
  isMasqueraded: boolean;
}

function udpTuple(bytes: Buffer | undefined, family: Family): { from: Address; to: Address } | undefined {
  const parts = attributes(bytes);
  const ports = attributes(parts.get(2));
  if (ports.get(1)?.[0] !== UDP) return undefined;
  const ips = attributes(parts.get(1));
  const end = (side: 0 | 1): Address => ({
    ip: ipFromBytes(ips.get((family === 4 ? 1 : 3) + side) ?? Buffer.alloc(4)),
    port: ports.get(2 + side)?.readUInt16BE() ?? 0,
  });
  return { from: end(0), to: end(1) };
}

export function forgetUdpFlows(family: Family, isStale: (flow: UdpFlow) => boolean): void {
  const header = Buffer.from([ADDRESS_FAMILY[family], 0, 0, 0]);
  const stale = dump(NETLINK_NETFILTER, GET, [header], (entry) => {
    const fields = attributes(entry.subarray(4));
    const name = fields.get(ORIGINAL);
    const original = udpTuple(name, family);
    const reply = original && udpTuple(fields.get(REPLY), family);
    if (!name || !original || !reply) return [];
    const caller = original.from.ip;
    const flow = { caller, called: original.to, reached: reply.from, isMasqueraded: reply.to.ip !== caller };
    return isStale(flow) ? [attribute(ORIGINAL | NESTED, name)] : [];
  });
  for (const name of stale) unlessAbsent(() => request(NETLINK_NETFILTER, DELETE, [header, name]));
}
