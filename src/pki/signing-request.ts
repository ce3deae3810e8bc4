import { createPublicKey, type KeyObject, sign } from "node:crypto";
import { NODE_USER_PREFIX, NODES_GROUP } from "../values/names.ts";
import { bitString, element, objectId, sequence, set, utf8 } from "./der.ts";
import { toPem } from "./pem.ts";

export const OID = {
  organization: "2.5.4.10",
  commonName: "2.5.4.3",
  ecdsaWithSha256: "1.2.840.10045.4.3.2",
  extensionRequest: "1.2.840.113549.1.9.14",
};

export function publicKeyDer(key: KeyObject): Buffer {
  return createPublicKey(key).export({ type: "spki", format: "der" });
}

/** One part of a subject's or an issuer's name. */
export function attribute(oid: string, value: string): Buffer {
  return set(sequence(objectId(oid), utf8(value)));
}

/** A request or a certificate: its content, followed by the signature. */
export function signed(content: Buffer, key: KeyObject): Buffer {
  return sequence(content, sequence(objectId(OID.ecdsaWithSha256)), bitString(sign("sha256", content, key)));
}

/** A PKCS#10 request, in PEM, with the subject that the cluster's signers ask of a node. `extensions` are DER. */
export function nodeSigningRequest(key: KeyObject, nodeName: string, extensions: Buffer[] = []): string {
  const subject = sequence(
    attribute(OID.organization, NODES_GROUP),
    attribute(OID.commonName, NODE_USER_PREFIX + nodeName),
  );
  const requested =
    extensions.length > 0 ? [sequence(objectId(OID.extensionRequest), set(sequence(...extensions)))] : [];
  const info = sequence(element(0x02, Buffer.from([0])), subject, publicKeyDer(key), element(0xa0, ...requested));
  return toPem("CERTIFICATE REQUEST", signed(info, key));
}
