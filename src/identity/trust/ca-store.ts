import { dirname, join } from "node:path";
import * as v from "valibot";
import { parseCertificates } from "../../pki/pem.ts";
import type { Disk } from "../../system/disk.ts";
import { StateFile } from "../../system/state-file.ts";
import { MAX_FILE_BYTES } from "../../values/yaml.ts";
import type { Credential } from "../credential.ts";

const Stored = v.object({
  version: v.literal(1),
  /** PEM. */
  bundle: v.string(),
  /** The digests of the kubeconfigs' own CAs. A kubeconfig that has been given any other CA since is believed. */
  replaces: v.array(v.string()),
});
type Stored = v.InferOutput<typeof Stored>;

const digestOf = (ca: string | undefined): string => Bun.CryptoHasher.hash("sha256", ca ?? "", "hex");

/**
 * The CA bundle that was last taken from the cluster, kept in `ca.json`. It stands in for the kubeconfigs' own CAs, also
 * once the device no longer follows the cluster's bundle: those CAs may be long gone.
 */
export class CaStore {
  readonly #file: StateFile<Stored>;
  #state: { stored: Stored; isSaved: boolean } | "none" | "unread" = "unread";
  readonly #isOtherIssuer = new WeakMap<Credential, { bundle: string; isOther: boolean }>();

  constructor(
    private readonly disk: Disk,
    rootDir: string,
    private readonly followsBundle: boolean,
  ) {
    this.#file = new StateFile(disk, join(rootDir, "ca.json"), Stored, { maxBytes: MAX_FILE_BYTES });
  }

  get path(): string {
    return this.#file.path;
  }

  /** What to trust in place of a kubeconfig's own CA. Undefined stands for the system's roots. */
  async caFor(own: string | undefined): Promise<string | undefined> {
    const stored = await this.#read();
    return stored?.replaces.includes(digestOf(own)) ? stored.bundle : own;
  }

  /** The bundle is trusted from now on, even if this throws. */
  async save(bundle: string, replacedCas: (string | undefined)[]): Promise<void> {
    const stored: Stored = { version: 1, bundle, replaces: [...new Set(replacedCas.map(digestOf))] };
    this.#state = { stored, isSaved: false };
    await this.#file.write(stored);
    // An agent that was killed may have written the same, and not made it durable.
    await this.disk.sync(dirname(this.path));
    this.#state = { stored, isSaved: true };
  }

  /** A kubeconfig has been written with `ca`, which was shown to work just now. */
  async yieldTo(ca: string | undefined): Promise<void> {
    const stored = await this.#read();
    if (!stored || stored.bundle === ca) return;
    this.#state = "none";
    await this.#file.remove();
  }

  /** Whether `trustedCa` is the bundle that is followed, and the credential is a certificate that its first CA did not issue. */
  hasOtherIssuer(credential: Credential, trustedCa: string | undefined): boolean {
    const bundle = this.#stored()?.bundle;
    if (!this.followsBundle || !credential.pair || bundle === undefined || bundle !== trustedCa) return false;
    const known = this.#isOtherIssuer.get(credential);
    if (known?.bundle === bundle) return known.isOther;
    // An old and a new CA usually have the same name, so only the signature tells them apart.
    const { publicKey } = parseCertificates(bundle)[0];
    const isOther = !parseCertificates(credential.pair.certificatePem).some((it) => it.verify(publicKey));
    this.#isOtherIssuer.set(credential, { bundle, isOther });
    return isOther;
  }

  #stored(): Stored | undefined {
    return typeof this.#state === "string" ? undefined : this.#state.stored;
  }

  /** `join` may remove the file. One that is damaged leaves what is in memory, and is written again with the next bundle. */
  async #read(): Promise<Stored | undefined> {
    const before = this.#state;
    if (before === "none" || (before !== "unread" && !before.isSaved)) return this.#stored();
    try {
      const stored = await this.#file.read();
      if (stored && stored.bundle !== this.#stored()?.bundle) parseCertificates(stored.bundle);
      if (this.#state === before) this.#state = stored ? { stored, isSaved: true } : "none";
    } catch {
      // The kubeconfig's own CA serves until the ConfigMap has been read.
    }
    return this.#stored();
  }
}
