/**
 * Verifies a certificate chain by Go's rules, so that limpet trusts what kubectl trusts. The dates are the caller's to
 * judge. The TLS library's own verdict cannot serve: it goes by the device's clock, tries only one of two CAs with the
 * same name, and differs from Go both ways. It still parses each certificate and checks each signature.
 */
import { X509Certificate } from "node:crypto";
import type { TLSSocket } from "node:tls";
import { messageOf } from "../system/errors.ts";
import { type Certificate, oid, readCertificate } from "./certificate.ts";
import { element, elementsIn } from "./der.ts";
import { permits } from "./names.ts";
import { encodedCertificates, soundCertificates } from "./pem.ts";
import { meetsPolicyConstraints } from "./policies.ts";
import { type Validity, validityOf } from "./validity.ts";

const PURPOSES = { server: oid("1.3.6.1.5.5.7.3.1"), client: oid("1.3.6.1.5.5.7.3.2") };
const ANY_PURPOSE = oid("2.5.29.37.0");
type Role = keyof typeof PURPOSES;

const STRONG_SIGNATURE = /^(sha(256|384|512)WithRSAEncryption|ecdsa-with-SHA(256|384|512)|rsassaPss|ED25519)$/i;
const MIN_RSA_BITS = 1024;
const MAX_PRESENTED = 32;
/** The field `certChain` of BoringSSL's SSLSession. */
const SESSION_CHAIN_TAG = 0xb3;
const MAX_SIGNATURE_CHECKS = 100;
const MAX_NAME_COMPARISONS = 250_000;

function refusal({ subject }: X509Certificate, why: string): Error {
  return new Error(`"${subject?.replaceAll("\n", ", ") ?? ""}" ${why}`);
}

/**
 * The peer's certificate, then the others that it sent. Nothing here has been verified. Those others are read from the
 * session, since `issuerCertificate` follows one path only, and so drops the second copy of a cross-signed CA.
 */
export function presentedChain(socket: TLSSocket): X509Certificate[] {
  const leaf = socket.getPeerX509Certificate();
  if (!leaf) return [];
  const [session] = elementsIn(socket.getSession() ?? Buffer.alloc(0));
  const sent = session && elementsIn(session.content).find(({ tag }) => tag === SESSION_CHAIN_TAG);
  const others = sent ? elementsIn(sent.content).slice(0, MAX_PRESENTED - 1) : [];
  return [leaf, ...others.map(({ tag, content }) => new X509Certificate(element(tag, content)))];
}

function read(x509: X509Certificate): Certificate {
  try {
    return readCertificate(x509);
  } catch (error) {
    throw refusal(x509, messageOf(error));
  }
}

/** What holds for every certificate of a chain, wherever it stands. */
function checkUsable(role: Role, { x509, purposes, unsupported }: Certificate): void {
  if (unsupported) throw refusal(x509, unsupported);
  const hasPurpose = purposes.length === 0 || purposes.includes(PURPOSES[role]) || purposes.includes(ANY_PURPOSE);
  if (!hasPurpose) throw refusal(x509, `is not for use by a ${role}`);
  const bits = x509.publicKey.asymmetricKeyDetails?.modulusLength ?? MIN_RSA_BITS;
  if (bits < MIN_RSA_BITS) throw refusal(x509, `has a key of only ${bits} bits`);
}

/** Throws unless `ca` signed `child`, and may vouch for all that is `below` it, `child` included. */
function checkIssuer(ca: Certificate, isTrusted: boolean, child: Certificate, below: Certificate[]): void {
  if (!ca.subject.equals(child.issuer) || !child.x509.verify(ca.x509.publicKey)) {
    throw refusal(child.x509, "was signed by another CA of the same name");
  }
  const algorithm = child.x509.signatureAlgorithm ?? "an unknown algorithm";
  if (!STRONG_SIGNATURE.test(algorithm)) throw refusal(child.x509, `is signed with ${algorithm}, which is not safe`);
  if (!(ca.isCa ?? isTrusted) || !ca.maySign) throw refusal(ca.x509, "may not sign certificates");
  if (below.length - 1 > ca.maxCasBelow) throw refusal(ca.x509, `allows only ${ca.maxCasBelow} CAs below it`);
  const names = below.flatMap((certificate) => certificate.names);
  const comparisons = names.length * (ca.permittedNames.length + ca.excludedNames.length);
  if (comparisons > MAX_NAME_COMPARISONS || !names.every((name) => permits(ca, name))) {
    throw refusal(ca.x509, "may not vouch for every name below it");
  }
}

/**
 * When each sound path from the peer's certificate to a trusted one is valid. Throws if there is no such path.
 * The caller owes the checks of the dates and of the peer's name.
 */
export function verifyChain(presented: X509Certificate[], caPem: string, role: Role): Validity[] {
  // Go ends the handshake at any certificate that it cannot parse, needed or not.
  const sent = new Map(presented.map((x509) => [x509, read(x509)]));
  const [own] = sent.values();
  if (!own) throw new Error("there is no certificate");
  const issuers = [...sent.values()].map(({ issuer }) => issuer);
  // A store of public CAs takes megabytes once it is parsed, and a path can end only in one whose name is asked for.
  const mayEndPath = (der: Buffer): boolean => issuers.some((issuer) => der.includes(issuer));
  const trusted = soundCertificates(encodedCertificates(caPem).filter(mayEndPath));
  const found: Validity[] = [];
  let fault: unknown = refusal(own.x509, "leads to no trusted CA");
  let checksLeft = MAX_SIGNATURE_CHECKS;

  function accept(path: Certificate[]): void {
    const validity = validityOf(path.map(({ x509 }) => x509));
    if (validity.fromMs > validity.untilMs) throw new Error("its certificates are never valid at the same time");
    if (!meetsPolicyConstraints(path.slice(0, -1).reverse())) throw new Error("it lacks a policy that its CA demands");
    found.push(validity);
  }

  function extend(path: Certificate[], child: Certificate): void {
    for (const x509 of [...trusted, ...presented.slice(1)]) {
      const isNew = path.every((it) => !it.x509.raw.equals(x509.raw));
      if (x509.subject !== child.x509.issuer || !isNew || checksLeft-- <= 0) continue;
      try {
        const [ca, isTrusted] = [sent.get(x509) ?? read(x509), trusted.includes(x509)];
        checkUsable(role, ca);
        checkIssuer(ca, isTrusted, child, path);
        if (isTrusted) accept([...path, ca]);
        else extend([...path, ca], ca);
      } catch (error) {
        fault = error;
      }
    }
  }

  checkUsable(role, own);
  if (trusted.some(({ raw }) => raw.equals(own.x509.raw))) accept([own]);
  else extend([own], own);
  if (found.length === 0) throw fault;
  return found;
}
