import { createHash } from "node:crypto";
import { join } from "node:path";
import * as v from "valibot";
import type { Settings } from "../../config/settings.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { diskRemedy } from "../../problems/disk-remedy.ts";
import { problem } from "../../problems/problem.ts";
import { Topic } from "../../system/async.ts";
import { type Disk, orMissing } from "../../system/disk.ts";
import { removeDurably, writeDurably } from "../../system/durable.ts";
import { reasonOf } from "../../system/errors.ts";
import { noteGarbage } from "../../system/garbage.ts";
import type { Content } from "../spec/environment.ts";
import { flag } from "../spec/fields.ts";
import { MAX_SEALED_BYTES, seal, unseal } from "./envelope.ts";
import { ContentSchema } from "./record.ts";

export interface ObjectStoreParts {
  settings: Pick<Settings, "rootDir" | "checkpointSecrets">;
  disk: Disk;
  problems: ProblemBoard;
}

const StoredObject = v.object({ key: v.string(), content: ContentSchema, isDeleted: flag });
/** With the scratch files that a power cut may leave. */
const OWN_FILE = /^\.?[\da-f]{32}\.json(\.tmp)?$/;

interface LatestCopy {
  content: Content;
  /** The cluster no longer has it. It is kept for the pods that cannot start without it. */
  isDeleted?: boolean | undefined;
}

interface Entry {
  copy: LatestCopy;
  /** What its file holds, if that is known. */
  stored: LatestCopy | undefined;
  /** An older copy whose file can be neither replaced nor removed, as on a read-only disk. A reboot would bring it back. */
  stuck?: LatestCopy | undefined;
  /** The UIDs of the pods that need it. */
  users: Set<string>;
}

/**
 * The newest copy of each ConfigMap, Secret and set of Services' variables that pods use: one in memory and one in a
 * file, however many pods there are. Keys are "namespace/Kind/name".
 */
export class ObjectStore {
  /** Gives the key of a change that was held back, and that pods may now have. */
  readonly unstuck = new Topic<string>();
  readonly #folder: string;
  readonly #entries = new Map<string, Entry>();
  readonly #unusedFiles = new Set<string>();
  #lastFlush: Promise<void> = Promise.resolve();

  constructor(private readonly parts: ObjectStoreParts) {
    this.#folder = join(parts.settings.rootDir, "objects");
  }

  fileOf(key: string): string {
    return join(this.#folder, `${createHash("sha256").update(key).digest("hex").slice(0, 32)}.json`);
  }

  /** The newest copy that pods may have. */
  latest(key: string): LatestCopy | undefined {
    const entry = this.#entries.get(key);
    return entry?.stuck ?? entry?.copy;
  }

  isHeldBack(key: string): boolean {
    return this.#entries.get(key)?.stuck !== undefined;
  }

  isStored(key: string): boolean {
    const entry = this.#entries.get(key);
    return entry !== undefined && entry.stored === entry.copy;
  }

  /** Whether an object of a pod's is still to be written. */
  lacksAnyOf(uid: string): boolean {
    return [...this.#entries].some(([key, { users }]) => users.has(uid) && this.#mayStore(key) && !this.isStored(key));
  }

  /** Takes up an object for a pod, from `given` or else from its file, if there is one. Throws if that is damaged. */
  async load(uid: string, key: string, given: Content | undefined): Promise<void> {
    if (!this.#entries.has(key) && this.#mayStore(key)) {
      const stored = given ? undefined : await this.#read(key);
      const copy = given ? { content: given } : stored;
      if (copy) this.#entries.set(key, { copy, stored, users: new Set() });
    }
    this.#entries.get(key)?.users.add(uid);
  }

  /** For once every pod's objects have been loaded. The next flush removes the files that none of them needs. */
  async findUnused(): Promise<void> {
    const needed = new Set([...this.#entries.keys()].map((key) => this.fileOf(key)));
    const names = (await orMissing(this.parts.disk.list(this.#folder))) ?? [];
    for (const file of names.filter((name) => OWN_FILE.test(name)).map((name) => join(this.#folder, name)))
      if (!needed.has(file)) this.#unusedFiles.add(file);
  }

  /**
   * Takes what a pod has just read from the cluster. Once it resolves the pod may use `latest`, since no reboot will bring
   * an older copy back. The caller owes that copies come in the order in which the cluster had them.
   */
  async update(uid: string, key: string, content: Content): Promise<void> {
    const entry = this.#entries.get(key) ?? { copy: { content }, stored: undefined, users: new Set<string>() };
    const isChanged = !this.#entries.has(key) || !Bun.deepEquals({ content }, entry.copy);
    if (isChanged) entry.copy = { content };
    entry.users.add(uid);
    this.#entries.set(key, entry);
    this.#unusedFiles.delete(this.fileOf(key));
    if (this.#mayStore(key) && !this.isStored(key)) await (isChanged ? this.flush() : this.#lastFlush);
  }

  /** The same, for an object that a pod has found missing and can do without. */
  async noteDeleted(uid: string, key: string): Promise<void> {
    const entry = this.#entries.get(key);
    if (!entry) return;
    if (!entry.copy.isDeleted) entry.copy = { ...entry.copy, isDeleted: true };
    this.#release(uid, key);
    await this.flush();
  }

  /** Ends a pod's need of its objects. */
  release(uid: string): void {
    for (const key of this.#entries.keys()) this.#release(uid, key);
  }

  /** Brings the files up to date. If it cannot, that is a problem until a later flush works. */
  flush(): Promise<void> {
    this.#lastFlush = this.#lastFlush.then(() => this.#writeChanges());
    return this.#lastFlush;
  }

  #release(uid: string, key: string): void {
    const users = this.#entries.get(key)?.users;
    if (!users?.delete(uid) || users.size > 0) return;
    this.#entries.delete(key);
    if (this.#mayStore(key)) this.#unusedFiles.add(this.fileOf(key));
  }

  async #writeChanges(): Promise<void> {
    const { disk, problems } = this.parts;
    const failures: { file: string; error: unknown }[] = [];
    for (const file of this.#unusedFiles) {
      await removeDurably(disk, file).then(
        () => this.#unusedFiles.delete(file),
        (error) => failures.push({ file, error }),
      );
    }
    for (const [key, entry] of this.#entries) {
      if (entry.stored === entry.copy || !this.#mayStore(key)) continue;
      await this.#write(key, entry).catch((error) => failures.push({ file: this.fileOf(key), error }));
    }
    const [first] = failures;
    const message = first && `cannot store the checkpoint ${first.file}: ${reasonOf(first.error)}`;
    problems.report(
      "objects",
      message ? problem("checkpoint-unwritable", message, diskRemedy(first.error)) : undefined,
    );
  }

  async #write(key: string, entry: Entry): Promise<void> {
    const { disk } = this.parts;
    const { copy, stored, stuck } = entry;
    try {
      const text = seal({ key, ...copy });
      noteGarbage(4 * text.length);
      await writeDurably(disk, this.fileOf(key), text);
      entry.stored = copy;
      entry.stuck = undefined;
    } catch (error) {
      // A full disk still lets the older copy be removed. Better that a pod waits than that it goes back in time.
      entry.stored = undefined;
      entry.stuck = await removeDurably(disk, this.fileOf(key)).then(
        () => undefined,
        () => stored ?? stuck,
      );
      throw error;
    } finally {
      if (stuck && !entry.stuck) this.unstuck.publish(key);
    }
  }

  async #read(key: string): Promise<LatestCopy | undefined> {
    const bytes = await orMissing(this.parts.disk.read(this.fileOf(key), MAX_SEALED_BYTES));
    if (!bytes) return undefined;
    noteGarbage(3 * bytes.length);
    const { key: found, ...copy } = unseal(bytes.toString(), StoredObject);
    if (found !== key) throw new Error("it is another object's");
    return copy;
  }

  #mayStore(key: string): boolean {
    return this.parts.settings.checkpointSecrets || !key.includes("/Secret/");
  }
}
