import { join } from "node:path";
import { diskRemedy } from "../../problems/disk-remedy.ts";
import { problem } from "../../problems/problem.ts";
import { orMissing } from "../../system/disk.ts";
import { removeDurably, writeDurably } from "../../system/durable.ts";
import { reasonOf } from "../../system/errors.ts";
import { noteGarbage } from "../../system/garbage.ts";
import { forEachDespiteFailures } from "../chore.ts";
import { isTerminal } from "../pod-api.ts";
import { MAX_SEALED_BYTES, seal, unseal } from "./envelope.ts";
import { EntrySchema, Migration } from "./migrate.ts";
import { ObjectStore, type ObjectStoreParts } from "./object-store.ts";
import { type PodRecord, sharedKey } from "./record.ts";

/** One file for each pod, and one for each object that pods use. */
export class CheckpointStore {
  readonly objects: ObjectStore;
  /** The UIDs of the entries that could not be read. */
  readonly damaged = new Set<string>();
  readonly #folder: string;
  /** A write that a power cut interrupted may hold a token, and its pod may never be written again. */
  readonly #scratchFiles = new Set<string>();

  constructor(private readonly parts: ObjectStoreParts) {
    this.#folder = join(parts.settings.rootDir, "checkpoint");
    this.objects = new ObjectStore(parts);
  }

  async load(): Promise<PodRecord[]> {
    const migration = new Migration();
    const current: PodRecord[] = [];
    const migrated: PodRecord[] = [];
    const names = await orMissing(this.parts.disk.list(this.#folder)).then(
      (found) => found ?? [],
      (error) => this.#reportDamage("", this.#folder, error),
    );
    for (const name of names ?? []) {
      const file = join(this.#folder, name);
      if (name.endsWith(".json.tmp")) await this.parts.disk.remove(file).catch(() => this.#scratchFiles.add(file));
      if (!name.endsWith(".json")) continue;
      const uid = name.slice(0, -".json".length);
      try {
        const text = (await this.parts.disk.read(file, MAX_SEALED_BYTES)).toString();
        noteGarbage(3 * text.length);
        const entry = unseal(text, EntrySchema);
        if (entry.pod.metadata.uid !== uid) throw new Error("it is another pod's");
        (entry.read ? current : migrated).push(migration.recordOf(entry));
      } catch (error) {
        this.damaged.add(uid);
        this.#reportDamage(uid, file, error);
      }
    }
    // An object's file is newer than a copy in an older entry only if an entry of today's kind uses it.
    for (const record of current) await this.#loadObjects(record);
    for (const record of migrated) await this.#loadObjects(record, migration);
    if (names) await this.objects.findUnused().catch((error) => this.#reportDamage("", "of objects", error));
    return [...current, ...migrated];
  }

  /** Says whether it could. The caller owes that calls for one pod do not overlap. */
  async save(record: PodRecord, signal: AbortSignal): Promise<boolean> {
    const { pod } = record;
    const { uid } = pod.metadata;
    if (isTerminal(pod.status)) this.objects.release(uid);
    try {
      // The objects go first, since an older entry may hold the only copy of one.
      await this.objects.flush();
      if (this.objects.lacksAnyOf(uid) && !pod.metadata.deletionTimestamp) return false;
      await writeDurably(this.parts.disk, this.#file(uid), seal(record));
    } catch (error) {
      const message = `cannot store the checkpoint ${this.#file(uid)}: ${reasonOf(error)}`;
      if (!signal.aborted)
        this.parts.problems.report(`checkpoint ${uid}`, problem("checkpoint-unwritable", message, diskRemedy(error)));
      // The old entry would start a pod that has been deleted, and a full disk still lets it be removed.
      if (pod.metadata.deletionTimestamp) await removeDurably(this.parts.disk, this.#file(uid)).catch(() => {});
      return false;
    }
    this.#mended(uid);
    return true;
  }

  async remove(uid: string): Promise<void> {
    await removeDurably(this.parts.disk, this.#file(uid));
    this.objects.release(uid);
    await this.objects.flush();
    this.#mended(uid);
  }

  /** Removes what interrupted writes left, and the damaged entries of pods that nothing knows of. */
  async sweep(isUnknown: (uid: string) => boolean): Promise<void> {
    await forEachDespiteFailures([...this.damaged].filter(isUnknown), (uid) => this.remove(uid));
    await forEachDespiteFailures(this.#scratchFiles, async (file) => {
      await this.parts.disk.remove(file);
      this.#scratchFiles.delete(file);
    });
  }

  async #loadObjects({ pod, read }: PodRecord, migration?: Migration): Promise<void> {
    const { uid } = pod.metadata;
    // One that the entry says is missing may have been stored just before a power cut.
    for (const key of Object.keys(read).map((own) => sharedKey(pod, own))) {
      await this.objects
        .load(uid, key, migration?.copyOf(key))
        .catch((error) => this.#reportDamage(uid, this.objects.fileOf(key), error));
    }
  }

  #file(uid: string): string {
    return join(this.#folder, `${uid}.json`);
  }

  #mended(uid: string): void {
    this.damaged.delete(uid);
    for (const each of [uid, ""]) this.parts.problems.report(`checkpoint ${each}`, undefined);
  }

  #reportDamage(uid: string, path: string, error: unknown): undefined {
    const message = `cannot read the checkpoint ${path}: ${reasonOf(error)}`;
    this.parts.problems.report(`checkpoint ${uid}`, problem("checkpoint-damaged", message));
  }
}
