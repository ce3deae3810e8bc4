/**
 * The address and the routes that the pod network has on `lo`. DNS listens on the address. Without the routes, a caller
 * on the host's network would fail before any rule saw it whenever the device has no default route.
 */
import { type Cidr, cidrAround, type Family, familyOf, gatewayOf, ipFromBytes, ipToBytes } from "../values/cidr.ts";
import { attribute, attributes, CREATE_OR_REPLACE, dump, NETLINK_ROUTE, request, unlessAbsent } from "./netlink.ts";
import { ADDRESS_FAMILY } from "./syscalls.ts";

const [NEW_ADDRESS, DELETE_ADDRESS, NEW_ROUTE, DELETE_ROUTE, GET_ROUTE] = [20, 21, 24, 25, 26];
const [DESTINATION, INTERFACE, METRIC, SOURCE] = [1, 4, 6, 7];
const [UNICAST, LOCAL, UNREACHABLE] = [1, 2, 7];
const [SCOPE_UNIVERSE, SCOPE_LINK, SCOPE_ANY] = [0, 253, 255];
const [LOCAL_ADDRESS, NO_DUPLICATE_CHECK] = [2, 2];
const MAIN_TABLE = 254;
const LOOPBACK_INDEX = 1;
/** Marks the routes as limpet's: `ip route show proto 108`. No routing daemon has this number. */
const PROTOCOL = 108;
/** So that a route of the device's own to the same place is neither replaced nor beaten. */
const OWN_METRIC = 40_108;

interface Route extends Cidr {
  type: number;
  source: string | undefined;
}

const u32 = (value: number): Buffer => Buffer.from(new Uint32Array([value]).buffer);
const hostPrefix = (family: Family): number => (family === 4 ? 32 : 128);
const keyOf = ({ address, prefix, source }: Route): string => `${address}/${prefix} ${source}`;

function addressMessage(ip: string): Buffer[] {
  const family = familyOf(ip);
  const head = Buffer.from([ADDRESS_FAMILY[family], hostPrefix(family), NO_DUPLICATE_CHECK, SCOPE_UNIVERSE]);
  return [head, u32(LOOPBACK_INDEX), attribute(LOCAL_ADDRESS, ipToBytes(ip))];
}

function routeMessage({ family, address, prefix, type, source }: Route, scope: number): Buffer[] {
  return [
    Buffer.from([ADDRESS_FAMILY[family], prefix, 0, 0, MAIN_TABLE, PROTOCOL, scope, type, 0, 0, 0, 0]),
    attribute(DESTINATION, ipToBytes(address)),
    attribute(METRIC, u32(OWN_METRIC)),
    ...(source ? [attribute(INTERFACE, u32(LOOPBACK_INDEX)), attribute(SOURCE, ipToBytes(source))] : []),
  ];
}

function ownRoutes(): Route[] {
  return dump(NETLINK_ROUTE, GET_ROUTE, [Buffer.alloc(12)], (reply): Route[] => {
    if (reply[5] !== PROTOCOL) return [];
    const found = attributes(reply.subarray(12));
    const [destination, source] = [found.get(DESTINATION), found.get(SOURCE)];
    if (!destination || found.get(METRIC)?.readUInt32LE() !== OWN_METRIC) return [];
    const range = cidrAround(ipFromBytes(destination), reply.readUInt8(1));
    return [{ ...range, type: reply.readUInt8(7), source: source && ipFromBytes(source) }];
  });
}

function routesOf(range: Cidr, destinations: string[]): Route[] {
  const { family } = range;
  const source = gatewayOf(range);
  // IPv6 turns a unicast route to `lo` into one that rejects.
  const type = family === 4 ? UNICAST : LOCAL;
  return [
    // It keeps packets for a pod that has gone off the uplink, and is the record that the address on `lo` is limpet's.
    { ...range, type: UNREACHABLE, source: undefined },
    ...destinations
      .filter((address) => familyOf(address) === family && address !== source)
      .map((address) => ({ family, address, prefix: hostPrefix(family), type, source })),
  ];
}

/** Makes the kernel hold these and no others of limpet's. */
export function setLoopbackRoutes(ranges: Cidr[], destinations: string[]): void {
  const wanted = new Map(ranges.flatMap((range) => routesOf(range, destinations)).map((it) => [keyOf(it), it]));
  const held = new Map(ownRoutes().map((route) => [keyOf(route), route]));
  const unwanted = [...held.values()].filter((route) => !wanted.has(keyOf(route)));
  for (const route of unwanted) {
    if (route.type === UNREACHABLE && !ranges.some((range) => gatewayOf(range) === gatewayOf(route)))
      unlessAbsent(() => request(NETLINK_ROUTE, DELETE_ADDRESS, addressMessage(gatewayOf(route))));
    unlessAbsent(() => request(NETLINK_ROUTE, DELETE_ROUTE, routeMessage(route, SCOPE_ANY)));
  }
  for (const [key, route] of wanted) {
    const scope = route.type === UNICAST ? SCOPE_LINK : SCOPE_UNIVERSE;
    if (!held.has(key)) request(NETLINK_ROUTE, NEW_ROUTE, routeMessage(route, scope), CREATE_OR_REPLACE);
    if (route.type === UNREACHABLE)
      request(NETLINK_ROUTE, NEW_ADDRESS, addressMessage(gatewayOf(route)), CREATE_OR_REPLACE);
  }
}

/** For a namespace that has just been made. */
export function bringLoopbackUp(): void {
  const [NEW_LINK, IS_UP] = [16, 1];
  request(NETLINK_ROUTE, NEW_LINK, [u32(0), u32(LOOPBACK_INDEX), u32(IS_UP), u32(IS_UP)]);
}
