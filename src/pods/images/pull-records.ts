/** Who may run an image that is on the device without asking its registry, by the rules of kubelets from 1.35. */
import type { Settings } from "../../config/settings.ts";
import type { Auth, Image } from "../../cri/messages.ts";
import type { ImageFile, PullRecord } from "./image-file.ts";
import { cameFromRegistry, canonicalName, isNamed } from "./names.ts";

export interface Login {
  auth: Auth | undefined;
  /** Unset for the node's own login, or for none. */
  secret?: { uid: string | undefined };
}

type Policy = Pick<Settings, "imagePullCredentialsVerificationPolicy" | "preloadedImagesVerificationAllowlist">;

const MAX_SECRETS = 100;

function digestOf({ id }: Image, { auth }: Login): string {
  const { username, password, identityToken, registryToken } = auth ?? {};
  return Bun.SHA256.hash(JSON.stringify([id, username, password, identityToken, registryToken]), "hex");
}

/** An entry is an image's name as pods write it, with no tag, or a prefix that ends in `/*`. */
function isListed(reference: string, allowlist: string[]): boolean {
  const name = reference.replace(/@.*/, "").replace(/:[^:/]*$/, "");
  return allowlist.some((entry) => (entry.endsWith("/*") ? name.startsWith(entry.slice(0, -1)) : name === entry));
}

export class PullRecords {
  /** The intents whose pull is under way. */
  readonly #pulling = new Set<string>();

  constructor(
    private readonly settings: Policy,
    private readonly file: ImageFile,
  ) {}

  /** Whether any pod may run it. `reference` is the name by which the pod asks. */
  isOpen(reference: string, image: Image): boolean {
    const { imagePullCredentialsVerificationPolicy: policy, preloadedImagesVerificationAllowlist = [] } = this.settings;
    if (policy === "NeverVerify" || this.file.state.pulled[image.id]?.open) return true;
    if (policy === "AlwaysVerify" || !this.#isPreloaded(image)) return false;
    return policy !== "NeverVerifyAllowlistedImages" || isListed(reference, preloadedImagesVerificationAllowlist);
  }

  wasPulled({ id }: Image): boolean {
    const record = this.file.state.pulled[id];
    return record !== undefined && (record.open || record.secrets.length > 0);
  }

  /** Whether one of these Secrets has pulled it, or holds the same login as one that has. */
  wasPulledWith(image: Image, logins: Login[]): boolean {
    const secrets = this.file.state.pulled[image.id]?.secrets ?? [];
    return logins.some((login) =>
      secrets.some(({ uid, digest }) => (uid && uid === login.secret?.uid) || digest === digestOf(image, login)),
    );
  }

  /** Stores that a pull may bring a private image, which after a power cut would otherwise pass for preloaded. */
  async intend(
    reference: string,
    local: Image | undefined,
    logins: Login[],
  ): Promise<(isInDoubt: boolean) => Promise<void>> {
    const { state } = this.file;
    const intent = canonicalName(reference);
    if (local) this.#recordOf(local, this.#isPreloaded(local));
    const isOurs = logins.some(({ secret }) => secret) && !state.intents.includes(intent);
    if (isOurs) state.intents.push(intent);
    if (state.intents.includes(intent)) this.#pulling.add(intent);
    await this.file.save();
    return (isInDoubt) => {
      this.#pulling.delete(intent);
      // An image that an earlier try brought unseen has been given a record above.
      if (!isInDoubt) state.intents = state.intents.filter((each) => each !== intent);
      return this.file.save();
    };
  }

  /** It is stored when the intent ends. */
  notePulled(image: Image, login: Login): void {
    const record = this.#recordOf(image, false);
    if (!login.secret) Object.assign(record, { open: true, secrets: [] });
    if (!login.secret || record.open) return;
    const entry = { uid: login.secret.uid, digest: digestOf(image, login) };
    if (record.secrets.some(({ uid, digest }) => uid === entry.uid && digest === entry.digest)) return;
    const others = record.secrets.filter(({ uid }) => !uid || uid !== entry.uid);
    record.secrets = [...others, entry].slice(-MAX_SECRETS);
  }

  /** Forgets the images that are gone, and settles the intents of pulls that were cut short. */
  async prune(list: () => Promise<Image[]>): Promise<void> {
    const { state } = this.file;
    // A pull may end while the runtime is asked.
    const ids = Object.keys(state.pulled);
    const idle = state.intents.filter((intent) => !this.#pulling.has(intent));
    const images = await list();
    for (const id of ids) if (!images.some((image) => image.id === id)) delete state.pulled[id];
    for (const image of images) if (this.#isIntended(image, idle)) this.#recordOf(image, false);
    state.intents = state.intents.filter((intent) => !idle.includes(intent) || this.#pulling.has(intent));
    await this.file.save();
  }

  #isPreloaded(image: Image): boolean {
    const { pulled, intents, hasLostRecords } = this.file.state;
    return (
      pulled[image.id]?.preloaded ?? !(this.#isIntended(image, intents) || (hasLostRecords && cameFromRegistry(image)))
    );
  }

  /** An operator may load an image from a file after its pull has been given up. */
  #isIntended(image: Image, intents: string[]): boolean {
    return intents.some((intent) => isNamed(image, intent) && (this.#pulling.has(intent) || cameFromRegistry(image)));
  }

  #recordOf({ id }: Image, preloaded: boolean): PullRecord {
    this.file.state.pulled[id] ??= { preloaded, open: false, secrets: [] };
    return this.file.state.pulled[id];
  }
}
