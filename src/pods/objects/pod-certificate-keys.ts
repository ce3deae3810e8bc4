/** A pod's key, and the two ways in which a PodCertificateRequest shows that its sender holds the key. */
import { constants, generateKeyPair, type KeyObject, sign } from "node:crypto";
import { promisify } from "node:util";
import { bitString, element, objectId, sequence } from "../../pki/der.ts";
import { OID, publicKeyDer } from "../../pki/signing-request.ts";

export async function newKey(keyType: string): Promise<KeyObject> {
  const generate = promisify(generateKeyPair);
  const bits = Number(/\d+/.exec(keyType));
  if (keyType.startsWith("RSA")) return (await generate("rsa", { modulusLength: bits })).privateKey;
  if (keyType.startsWith("ECDSA")) return (await generate("ec", { namedCurve: `P-${bits}` })).privateKey;
  return (await generate("ed25519", {})).privateKey;
}

const hashOf = (key: KeyObject): string | null => (key.asymmetricKeyType === "ed25519" ? null : "sha256");

/** For the versions before v1. */
export function proofOfPossession(key: KeyObject, podUid: string): Buffer {
  const signer = key.asymmetricKeyType === "rsa" ? { key, padding: constants.RSA_PKCS1_PSS_PADDING } : key;
  return sign(hashOf(key), Buffer.from(podUid), signer);
}

function algorithmOf({ asymmetricKeyType }: KeyObject): Buffer {
  if (asymmetricKeyType === "rsa") return sequence(objectId("1.2.840.113549.1.1.11"), element(0x05));
  return sequence(objectId(asymmetricKeyType === "ec" ? OID.ecdsaWithSha256 : "1.3.101.112"));
}

/** A PKCS#10 request that holds only the key, in DER. */
export function stubRequest(key: KeyObject): Buffer {
  const info = sequence(element(0x02, Buffer.of(0)), sequence(), publicKeyDer(key), element(0xa0));
  return sequence(info, algorithmOf(key), bitString(sign(hashOf(key), info, key)));
}
