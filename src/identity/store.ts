import type { KeyObject } from "node:crypto";
import { basename, join } from "node:path";
import { keyToPem, pairOf, parseCertificates, parsePrivateKey } from "../pki/pem.ts";
import { diskRemedy } from "../problems/disk-remedy.ts";
import { ProblemError } from "../problems/problem.ts";
import { type Disk, orMissing } from "../system/disk.ts";
import { removeDurably, writeDurably } from "../system/durable.ts";
import { reasonOf } from "../system/errors.ts";
import { faultOf } from "../values/invalid.ts";
import { MAX_FILE_BYTES } from "../values/yaml.ts";
import { type Credential, credentialOf, type Source } from "./credential.ts";

/** A kubelet never prunes its folder, so there may be many. */
const MAX_PREVIOUS = 4;

function contentOf({ pair }: Credential): string {
  return `${pair?.certificatePem}${pair?.keyPem}`;
}

/**
 * Certificates on disk, laid out as the kubelet's: each pair in a dated file, and a link to the current one.
 * A pair is whole and synced before the link moves, and the pair before it is kept.
 */
export class CertificateStore {
  readonly currentPath: string;
  #lastRead: { bytes: Buffer; credential: Credential } | undefined;

  constructor(
    private readonly disk: Disk,
    readonly folder: string,
    private readonly prefix = "kubelet-client",
  ) {
    this.currentPath = this.#path("current.pem");
  }

  /** `undefined` if there is none. Throws `credential-invalid` if it is damaged or cannot be read. */
  async current(): Promise<Credential | undefined> {
    try {
      const bytes = await orMissing(this.disk.read(this.currentPath, MAX_FILE_BYTES));
      if (!bytes) return undefined;
      if (!this.#lastRead?.bytes.equals(bytes))
        this.#lastRead = { bytes, credential: parse("store", this.currentPath, bytes) };
      return this.#lastRead.credential;
    } catch (error) {
      throw new ProblemError("credential-invalid", `cannot use ${this.currentPath}: ${faultOf(error)}`);
    }
  }

  /** Every sound pair in a dated file, newest first. */
  async previous(): Promise<Credential[]> {
    const found: Credential[] = [];
    for (const name of (await this.#datedNames().catch(() => [])).slice(0, MAX_PREVIOUS)) {
      const path = join(this.folder, name);
      try {
        found.push(parse("previous", path, await this.disk.read(path, MAX_FILE_BYTES)));
      } catch {
        // A damaged old pair is skipped. `current` reports damage to the pair in use.
      }
    }
    return found;
  }

  /** Makes `next` current. The pair that it replaces is kept beside it if that came from the store, and else the current one. */
  async save(next: Credential, nowMs: number, replaces?: Credential): Promise<void> {
    const isFromStore = replaces?.source === "store" || replaces?.source === "previous";
    const outgoing = isFromStore ? replaces : await this.current().catch(() => undefined);
    const kept = outgoing && outgoing.id !== next.id ? await this.#datedFileFor(outgoing, nowMs - 1000) : undefined;
    const name = await this.#datedFileFor(next, nowMs);
    const link = this.#path("updated.pem");
    await this.disk.remove(link);
    await this.disk.symlink(name, link);
    await this.disk.rename(link, this.currentPath);
    await this.disk.sync(this.folder);
    // A power cut can leave a scratch file, with a key in it, under a dated name that is never written again.
    for (const file of await this.disk.list(this.folder)) {
      if (file.startsWith(`.${this.prefix}-`) && file.endsWith(".pem.tmp"))
        await this.disk.remove(join(this.folder, file));
    }
    // If the same pair is saved twice, as after a crash, the one before it must not be deleted.
    if (outgoing?.id === next.id) return;
    for (const old of await this.#datedNames()) {
      if (old !== name && old !== kept) await this.disk.remove(join(this.folder, old));
    }
  }

  /** The key of a request that is under way, so that a restart resumes it. */
  async pendingKey(): Promise<KeyObject | undefined> {
    try {
      return parsePrivateKey(await this.disk.read(this.#path("pending.key"), MAX_FILE_BYTES));
    } catch {
      return undefined;
    }
  }

  setPendingKey(key: KeyObject | undefined): Promise<void> {
    const path = this.#path("pending.key");
    return key ? writeDurably(this.disk, path, keyToPem(key)) : removeDurably(this.disk, path);
  }

  #path(suffix: string): string {
    return join(this.folder, `${this.prefix}-${suffix}`);
  }

  async #datedNames(): Promise<string[]> {
    const dated = new RegExp(`^${this.prefix}-\\d{4}(-\\d\\d){5}\\.pem$`);
    const names = (await orMissing(this.disk.list(this.folder))) ?? [];
    return names
      .filter((name) => dated.test(name))
      .sort()
      .reverse();
  }

  /** The name of a durable dated file that holds the pair, written now if there is none. */
  async #datedFileFor(credential: Credential, atMs: number): Promise<string> {
    const existing = (await this.previous()).find(({ id }) => id === credential.id);
    if (existing) {
      await this.disk.sync(this.folder);
      return basename(existing.location);
    }
    const taken = await this.#datedNames();
    for (let ms = Math.max(0, atMs); ; ms += 1000) {
      const name = `${this.prefix}-${new Date(ms).toISOString().slice(0, 19).replace(/[T:]/g, "-")}.pem`;
      if (taken.includes(name)) continue;
      await writeDurably(this.disk, join(this.folder, name), contentOf(credential));
      return name;
    }
  }
}

function parse(source: Source, path: string, bytes: Buffer): Credential {
  return credentialOf(source, path, pairOf(parseCertificates(bytes), parsePrivateKey(bytes)));
}

export function unwritable(folder: string, error: unknown): ProblemError {
  return new ProblemError("state-unwritable", `cannot write in ${folder}: ${reasonOf(error)}`, diskRemedy(error));
}
