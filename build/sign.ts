/** Adds to a release what `limpet upgrade` fetches: compressed binaries, deltas, and the signed manifest. */
import { type KeyObject, sign } from "node:crypto";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { parsePrivateKey } from "../src/pki/pem.ts";
import { type Build, type Download, MANIFEST, type Manifest, SIGNATURE } from "../src/upgrade/manifest.ts";
import { InvalidValue } from "../src/values/invalid.ts";
import { pack } from "./pack.ts";

export interface Signing {
  key: KeyObject;
  version: string;
  rolloutPercent: number;
  /** By platform: its binary, and those of earlier releases to make deltas from. */
  binaries: Record<string, { path: string; previous: string[] }>;
  folder: string;
  /** zstd's. Default: 19, which takes half a minute for a whole binary. */
  level?: number;
}

const contentOf = (bytes: Buffer): { sha256: string; size: number } => ({
  sha256: Bun.CryptoHasher.hash("sha256", bytes, "hex"),
  size: bytes.length,
});

export async function readSigningKey(path: string): Promise<KeyObject> {
  const key = parsePrivateKey(await readFile(path));
  if (key.asymmetricKeyType === "ed25519") return key;
  throw new InvalidValue("its key is not Ed25519", "Make one: openssl genpkey -algorithm ed25519 -out release.key");
}

/** Returns the paths that it wrote. Names hold the version, so no cache or half-done upload mixes two releases. */
export async function signRelease({
  key,
  version,
  rolloutPercent,
  binaries,
  folder,
  level = 19,
}: Signing): Promise<string[]> {
  const written: string[] = [];
  const write = async (file: string, bytes: Buffer): Promise<Download> => {
    written.push(join(folder, file));
    await Bun.write(join(folder, file), bytes);
    return { file, ...contentOf(bytes) };
  };
  const platforms: Record<string, Build> = {};
  for (const [platform, { path, previous }] of Object.entries(binaries)) {
    const binary = await readFile(path);
    const stem = `limpet-${version}-${platform}`;
    const downloads = [await write(`${stem}.zst`, await pack(binary, Buffer.alloc(0), level))];
    for (const oldPath of previous) {
      const old = await readFile(oldPath);
      const base = contentOf(old).sha256;
      downloads.push({
        ...(await write(`${stem}-from-${base.slice(0, 12)}.delta`, await pack(binary, old, level))),
        base,
      });
    }
    platforms[platform] = { ...contentOf(binary), downloads };
  }
  const manifest: Manifest = { format: 1, version, rolloutPercent, platforms };
  const bytes = Buffer.from(`${JSON.stringify(manifest)}\n`);
  await write(MANIFEST, bytes);
  await write(SIGNATURE, sign(null, bytes, key));
  return written;
}
