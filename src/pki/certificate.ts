/** The parts of a certificate that `X509Certificate` does not show, and that a chain is judged by. */
import type { X509Certificate } from "node:crypto";
import { type Element, elementsIn, objectId } from "./der.ts";
import { isSoundConstraint, isSoundName, NAME } from "./name-syntax.ts";

export interface Certificate {
  x509: X509Certificate;
  /** The encoded names, which must match to the byte. */
  subject: Buffer;
  issuer: Buffer;
  /** `undefined` for a certificate of version 1, which cannot say. */
  isCa: boolean | undefined;
  maxCasBelow: number;
  /** Why it cannot stand in a chain, though it is well formed. */
  unsupported: string | undefined;
  maySign: boolean;
  /** The extended key usages. None allows any. */
  purposes: string[];
  names: Element[];
  permittedNames: Element[];
  excludedNames: Element[];
  policies: string[];
  policyMappings: { from: string; to: string }[];
  /** After how many further certificates each rule on policies begins to hold. */
  requirePolicyAfter: number;
  inhibitMappingAfter: number;
  inhibitAnyPolicyAfter: number;
}

/** An object identifier as this file gives them. */
export const oid = (dotted: string): string => objectId(dotted).subarray(2).toString("hex");

const EXTENSION = {
  keyUsage: oid("2.5.29.15"),
  names: oid("2.5.29.17"),
  basicConstraints: oid("2.5.29.19"),
  nameConstraints: oid("2.5.29.30"),
  revocationLists: oid("2.5.29.31"),
  policies: oid("2.5.29.32"),
  policyMappings: oid("2.5.29.33"),
  policyConstraints: oid("2.5.29.36"),
  purposes: oid("2.5.29.37"),
  inhibitAnyPolicy: oid("2.5.29.54"),
};
const TAG = { boolean: 0x01, integer: 0x02, version: 0xa0, extensions: 0xa3 };
const DIGITAL_SIGNATURE = 0x80;
const KEY_CERT_SIGN = 0x04;
const NOTHING = Buffer.alloc(0);

const inside = (parent: Element | undefined): Element[] => elementsIn(parent?.content ?? NOTHING);
const tagged = (elements: Element[], wanted: number): Element | undefined => elements.find(({ tag }) => tag === wanted);
const hexOf = (element: Element | undefined): string => element?.content.toString("hex") ?? "";
const countOf = (element: Element | undefined): number => (element ? Number.parseInt(hexOf(element), 16) : Infinity);
const isNegative = (integer: Element | undefined): boolean => (integer?.content[0] ?? 0) >= 128;
const isKnownName = ({ tag }: Element): boolean => Object.values(NAME).includes(tag);

function isTrue(elements: Element[]): boolean {
  const value = hexOf(tagged(elements, TAG.boolean));
  if (!["", "00", "ff"].includes(value)) throw new Error("has a malformed boolean");
  return value === "ff";
}

type Extensions = Map<string, { isCritical: boolean; value: Element | undefined }>;

/** The parts of each extension. */
const listedIn = (fields: Element[]): Element[][] => inside(inside(tagged(fields, TAG.extensions))[0]).map(inside);

function extensionsIn(fields: Element[]): Extensions {
  const extensions: Extensions = new Map();
  for (const parts of listedIn(fields)) {
    const [id, isCritical] = [hexOf(parts[0]), isTrue(parts)];
    if (extensions.has(id)) throw new Error("has an extension twice");
    extensions.set(id, { isCritical, value: inside(parts.at(-1))[0] });
  }
  return extensions;
}

function unsupportedIn(extensions: Extensions, names: Element[], constraints: Element[]): string | undefined {
  const critical = [...extensions].filter(([, { isCritical }]) => isCritical).map(([id]) => id);
  if (critical.some((id) => !Object.values(EXTENSION).includes(id))) return "has an unknown critical extension";
  if (critical.includes(EXTENSION.names) && names.length === 0) return "has no name of a known kind";
  if (critical.includes(EXTENSION.nameConstraints) && !constraints.every(isKnownName))
    return "constrains a kind of name that Kubernetes cannot check";
  return undefined;
}

const fieldsOf = (x509: X509Certificate): Element[] => inside(inside(elementsIn(x509.raw)[0])[0]);

export function lacksDigitalSignature(x509: X509Certificate): boolean {
  const keyUsage = listedIn(fieldsOf(x509)).find(([id]) => hexOf(id) === EXTENSION.keyUsage);
  return keyUsage !== undefined && !((inside(keyUsage.at(-1))[0]?.content[1] ?? 0) & DIGITAL_SIGNATURE);
}

/** Throws for a certificate that Go cannot parse. The message goes after the certificate's name. */
export function readCertificate(x509: X509Certificate): Certificate {
  const fields = fieldsOf(x509);
  const version = tagged(fields, TAG.version);
  const [serial, , issuer, , subject] = fields.slice(version ? 1 : 0);
  if (isNegative(serial)) throw new Error("has a negative serial number");
  const extensions = extensionsIn(fields);
  const extension = (id: string): Element | undefined => extensions.get(id)?.value;

  const basic = inside(extension(EXTENSION.basicConstraints));
  if (isNegative(tagged(basic, TAG.integer))) throw new Error("allows a negative number of CAs below it");
  const usageBits = extension(EXTENSION.keyUsage)?.content.subarray(1) ?? NOTHING;
  const names = inside(extension(EXTENSION.names)).filter(isKnownName);
  const [permittedNames = [], excludedNames = []] = [0xa0, 0xa1].map((tag) =>
    inside(tagged(inside(extension(EXTENSION.nameConstraints)), tag)).flatMap((subtree) => inside(subtree).slice(0, 1)),
  );
  if (!names.every(isSoundName)) throw new Error("has a malformed name");
  const constraints = [...permittedNames, ...excludedNames];
  const lacksConstraints = extensions.has(EXTENSION.nameConstraints) && constraints.length === 0;
  if (lacksConstraints || !constraints.filter(isKnownName).every(isSoundConstraint)) {
    throw new Error("has a malformed name constraint");
  }
  const policyConstraints = inside(extension(EXTENSION.policyConstraints));
  const policies = inside(extension(EXTENSION.policies)).map((policy) => hexOf(inside(policy)[0]));
  if (new Set(policies).size < policies.length) throw new Error("has a policy twice");
  return {
    x509,
    subject: subject?.content ?? NOTHING,
    issuer: issuer?.content ?? NOTHING,
    isCa: hexOf(inside(version)[0]) === "02" ? isTrue(basic) : undefined,
    maxCasBelow: countOf(tagged(basic, TAG.integer)),
    unsupported: unsupportedIn(extensions, names, constraints),
    maySign: !usageBits.some(Boolean) || ((usageBits[0] ?? 0) & KEY_CERT_SIGN) !== 0,
    purposes: inside(extension(EXTENSION.purposes)).map(hexOf),
    names,
    permittedNames,
    excludedNames,
    policies,
    policyMappings: inside(extension(EXTENSION.policyMappings))
      .map(inside)
      .map(([from, to]) => ({ from: hexOf(from), to: hexOf(to) })),
    requirePolicyAfter: countOf(tagged(policyConstraints, 0x80)),
    inhibitMappingAfter: countOf(tagged(policyConstraints, 0x81)),
    inhibitAnyPolicyAfter: countOf(extension(EXTENSION.inhibitAnyPolicy)),
  };
}
