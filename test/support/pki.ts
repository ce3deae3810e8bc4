/** Certificates for tests, made by a library that shares no code with limpet's own. */
import "reflect-metadata";
import { createHash, createPublicKey, KeyObject } from "node:crypto";
import { isIP } from "node:net";
import * as x509 from "@peculiar/x509";

/** Both in PEM; the key is PKCS#8. */
export interface KeyPair {
  cert: string;
  key: string;
}

export interface CertificateOptions {
  /** Default: five minutes ago. */
  notBefore?: Date;
  /** Default: in a year. */
  notAfter?: Date;
  /** Default: "ec" (P-256). */
  keyType?: "ec" | "rsa";
  /** Names and addresses, which make it a serving certificate. Without them it is a client's. */
  hosts?: string[];
}

const ALGORITHMS = {
  ec: { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" },
  rsa: { name: "RSASSA-PKCS1-v1_5", modulusLength: 2048, publicExponent: new Uint8Array([1, 0, 1]), hash: "SHA-256" },
};
const YEAR_MS = 365 * 86_400_000;

function newKeys(type: "ec" | "rsa" = "ec"): Promise<CryptoKeyPair> {
  return crypto.subtle.generateKey(ALGORITHMS[type], true, ["sign", "verify"]) as Promise<CryptoKeyPair>;
}

function toPem(certificate: x509.X509Certificate, keys: CryptoKeyPair): KeyPair {
  const key = KeyObject.from(keys.privateKey).export({ type: "pkcs8", format: "pem" }).toString();
  return { cert: `${certificate.toString("pem").trim()}\n`, key };
}

export class Authority implements KeyPair {
  private constructor(
    readonly cert: string,
    readonly key: string,
    private readonly subject: string,
    private readonly signingKey: CryptoKey,
  ) {}

  /** By default it is valid from a year ago, so that it can issue certificates that have expired. A `parent` signs it. */
  static async create(
    name = "kubernetes",
    validity: Pick<CertificateOptions, "notBefore" | "notAfter"> = {},
    parent?: Authority,
  ): Promise<Authority> {
    const keys = await newKeys();
    const certificate = await x509.X509CertificateGenerator.create({
      subject: `CN=${name}`,
      issuer: parent?.subject ?? `CN=${name}`,
      notBefore: validity.notBefore ?? new Date(Date.now() - YEAR_MS),
      notAfter: validity.notAfter ?? new Date(Date.now() + 10 * YEAR_MS),
      signingAlgorithm: ALGORITHMS.ec,
      publicKey: keys.publicKey,
      signingKey: parent?.signingKey ?? keys.privateKey,
      extensions: [
        new x509.BasicConstraintsExtension(true, undefined, true),
        new x509.KeyUsagesExtension(x509.KeyUsageFlags.keyCertSign | x509.KeyUsageFlags.digitalSignature, true),
        await x509.SubjectKeyIdentifierExtension.create(keys.publicKey),
      ],
    });
    const { cert, key } = toPem(certificate, keys);
    return new Authority(cert, key, certificate.subject, keys.privateKey);
  }

  /** The value for `--discovery-token-ca-cert-hash`. */
  get pin(): string {
    const publicKey = createPublicKey(this.cert).export({ type: "spki", format: "der" });
    return `sha256:${createHash("sha256").update(publicKey).digest("hex")}`;
  }

  /** `subject` is like "O=system:nodes, CN=system:node:edge-1". */
  async issue(subject: string, options: CertificateOptions = {}): Promise<KeyPair> {
    const keys = await newKeys(options.keyType);
    const names = options.hosts?.map((value) => ({ type: isIP(value) ? ("ip" as const) : ("dns" as const), value }));
    const certificate = await x509.X509CertificateGenerator.create({
      subject,
      issuer: this.subject,
      notBefore: options.notBefore ?? new Date(Date.now() - 300_000),
      notAfter: options.notAfter ?? new Date(Date.now() + YEAR_MS),
      signingAlgorithm: ALGORITHMS.ec,
      publicKey: keys.publicKey,
      signingKey: this.signingKey,
      extensions: [
        new x509.KeyUsagesExtension(x509.KeyUsageFlags.digitalSignature, true),
        new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage[names ? "serverAuth" : "clientAuth"]]),
        ...(names ? [new x509.SubjectAlternativeNameExtension(names)] : []),
      ],
    });
    return toPem(certificate, keys);
  }

  /** A certificate for another's key, which is given as DER. */
  async certify(publicKey: Uint8Array, notBefore: Date, notAfter: Date): Promise<string> {
    const certificate = await x509.X509CertificateGenerator.create({
      subject: "CN=pod",
      issuer: this.subject,
      notBefore,
      notAfter,
      signingAlgorithm: ALGORITHMS.ec,
      publicKey: new x509.PublicKey(new Uint8Array(publicKey)),
      signingKey: this.signingKey,
    });
    return `${certificate.toString("pem").trim()}\n`;
  }

  issueNode(name: string, options: CertificateOptions = {}): Promise<KeyPair> {
    return this.issue(`O=system:nodes, CN=system:node:${name}`, options);
  }
}
