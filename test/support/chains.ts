/** Certificates of any shape, bad ones too, written byte by byte. */
import { createPublicKey, generateKeyPairSync, type KeyObject, sign } from "node:crypto";
import { bitString, element, objectId, sequence, set, utf8 } from "../../src/pki/der.ts";
import { keyToPem, toPem } from "../../src/pki/pem.ts";

const bytes = (...values: number[]): Buffer => Buffer.from(values);
const TRUE = element(1, bytes(255));
const NULL = element(5);

export const extension = (id: string, value: Buffer, critical = false): Buffer =>
  sequence(objectId(id), ...(critical ? [TRUE] : []), element(4, value));

export const dns = (name: string): Buffer => element(0x82, Buffer.from(name));
export const email = (name: string): Buffer => element(0x81, Buffer.from(name));
export const uri = (name: string): Buffer => element(0x86, Buffer.from(name));
/** An address, and in a constraint its mask after it. */
export const ip = (...octets: number[]): Buffer => element(0x87, bytes(...octets));
const nameOf = (name: string, encode = utf8): Buffer => sequence(set(sequence(objectId("2.5.4.3"), encode(name))));
export const directory = (name: string): Buffer => element(0xa4, nameOf(name));

export const names = (...list: Buffer[]): Buffer => extension("2.5.29.17", sequence(...list));
export const isCa = (yes = true, maxCasBelow?: number): Buffer =>
  extension(
    "2.5.29.19",
    sequence(...(yes ? [TRUE] : []), ...(maxCasBelow === undefined ? [] : [element(2, bytes(maxCasBelow))])),
    true,
  );
export const USAGE = { sign: 0x80, encipher: 0x20, signCertificates: 0x04, signLists: 0x02 };
export const usage = (bits: number): Buffer =>
  extension("2.5.29.15", element(3, bytes(Math.log2(bits & -bits), bits)), true);
const PURPOSES = { server: "1.3.6.1.5.5.7.3.1", client: "1.3.6.1.5.5.7.3.2", any: "2.5.29.37.0" };
export const purpose = (name: keyof typeof PURPOSES): Buffer =>
  extension("2.5.29.37", sequence(objectId(PURPOSES[name])));
const constraint =
  (tag: number) =>
  (base: Buffer, critical = true): Buffer =>
    extension("2.5.29.30", sequence(element(tag, sequence(base))), critical);
export const [permit, exclude] = [constraint(0xa0), constraint(0xa1)];
export const ANY_POLICY = "2.5.29.32.0";
export const policy = (id: string): Buffer => extension("2.5.29.32", sequence(sequence(objectId(id))));
export const mapPolicy = (from: string, to: string): Buffer =>
  extension("2.5.29.33", sequence(sequence(objectId(from), objectId(to))), true);
export const requirePolicy = (after: number): Buffer =>
  extension("2.5.29.36", sequence(element(0x80, bytes(after))), true);
export const inhibitMapping = (after: number): Buffer =>
  extension("2.5.29.36", sequence(element(0x81, bytes(after))), true);
export const inhibitAnyPolicy = (after: number): Buffer => extension("2.5.29.54", element(2, bytes(after)), true);

export const CA = [isCa(), usage(USAGE.signCertificates)];
export const SERVER = [usage(USAGE.sign), purpose("server"), names(dns("api.corp.test"))];

export interface Shape {
  extensions?: Buffer[];
  /** From and to, in years from now. */
  years?: [number, number];
  /** A key, a curve, or a size of RSA. */
  key?: KeyObject | string | number;
  hash?: "sha1" | "sha256" | "sha512";
  version?: 1 | 3;
  serial?: number;
  /** Names its issuer in another kind of string than the issuer does. */
  printableIssuer?: boolean;
}

export interface Issued {
  name: string;
  privateKey: KeyObject;
  pem: string;
  key: string;
  /** What its holder presents: the certificate and its issuers, without the root. */
  chain: string;
  issuer: Issued | undefined;
}

const SIGNATURES = {
  ec: { sha1: "1.2.840.10045.4.1", sha256: "1.2.840.10045.4.3.2", sha512: "1.2.840.10045.4.3.4" },
  rsa: { sha1: "1.2.840.113549.1.1.5", sha256: "1.2.840.113549.1.1.11", sha512: "1.2.840.113549.1.1.13" },
};

function keyOf(wanted: KeyObject | string | number): KeyObject {
  if (typeof wanted === "object") return wanted;
  if (wanted === "ed25519") return generateKeyPairSync("ed25519").privateKey;
  if (typeof wanted === "string") return generateKeyPairSync("ec", { namedCurve: wanted }).privateKey;
  return generateKeyPairSync("rsa", { modulusLength: wanted }).privateKey;
}

function dateIn(years: number): Buffer {
  const text = new Date(Date.now() + years * 365 * 86_400_000).toISOString().replace(/[-:T]|\.\d+/g, "");
  return text < "2050" ? element(0x17, Buffer.from(text.slice(2))) : element(0x18, Buffer.from(text));
}

/** Without an issuer it signs itself. */
export function issue(name: string, issuer: Issued | undefined, shape: Shape = {}): Issued {
  const { extensions = [], years = [-1, 1], hash = "sha256", version = 3, serial = 1 } = shape;
  const privateKey = keyOf(shape.key ?? "P-256");
  const signer = issuer?.privateKey ?? privateKey;
  const type = signer.asymmetricKeyType as "ec" | "rsa" | "ed25519";
  const algorithm =
    type === "ed25519"
      ? sequence(objectId("1.3.101.112"))
      : sequence(objectId(SIGNATURES[type][hash]), ...(type === "rsa" ? [NULL] : []));
  const content = sequence(
    ...(version === 3 ? [element(0xa0, element(2, bytes(2)))] : []),
    element(2, bytes(serial)),
    algorithm,
    nameOf(issuer?.name ?? name, shape.printableIssuer ? (text) => element(0x13, Buffer.from(text)) : utf8),
    sequence(...years.map(dateIn)),
    nameOf(name),
    createPublicKey(privateKey).export({ type: "spki", format: "der" }),
    ...(version === 3 && extensions.length > 0 ? [element(0xa3, sequence(...extensions))] : []),
  );
  const signature = sign(type === "ed25519" ? null : hash, content, signer);
  const pem = toPem("CERTIFICATE", sequence(content, algorithm, bitString(signature)));
  return {
    name,
    privateKey,
    pem,
    key: keyToPem(privateKey),
    issuer,
    chain: pem + (issuer?.issuer ? issuer.chain : ""),
  };
}
