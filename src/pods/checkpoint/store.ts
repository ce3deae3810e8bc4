import { join } from "node:path";
import type { Settings } from "../../config/settings.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { diskRemedy } from "../../problems/disk-remedy.ts";
import { problem } from "../../problems/problem.ts";
import type { Disk } from "../../system/disk.ts";
import { orMissing } from "../../system/disk.ts";
import { removeDurably, writeDurably } from "../../system/durable.ts";
import { reasonOf } from "../../system/errors.ts";
import { noteGarbage } from "../../system/garbage.ts";
import { keyOfReference } from "../objects/inputs.ts";
import { isTerminal } from "../pod-api.ts";
import type { Content } from "../spec/environment.ts";
import { environmentReferences, volumeReferences } from "../spec/traits.ts";
import { ObjectStore } from "./object-store.ts";
import type { PodRecord } from "./record.ts";
import { decodeRecord, encodeRecord } from "./record.ts";

interface StoreParts {
  settings: Pick<Settings, "rootDir" | "checkpointSecrets">;
  disk: Disk;
  problems: ProblemBoard;
}

const MAX_ENTRY_BYTES = 32 << 20;

/** Nearly every pod mounts this small object beside its token. After a rollback, none could start offline without it. */
const KEPT_IN_ENTRY = "ConfigMap/kube-root-ca.crt";

/** Those that have a file of their own, by their key there. */
function objectsOf({ pod, objects }: PodRecord): Map<string, Content> {
  const shared = new Map<string, Content>();
  for (const [key, content] of Object.entries(objects))
    if (content && key !== KEPT_IN_ENTRY) shared.set(`${pod.metadata.namespace}/${key}`, content);
  return shared;
}

/**
 * One file for each pod, and one for each object that pods use. limpet 0.1.0 kept a copy of the objects in each entry.
 * Such an entry is read as it is, and to that version an entry without them is one whose objects are still to be read.
 */
export class CheckpointStore {
  readonly #folder: string;
  readonly #objects: ObjectStore;
  /** The UIDs of the entries that could not be read. */
  readonly damaged = new Set<string>();

  constructor(private readonly parts: StoreParts) {
    this.#folder = join(parts.settings.rootDir, "checkpoint");
    this.#objects = new ObjectStore(parts.disk, join(parts.settings.rootDir, "objects"));
  }

  async load(): Promise<PodRecord[]> {
    const { disk } = this.parts;
    const records: PodRecord[] = [];
    const names = await orMissing(disk.list(this.#folder)).then(
      (found) => found ?? [],
      (error) => this.#reportDamage("", this.#folder, error),
    );
    for (const name of names ?? []) {
      const file = join(this.#folder, name);
      // A write that a power cut interrupted may hold a Secret, and its pod may never be written again.
      if (name.endsWith(".tmp")) await disk.remove(file).catch(() => {});
      if (!name.endsWith(".json")) continue;
      const uid = name.slice(0, -".json".length);
      try {
        const text = (await disk.read(file, MAX_ENTRY_BYTES)).toString();
        noteGarbage(3 * text.length);
        const record = decodeRecord(text);
        if (record.pod.metadata.uid !== uid) throw new Error("it is another pod's");
        records.push(record);
      } catch (error) {
        this.damaged.add(uid);
        this.#reportDamage(uid, file, error);
      }
    }
    // A copy in an entry is newer than the object's own file, and that of a pod which mounts it is the newest.
    const mounts = ({ pod, objects }: PodRecord): number =>
      volumeReferences(pod).filter((it) => objects[keyOfReference(it)]).length;
    for (const record of records.toSorted((a, b) => mounts(a) - mounts(b)))
      this.#objects.use(record.pod.metadata.uid, objectsOf(record));
    for (const record of records) await this.#addObjects(record);
    if (names) await this.#objects.removeUnused().catch(() => {});
    return records;
  }

  /** Says whether it could. The caller owes that calls for one pod do not overlap. */
  async save(record: PodRecord, signal: AbortSignal): Promise<boolean> {
    const { uid } = record.pod.metadata;
    const own = Object.entries(record.objects).filter(([key, content]) => !content || key === KEPT_IN_ENTRY);
    const stored = encodeRecord({ ...record, objects: Object.fromEntries(own) });
    try {
      if (Buffer.byteLength(stored) > MAX_ENTRY_BYTES) throw new Error(`it is over ${MAX_ENTRY_BYTES >> 20} MiB`);
      // The objects go first, since the entry that is replaced may hold the only copy of one.
      this.#objects.use(uid, objectsOf(record));
      await this.#objects.flush(uid, signal);
      await writeDurably(this.parts.disk, this.#file(uid), stored);
    } catch (error) {
      const message = `cannot store the checkpoint ${this.#file(uid)}: ${reasonOf(error)}`;
      if (!signal.aborted)
        this.parts.problems.report(`checkpoint ${uid}`, problem("checkpoint-unwritable", message, diskRemedy(error)));
      // The old entry would start a pod that has been deleted, and a full disk still lets it be removed.
      if (record.pod.metadata.deletionTimestamp) await removeDurably(this.parts.disk, this.#file(uid)).catch(() => {});
      return false;
    }
    this.#mended(uid);
    return true;
  }

  async remove(uid: string, signal: AbortSignal): Promise<void> {
    await removeDurably(this.parts.disk, this.#file(uid));
    this.#objects.use(uid, new Map());
    await this.#objects.flush(uid, signal);
    this.#mended(uid);
  }

  /** Removes the damaged entries of pods that nothing knows of. */
  async sweep(isUnknown: (uid: string) => boolean, signal: AbortSignal): Promise<void> {
    for (const uid of this.damaged) if (isUnknown(uid)) await this.remove(uid, signal);
  }

  /** Gives a record the stored objects that its spec names. */
  async #addObjects(record: PodRecord): Promise<void> {
    const { pod, objects } = record;
    const { namespace, uid } = pod.metadata;
    for (const reference of isTerminal(pod.status) ? [] : [...volumeReferences(pod), ...environmentReferences(pod)]) {
      const key = keyOfReference(reference);
      if (objects[key] !== undefined || (reference.kind === "Secret" && !this.parts.settings.checkpointSecrets))
        continue;
      const content = await this.#objects
        .get(`${namespace}/${key}`)
        .catch((error) => this.#reportDamage(uid, this.#objects.fileOf(`${namespace}/${key}`), error));
      if (content) objects[key] = content;
    }
    this.#objects.use(uid, objectsOf(record));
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
