/** `release.json`, which says what a release is, and the signature that makes it believed. */
import { type KeyObject, verify } from "node:crypto";
import * as v from "valibot";
import { parseJson } from "../values/json.ts";

export const MANIFEST = "release.json";
/** The 64 bytes of an Ed25519 signature over the manifest's bytes. */
export const SIGNATURE = "release.json.sig";
export const MAX_MANIFEST_BYTES = 256 << 10;
const MAX_BINARY_BYTES = 512 << 20;

const Digest = v.pipe(v.string(), v.regex(/^[0-9a-f]{64}$/));
const content = { sha256: Digest, size: v.pipe(v.number(), v.integer(), v.minValue(1), v.maxValue(MAX_BINARY_BYTES)) };
const Download = v.object({
  ...content,
  file: v.pipe(v.string(), v.regex(/^\w[\w.+-]{0,200}$/)),
  /** The binary that this is a delta from. Without it, the file needs none. */
  base: v.optional(Digest),
});
export const Version = v.pipe(v.string(), v.maxLength(60), v.regex(/^\d+\.\d+\.\d+(-[\dA-Za-z.-]*[\dA-Za-z])?$/));
const Manifest = v.object({
  format: v.literal(1),
  version: Version,
  rolloutPercent: v.optional(v.pipe(v.number(), v.minValue(0), v.maxValue(100)), 100),
  platforms: v.record(v.string(), v.object({ ...content, downloads: v.array(Download) })),
});

export type Manifest = v.InferOutput<typeof Manifest>;
export type Build = Manifest["platforms"][string];
export type Download = Build["downloads"][number];

/** Nothing is parsed until the signature holds. `where` and `keyFile` are for messages. */
export function readManifest(
  { bytes, signature, where }: { bytes: Buffer; signature: Buffer; where: string },
  keys: KeyObject[],
  keyFile: string,
): Manifest {
  if (!keys.some((key) => verify(null, bytes, key, signature))) {
    throw new Error(
      `${where} is not signed by the key in ${keyFile}. Check that it and ${SIGNATURE} come from one release, and that the key is the right one.`,
    );
  }
  const result = v.safeParse(Manifest, parseJson(bytes.toString()));
  if (result.success) return result.output;
  const field = v.getDotPath(result.issues[0]) ?? "the whole";
  throw new Error(`${where}: ${field} is not what this version can read. Make the file again: npm run release`);
}

/** A device that a share includes stays in it as the share grows. Each version begins with other devices. */
export function isInRollout({ version, rolloutPercent }: Manifest, nodeName: string): boolean {
  const digest = Bun.CryptoHasher.hash("sha256", `${version} ${nodeName}`);
  return (100 * digest.readUInt32BE()) / 2 ** 32 < rolloutPercent;
}
