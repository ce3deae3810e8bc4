/**
 * Verifies a certificate chain in all but its dates, for a device whose clock is wrong.
 *
 * The TLS library cannot be given another date, and it reports only the last fault that it met, so a fault of dates
 * hides a foreign signer. These are the checks that it can hide. BoringSSL makes them where `X509Certificate` lets
 * it, and the ASN.1 library reads the extensions that it does not show. Only a device that needs this file loads it.
 */
import { X509Certificate } from "node:crypto";
import { BlockList, isIP } from "node:net";
import { getCACertificates } from "node:tls";
import { AsnConvert } from "@peculiar/asn1-schema";
import * as asn1 from "@peculiar/asn1-x509";
import { parseCertificates } from "./pem.ts";
import { type Validity, validityOf } from "./validity.ts";

const { digitalSignature, keyEncipherment, keyAgreement } = asn1.KeyUsageFlags;

/** The extended key usage that a role needs, and the key usages of which it needs one. */
const ROLES = {
  server: { purpose: asn1.id_kp_serverAuth, usages: digitalSignature | keyEncipherment | keyAgreement },
  client: { purpose: asn1.id_kp_clientAuth, usages: digitalSignature | keyAgreement },
};
type Role = keyof typeof ROLES;

/** Any other extension that is marked critical makes a certificate unusable. */
const UNDERSTOOD = [
  ...[asn1.id_ce_basicConstraints, asn1.id_ce_keyUsage, asn1.id_ce_extKeyUsage, asn1.id_ce_subjectAltName],
  ...[asn1.id_ce_certificatePolicies, asn1.id_ce_nameConstraints],
];

const nameOf = (certificate: X509Certificate): string => `"${certificate.subject?.replaceAll("\n", ", ") ?? ""}"`;

function signs(issuer: X509Certificate, certificate: X509Certificate): boolean {
  return issuer.ca && Boolean(certificate.checkIssued(issuer)) && certificate.verify(issuer.publicKey);
}

/** From the peer's own certificate to a trusted one. Of a CA that was renewed with the same key, the latest counts. */
function pathOf(presented: X509Certificate[], trusted: X509Certificate[]): X509Certificate[] {
  const anchors = trusted.toSorted((a, b) => b.validToDate.getTime() - a.validToDate.getTime());
  const path: X509Certificate[] = [];
  for (let next = presented[0]; next; ) {
    const last = next;
    path.push(last);
    const anchor = anchors.find((it) => it.raw.equals(last.raw) || signs(it, last));
    if (anchor) return anchor.raw.equals(last.raw) ? path : [...path, anchor];
    next = presented.find((it) => !path.includes(it) && signs(it, last));
  }
  throw new Error("no chain of valid signatures by CAs leads to it");
}

function isUnder(name: string, base: string): boolean {
  if (!isIP(name)) return base === "" || `.${name}`.toLowerCase().endsWith(base.replace(/^\.?/, ".").toLowerCase());
  const [address = "", bits] = base.split("/");
  const family = (ip: string): "ipv4" | "ipv6" => (isIP(ip) === 6 ? "ipv6" : "ipv4");
  const subnet = new BlockList();
  subnet.addSubnet(address, Number(bits), family(address));
  return subnet.check(name, family(name));
}

function permits({ permittedSubtrees, excludedSubtrees }: asn1.NameConstraints, name: string): boolean {
  const basesOf = (subtrees: asn1.GeneralSubtree[] = []): string[] =>
    [...subtrees].flatMap(({ base }) => (isIP(name) ? base.iPAddress : base.dNSName) ?? []);
  const covers = (base: string): boolean => isUnder(name.replace(/\.$/, ""), base);
  const permitted = basesOf(permittedSubtrees);
  return (permitted.length === 0 || permitted.some(covers)) && !basesOf(excludedSubtrees).some(covers);
}

function checkExtensions(certificate: X509Certificate, depth: number, role: Role, name: string | undefined): void {
  const extensions = AsnConvert.parse(certificate.raw, asn1.Certificate).tbsCertificate.extensions ?? [];
  const read = <T>(id: string, type: new () => T): T | undefined => {
    const found = extensions.find(({ extnID }) => extnID === id);
    return found && AsnConvert.parse(found.extnValue, type);
  };
  const refuse = (why: string): never => {
    throw new Error(`${nameOf(certificate)} ${why}`);
  };
  const unknown = extensions.find(({ critical, extnID }) => critical && !UNDERSTOOD.includes(extnID));
  if (unknown) refuse(`has the unknown critical extension ${unknown.extnID}`);
  const purposes = read(asn1.id_ce_extKeyUsage, asn1.ExtendedKeyUsage);
  if (purposes && !purposes.includes(ROLES[role].purpose)) refuse(`is not for use by a ${role}`);
  const usages = depth === 0 ? read(asn1.id_ce_keyUsage, asn1.KeyUsage) : undefined;
  if (usages && !(usages.toNumber() & ROLES[role].usages)) refuse("has a key that may not be used for TLS");
  const maxBelow = read(asn1.id_ce_basicConstraints, asn1.BasicConstraints)?.pathLenConstraint;
  if (maxBelow !== undefined && depth - 1 > maxBelow) refuse(`allows only ${maxBelow} CAs below it`);
  const constraints = read(asn1.id_ce_nameConstraints, asn1.NameConstraints);
  if (!constraints) return;
  const subtrees = [...(constraints.permittedSubtrees ?? []), ...(constraints.excludedSubtrees ?? [])];
  if (subtrees.some(({ base }) => base.directoryName)) refuse("constrains subjects, which needs a correct clock");
  if (name !== undefined && !permits(constraints, name)) refuse(`may not vouch for ${name}`);
}

/**
 * Returns when the chain is valid, or throws why it never is. `ca` is PEM, and replaces the system's roots.
 * `name` is the host that a server is taken for. The caller owes the check that its certificate has that name.
 */
export function verifyChain(presented: X509Certificate[], ca: string | undefined, role: Role, name?: string): Validity {
  const trusted = ca ? parseCertificates(ca) : getCACertificates().map((pem) => new X509Certificate(pem));
  const path = pathOf(presented, trusted);
  for (const [depth, certificate] of path.entries()) checkExtensions(certificate, depth, role, name);
  const validity = validityOf(path);
  if (validity.fromMs > validity.untilMs) throw new Error("its certificates are never valid at the same time");
  return validity;
}
