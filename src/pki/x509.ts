/** The names that a serving certificate is for, and a certificate that vouches for itself. */
import { type KeyObject, randomBytes, X509Certificate } from "node:crypto";
import { isIP, isIPv4 } from "node:net";
import { element, objectId, sequence } from "./der.ts";
import { type Pair, pairOf } from "./pem.ts";
import { attribute, OID, publicKeyDer, signed } from "./signing-request.ts";

const SUBJECT_ALT_NAME = "2.5.29.17";
const EXTENDED_KEY_USAGE = "2.5.29.37";
const SERVER_AUTH = "1.3.6.1.5.5.7.3.1";

export function covers(leaf: X509Certificate, names: string[]): boolean {
  return names.every((name) => (isIP(name) ? leaf.checkIP(name) : leaf.checkHost(name, { subject: "never" })));
}

function addressBytes(ip: string): Buffer {
  if (isIPv4(ip)) return Buffer.from(ip.split(".").map(Number));
  // A URL spells every IPv6 address in hexadecimal groups alone.
  const [before = "", after = ""] = new URL(`http://[${ip}]`).hostname.slice(1, -1).split("::");
  const hex = (groups: string): string => groups.replace(/(\w+):?/g, (_, group: string) => group.padStart(4, "0"));
  return Buffer.from(hex(before) + hex(after).padStart(32 - hex(before).length, "0"), "hex");
}

function extension(oid: string, value: Buffer): Buffer {
  return sequence(objectId(oid), element(0x04, value));
}

export function namesExtension(names: string[]): Buffer {
  const encoded = names.map((name) =>
    isIP(name) ? element(0x87, addressBytes(name)) : element(0x82, Buffer.from(name)),
  );
  return extension(SUBJECT_ALT_NAME, sequence(...encoded));
}

function time(ms: number): Buffer {
  const text = new Date(ms).toISOString().replace(/[-:T]|\.\d+/g, "");
  // RFC 5280 asks for two-digit years until 2050.
  return text < "2050" ? element(0x17, Buffer.from(text.slice(2))) : element(0x18, Buffer.from(text));
}

export function selfSign(key: KeyObject, names: string[], fromMs: number, untilMs: number): Pair {
  const name = sequence(attribute(OID.commonName, `${names[0]?.slice(0, 50)}@${Math.floor(fromMs / 1000)}`));
  const content = sequence(
    element(0xa0, element(0x02, Buffer.from([2]))),
    element(0x02, Buffer.from([1]), randomBytes(15)),
    sequence(objectId(OID.ecdsaWithSha256)),
    name,
    sequence(time(fromMs), time(untilMs)),
    name,
    publicKeyDer(key),
    element(0xa3, sequence(namesExtension(names), extension(EXTENDED_KEY_USAGE, sequence(objectId(SERVER_AUTH))))),
  );
  return pairOf([new X509Certificate(signed(content, key))], key);
}
