import { createHash } from "node:crypto";
import { join } from "node:path";
import * as v from "valibot";
import { Slots } from "../../system/async.ts";
import type { Disk } from "../../system/disk.ts";
import { orMissing } from "../../system/disk.ts";
import { removeDurably, writeDurably } from "../../system/durable.ts";
import { noteGarbage } from "../../system/garbage.ts";
import type { Content } from "../spec/environment.ts";
import { seal, unseal } from "./envelope.ts";
import { ContentSchema } from "./record.ts";

/** An object holds at most 1 MiB, which JSON's escapes can make six. */
const MAX_FILE_BYTES = 8 << 20;
const StoredObject = v.object({ key: v.string(), content: ContentSchema });

interface Entry {
  /** The newest copy that any pod has read. */
  content: Content;
  isStored: boolean;
  /** The UIDs of the pods that need it. */
  users: Set<string>;
}

/** One file for each ConfigMap or Secret, however many pods use it. Keys are "namespace/Kind/name". */
export class ObjectStore {
  readonly #entries = new Map<string, Entry>();
  /** A pod may still hold a copy that another has since replaced, and that must not come back. */
  readonly #seen = new WeakSet<Content>();
  readonly #turns = new Slots(1);

  constructor(
    private readonly disk: Disk,
    private readonly folder: string,
  ) {}

  fileOf(key: string): string {
    return join(this.folder, `${createHash("sha256").update(key).digest("hex").slice(0, 32)}.json`);
  }

  /** Undefined if there is none. Throws if its file is damaged. */
  async get(key: string): Promise<Content | undefined> {
    const held = this.#entries.get(key);
    const bytes = held ? undefined : await orMissing(this.disk.read(this.fileOf(key), MAX_FILE_BYTES));
    if (!bytes) return held?.content;
    const { key: found, content } = unseal(bytes.toString(), StoredObject);
    if (found !== key) throw new Error("it is another object's");
    this.#seen.add(content);
    this.#entries.set(key, { content, isStored: true, users: new Set() });
    noteGarbage(3 * bytes.length);
    return content;
  }

  /** Sets all the objects that a pod needs. Nothing is written until `flush`. */
  use(uid: string, objects: Map<string, Content>): void {
    for (const [key, { users }] of this.#entries) if (!objects.has(key)) users.delete(uid);
    for (const [key, content] of objects) {
      const held = this.#entries.get(key);
      const isNews = !held || (!this.#seen.has(content) && !Bun.deepEquals(content, held.content));
      const entry = isNews ? { content, isStored: false, users: held?.users ?? new Set<string>() } : held;
      this.#seen.add(content);
      this.#entries.set(key, entry);
      entry.users.add(uid);
    }
  }

  /** Removes the objects that no pod needs, and writes those of this pod's that have changed. */
  async flush(uid: string, signal: AbortSignal): Promise<void> {
    const endTurn = await this.#turns.take(signal);
    try {
      for (const [key, { users }] of this.#entries) {
        if (users.size > 0) continue;
        this.#entries.delete(key);
        await removeDurably(this.disk, this.fileOf(key));
      }
      for (const [key, entry] of this.#entries) {
        if (entry.isStored || !entry.users.has(uid)) continue;
        const text = seal({ key, content: entry.content });
        await writeDurably(this.disk, this.fileOf(key), text);
        entry.isStored = true;
        noteGarbage(4 * text.length);
      }
    } finally {
      endTurn();
    }
  }

  /** For once every entry has been loaded: removes the files that none of them needs. */
  async removeUnused(): Promise<void> {
    const needed = new Set([...this.#entries.keys()].map((key) => this.fileOf(key)));
    for (const name of (await orMissing(this.disk.list(this.folder))) ?? [])
      if (!needed.has(join(this.folder, name))) await removeDurably(this.disk, join(this.folder, name));
  }
}
