import { generateKeyPairSync, type KeyObject } from "node:crypto";

export function generateKey(): KeyObject {
  return generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey;
}
