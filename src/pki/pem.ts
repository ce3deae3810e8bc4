import { createPrivateKey, createPublicKey, type KeyObject, X509Certificate } from "node:crypto";
import { InvalidValue } from "../values/invalid.ts";
import { KEY_USAGE_REMEDY } from "../values/tls.ts";
import { decodeText } from "../values/yaml.ts";
import { lacksDigitalSignature } from "./certificate.ts";

const MAX_BLOCKS = 512;

export interface Pair {
  /** The leaf and its chain, and nothing else that the file held. */
  certificatePem: string;
  keyPem: string;
  leaf: X509Certificate;
}

export function toPem(label: string, der: Uint8Array): string {
  const body = Buffer.from(der)
    .toString("base64")
    .replace(/.{1,64}/g, "$&\n");
  return `-----BEGIN ${label}-----\n${body}-----END ${label}-----\n`;
}

/** The whole blocks of a PEM file. Text around them, indentation and line ends do not matter. */
function blocks(input: Buffer | string): { label: string; der: Buffer; encrypted: boolean }[] {
  const parts = (typeof input === "string" ? input : decodeText(input)).split("-----BEGIN ", MAX_BLOCKS + 2).slice(1);
  if (parts.length > MAX_BLOCKS)
    throw new InvalidValue(`it has over ${MAX_BLOCKS} PEM blocks`, "Keep those that are needed.");
  return parts.flatMap((part) => {
    const label = /^([A-Z0-9 ]{1,40})-----/.exec(part)?.[1];
    const end = part.indexOf(`-----END ${label}-----`);
    if (!label || end < 0) return [];
    const body = part.slice(label.length + 5, end);
    return [{ label, der: Buffer.from(body, "base64"), encrypted: `${label}${body}`.includes("ENCRYPTED") }];
  });
}

/** The certificates of a PEM file, not yet parsed. */
export function encodedCertificates(input: Buffer | string): Buffer[] {
  return blocks(input).flatMap(({ label, der }) => (label === "CERTIFICATE" ? [der] : []));
}

/** As for kubectl, one damaged CA does not spoil the others in its file. */
export function soundCertificates(encoded: Buffer[]): X509Certificate[] {
  return encoded.flatMap((der) => {
    try {
      return [new X509Certificate(der)];
    } catch {
      return [];
    }
  });
}

export function parseCertificates(input: Buffer | string): [X509Certificate, ...X509Certificate[]] {
  const encoded = encodedCertificates(input);
  const sound = soundCertificates(encoded);
  if (sound.length < encoded.length) throw new InvalidValue("a certificate in it is damaged", "Copy the file again.");
  const [first, ...rest] = sound;
  if (!first)
    throw new InvalidValue("it holds no whole PEM certificate", "Give a file with -----BEGIN CERTIFICATE-----.");
  return [first, ...rest];
}

/** Throws only if the file has no sound certificate. */
export function parseTrustedCas(input: Buffer | string): X509Certificate[] {
  const sound = soundCertificates(encodedCertificates(input));
  return sound.length > 0 ? sound : parseCertificates(input);
}

export function parsePrivateKey(input: Buffer | string): KeyObject {
  const block = blocks(input).find(({ label }) => label.endsWith("PRIVATE KEY"));
  if (!block)
    throw new InvalidValue("it holds no whole PEM private key", "Give a file with -----BEGIN PRIVATE KEY-----.");
  if (block.encrypted) throw new InvalidValue("its key is encrypted", "Decrypt it: openssl pkey -in FILE -out NEW");
  try {
    return createPrivateKey(toPem(block.label, block.der));
  } catch {
    throw new InvalidValue("its private key is damaged", "Copy the file again.");
  }
}

/** The Ed25519 keys that releases may be signed with. */
export function parsePublicKeys(input: Buffer | string): KeyObject[] {
  const remedy = "Give the public half of the signing key: openssl pkey -in KEY -pubout";
  const found = blocks(input);
  if (found.some(({ label }) => label.endsWith("PRIVATE KEY"))) {
    throw new InvalidValue("it holds a private key, which must never be on a device", remedy);
  }
  const keys = found
    .filter(({ label }) => label === "PUBLIC KEY")
    .map(({ label, der }) => {
      try {
        return createPublicKey(toPem(label, der));
      } catch {
        throw new InvalidValue("a public key in it is damaged", "Copy the file again.");
      }
    });
  if (keys.length > 0 && keys.every((key) => key.asymmetricKeyType === "ed25519")) return keys;
  throw new InvalidValue(keys.length > 0 ? "it holds a key that is not Ed25519" : "it holds no PEM public key", remedy);
}

export function keyToPem(key: KeyObject): string {
  return key.export({ type: "pkcs8", format: "pem" }).toString();
}

export function joinCertificates(certificates: X509Certificate[]): string {
  return certificates.map((certificate) => toPem("CERTIFICATE", certificate.raw)).join("");
}

/** A certificate is only ever paired with its own key. */
export function pairOf(chain: [X509Certificate, ...X509Certificate[]], key: KeyObject): Pair {
  if (!chain[0].checkPrivateKey(key)) {
    throw new InvalidValue(
      "the certificate does not belong to the private key",
      "Give the key that it was issued for.",
    );
  }
  // BoringSSL presents an RSA certificate whatever it is for, and no other.
  if (key.asymmetricKeyType !== "rsa" && lacksDigitalSignature(chain[0]))
    throw new InvalidValue("the certificate's keyUsage lacks digitalSignature", KEY_USAGE_REMEDY);
  return { certificatePem: joinCertificates(chain), keyPem: keyToPem(key), leaf: chain[0] };
}
