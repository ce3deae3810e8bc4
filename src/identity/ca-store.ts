import { join } from "node:path";
import * as v from "valibot";
import { parseCertificates } from "../pki/pem.ts";
import type { Disk } from "../system/disk.ts";
import { removeDurably, writeDurably } from "../system/durable.ts";
import { MAX_FILE_BYTES } from "../values/yaml.ts";
import type { Credential } from "./credential.ts";

const Stored = v.object({
  version: v.literal(1),
  /** PEM. */
  bundle: v.string(),
  /** The digests of the kubeconfigs' own CAs. A kubeconfig that has been given any other CA since is believed. */
  replaces: v.array(v.string()),
});
type Stored = v.InferOutput<typeof Stored>;

const digestOf = (ca: string | undefined): string => Bun.CryptoHasher.hash("sha256", ca ?? "", "hex");

/** The CA bundle that was last taken from the cluster, kept in `ca.json`. It stands in for the kubeconfigs' own CAs. */
export class CaStore {
  readonly path: string;
  /** In use, though it could not be written yet. */
  #unsaved: Stored | undefined;
  #lastRead: { bytes: Buffer; stored: Stored } | undefined;
  #judged: { bundle: string; byCredential: WeakMap<Credential, boolean> } | undefined;

  constructor(
    private readonly disk: Disk,
    rootDir: string,
  ) {
    this.path = join(rootDir, "ca.json");
  }

  /** What to trust in place of a kubeconfig's own CA. Undefined stands for the system's roots. */
  async caFor(own: string | undefined): Promise<string | undefined> {
    const stored = await this.#read();
    return stored?.replaces.includes(digestOf(own)) ? stored.bundle : own;
  }

  /** The bundle is trusted from now on, even if this throws. */
  async save(bundle: string, replacedCas: (string | undefined)[]): Promise<void> {
    this.#unsaved = { version: 1, bundle, replaces: [...new Set(replacedCas.map(digestOf))] };
    await writeDurably(this.disk, this.path, `${JSON.stringify(this.#unsaved)}\n`);
    this.#unsaved = undefined;
    await this.#read();
  }

  /** A kubeconfig has been written with `ca`, which was shown to work just now. */
  async yieldTo(ca: string | undefined): Promise<void> {
    const stored = await this.#read();
    if (!stored || stored.bundle === ca) return;
    this.#unsaved = undefined;
    await removeDurably(this.disk, this.path);
  }

  /** Whether `trustedCa` is the bundle, and the credential is a certificate that its first CA did not issue. */
  hasOtherIssuer(credential: Credential, trustedCa: string | undefined): boolean {
    const bundle = (this.#unsaved ?? this.#lastRead?.stored)?.bundle;
    if (!credential.pair || bundle === undefined || bundle !== trustedCa) return false;
    if (this.#judged?.bundle !== bundle) this.#judged = { bundle, byCredential: new WeakMap() };
    const known = this.#judged.byCredential.get(credential);
    if (known !== undefined) return known;
    // An old and a new CA usually have the same name, so only the signature tells them apart.
    const { publicKey } = parseCertificates(bundle)[0];
    const isOther = !parseCertificates(credential.pair.certificatePem).some((it) => it.verify(publicKey));
    this.#judged.byCredential.set(credential, isOther);
    return isOther;
  }

  /** A file that is damaged counts as missing, and is written again once the ConfigMap has been read. */
  async #read(): Promise<Stored | undefined> {
    if (this.#unsaved) return this.#unsaved;
    try {
      const bytes = await this.disk.read(this.path, MAX_FILE_BYTES);
      if (!this.#lastRead?.bytes.equals(bytes)) {
        const stored = v.parse(Stored, JSON.parse(bytes.toString()));
        parseCertificates(stored.bundle);
        this.#lastRead = { bytes, stored };
      }
    } catch {
      this.#lastRead = undefined;
    }
    return this.#lastRead?.stored;
  }
}
