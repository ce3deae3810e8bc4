/** The names in certificates, compared as Go compares them. */
import type { X509Certificate } from "node:crypto";
import { isIP } from "node:net";
import { type Certificate, NAME, readCertificate } from "./certificate.ts";
import type { Element } from "./der.ts";

const textOf = ({ content }: Element): string => content.toString("latin1").toLowerCase();
const parentOf = (domain: string): string => domain.replace(/^[^.]*/, "");

/** The common name never counts, and a wildcard stands for one whole label. */
export function isFor(certificate: X509Certificate, name: string): boolean {
  if (isIP(name)) return certificate.checkIP(name) !== undefined;
  const host = name.toLowerCase().replace(/\.$/, "");
  const patterns = readCertificate(certificate).names.filter(({ tag }) => tag === NAME.dns);
  return patterns.map(textOf).some((it) => it === host || (it.startsWith("*.") && parentOf(it) === parentOf(host)));
}

function isInDomain(name: string, domain: string): boolean {
  return domain === "" || (domain.startsWith(".") ? name : `.${name}`).endsWith(domain.replace(/^\.?/, "."));
}

/** `range` is an address and then its mask. */
function isInRange(address: Buffer, range: Buffer): boolean {
  const differs = (byte: number, at: number): number =>
    (byte ^ range.readUInt8(at)) & range.readUInt8(address.length + at);
  return range.length === 2 * address.length && !address.some(differs);
}

function isUnder(name: Element, base: Element): boolean {
  if (name.tag === NAME.ip) return isInRange(name.content, base.content);
  const [text, domain] = [textOf(name), textOf(base)];
  if (name.tag === NAME.uri) return isInDomain(URL.parse(text)?.hostname ?? "", domain);
  if (name.tag === NAME.email)
    return domain.includes("@") ? text === domain : isInDomain(text.replace(/.*@/, ""), domain);
  return isInDomain(text, domain);
}

/** Whether a CA's name constraints let it vouch for a name. */
export function permits({ permittedNames, excludedNames }: Certificate, name: Element): boolean {
  const ofKind = (bases: Element[]): Element[] => bases.filter(({ tag }) => tag === name.tag);
  const isWildcardFor = (base: Element): boolean =>
    name.tag === NAME.dns && textOf(name) === `*${parentOf(textOf(base))}`;
  if (ofKind(excludedNames).some((base) => isUnder(name, base) || isWildcardFor(base))) return false;
  return ofKind(permittedNames).length === 0 || ofKind(permittedNames).some((base) => isUnder(name, base));
}
