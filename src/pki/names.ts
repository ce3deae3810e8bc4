/** The names in certificates, compared as Go compares them. */
import type { X509Certificate } from "node:crypto";
import { isIP } from "node:net";
import { type Certificate, readCertificate } from "./certificate.ts";
import type { Element } from "./der.ts";
import { hostOfUri, isComparable, NAME, textOf } from "./name-syntax.ts";

const isNamedHost = (host: string): boolean => host !== "" && !host.startsWith("[") && !isIP(host);
const parentOf = (domain: string): string => domain.replace(/^[^.]*/, "");

/** The common name never counts, and a wildcard stands for one whole label. */
export function isFor(certificate: X509Certificate, name: string): boolean {
  const spellings = isIP(name) === 4 ? [name, `::ffff:${name}`] : [name];
  if (isIP(name)) return spellings.some((address) => certificate.checkIP(address) !== undefined);
  const host = name.toLowerCase().replace(/\.$/, "");
  const patterns = readCertificate(certificate).names.filter(({ tag }) => tag === NAME.dns);
  const wildcard = /^\w[\w-]*(\.\w[\w-]*)+$/.test(host) ? `*${parentOf(host)}` : host;
  return patterns.map(textOf).some((it) => it === host || it === wildcard);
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
  if (name.tag === NAME.uri) return isInDomain(hostOfUri(name), domain);
  if (name.tag === NAME.email)
    return domain.includes("@") ? text === domain : isInDomain(text.replace(/.*@/, ""), domain);
  return isInDomain(text, domain);
}

/** Whether a CA's name constraints let it vouch for a name. */
export function permits({ permittedNames, excludedNames }: Certificate, name: Element): boolean {
  const ofKind = (list: Element[]): Element[] => list.filter(({ tag }) => tag === name.tag);
  const isWildcardFor = (base: Element): boolean =>
    name.tag === NAME.dns && textOf(name) === `*${parentOf(textOf(base))}`;
  const bases = [...permittedNames, ...excludedNames];
  if (bases.length > 0 && !isComparable(name)) return false;
  // Constraints on URIs are on domains, so no other host can be judged by them.
  if (name.tag === NAME.uri && ofKind(bases).length > 0 && !isNamedHost(hostOfUri(name))) return false;
  if (ofKind(excludedNames).some((base) => isUnder(name, base) || isWildcardFor(base))) return false;
  return ofKind(permittedNames).length === 0 || ofKind(permittedNames).some((base) => isUnder(name, base));
}
