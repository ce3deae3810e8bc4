/** IP addresses and ranges, as text and as bytes. */
import { isIP } from "node:net";
import { InvalidValue, quote } from "./invalid.ts";

export type Family = 4 | 6;

export interface Cidr {
  family: Family;
  /** The range's first address. */
  address: string;
  prefix: number;
}

export function familyOf(ip: string): Family {
  return ip.includes(":") ? 6 : 4;
}

/** The one spelling by which addresses are compared. It has no zone. */
export function canonicalIp(ip: string): string {
  return familyOf(ip) === 4 ? ip : new URL(`http://[${ip.split("%")[0]}]`).hostname.slice(1, -1);
}

/**
 * An address as Kubernetes reads one, in its usual spelling. Leading zeros do not mean octal, and an IPv4 address that
 * is written as IPv6 is IPv4.
 */
export function readIp(text: string): string | undefined {
  const [address = "", ...zone] = text.split("%");
  const plain = address.replace(/(?<=^|[.:])0+(?=[\da-f])/gi, "");
  if (!isIP([plain, ...zone].join("%"))) return undefined;
  const canonical = canonicalIp(plain);
  if (/^::ffff:\w+:\w+$/.test(canonical)) return ipFromBytes(ipToBytes(canonical).subarray(12));
  return [canonical, ...zone].join("%");
}

export function ipToBytes(ip: string): Buffer {
  if (familyOf(ip) === 4) return Buffer.from(ip.split(".").map(Number));
  const [head = [], tail = []] = canonicalIp(ip)
    .split("::")
    .map((half) => half.split(":").filter(Boolean));
  const groups = [...head, ...Array<string>(8 - head.length - tail.length).fill("0"), ...tail];
  return Buffer.from(groups.map((group) => group.padStart(4, "0")).join(""), "hex");
}

export function ipFromBytes(bytes: Buffer): string {
  return bytes.length === 4 ? bytes.join(".") : canonicalIp(bytes.toString("hex").replace(/.{4}(?!$)/g, "$&:"));
}

/** The range of that size which holds the address. */
export function cidrAround(ip: string, prefix: number): Cidr {
  const bytes = ipToBytes(ip);
  for (const [at, byte] of bytes.entries()) bytes[at] = byte & (0xff00 >> Math.min(8, Math.max(0, prefix - 8 * at)));
  return { family: familyOf(ip), address: ipFromBytes(bytes), prefix };
}

export function contains({ address, prefix }: Cidr, ip: string): boolean {
  return cidrAround(ip, prefix).address === address;
}

export function isInRanges(ranges: Cidr[], ip: string): boolean {
  return ranges.some((range) => contains(range, ip));
}

export function formatCidr({ address, prefix }: Cidr): string {
  return `${address}/${prefix}`;
}

/** The address that the device itself has in the pods' range. */
export function gatewayOf({ address }: Cidr): string {
  const bytes = ipToBytes(address);
  bytes.writeUInt8(bytes.readUInt8(bytes.length - 1) | 1, bytes.length - 1);
  return ipFromBytes(bytes);
}

export function parsePodCidr(text: string): Cidr {
  const [, written = "", bits] = /^([^%/]+)\/(\d{1,3})$/.exec(text) ?? [];
  const [ip, prefix] = [readIp(written), Number(bits)];
  if (!ip) throw new InvalidValue(`${quote(text)} is not a range`, "Write one like 10.42.7.0/24 or fd42:7::/64.");
  const longest = familyOf(ip) === 4 ? 30 : 126;
  if (prefix < 8 || prefix > longest)
    throw new InvalidValue(`${quote(text)} is too large or too small`, `Give a prefix from /8 to /${longest}.`);
  const range = cidrAround(ip, prefix);
  if (!/^(0\.|127\.|169\.254\.|2(2[4-9]|[3-5]\d)\.|::|fe[89ab].:|ff..:)/.test(range.address)) return range;
  throw new InvalidValue(`${quote(text)} is a reserved range`, "Give a private one, like 10.42.7.0/24 or fd42:7::/64.");
}
