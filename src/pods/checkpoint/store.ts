import { join } from "node:path";
import type { Settings } from "../../config/settings.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import type { Disk } from "../../system/disk.ts";
import { orMissing } from "../../system/disk.ts";
import { removeDurably, writeDurably } from "../../system/durable.ts";
import { reasonOf } from "../../system/errors.ts";
import type { PodRecord } from "./record.ts";
import { decodeRecord, encodeRecord } from "./record.ts";

const MAX_ENTRY_BYTES = 32 << 20;

/** One file for each pod. */
export class CheckpointStore {
  readonly #folder: string;
  /** The UIDs of the entries that could not be read. */
  readonly damaged = new Set<string>();

  constructor(private readonly parts: { settings: Pick<Settings, "rootDir">; disk: Disk; problems: ProblemBoard }) {
    this.#folder = join(parts.settings.rootDir, "checkpoint");
  }

  async load(): Promise<PodRecord[]> {
    const { disk } = this.parts;
    const records: PodRecord[] = [];
    const names = await orMissing(disk.list(this.#folder)).catch((error) =>
      this.#reportDamage("", this.#folder, error),
    );
    for (const name of names ?? []) {
      const file = join(this.#folder, name);
      // A write that a power cut interrupted may hold a Secret, and its pod may never be written again.
      if (name.endsWith(".tmp")) await disk.remove(file).catch(() => {});
      if (!name.endsWith(".json")) continue;
      const uid = name.slice(0, -".json".length);
      try {
        const record = decodeRecord((await disk.read(file, MAX_ENTRY_BYTES)).toString());
        if (record.pod.metadata.uid !== uid) throw new Error("it is another pod's");
        records.push(record);
      } catch (error) {
        this.damaged.add(uid);
        this.#reportDamage(uid, file, error);
      }
    }
    return records;
  }

  /** Says whether it could. The caller owes that calls for one pod do not overlap. */
  async save(record: PodRecord): Promise<boolean> {
    const { uid } = record.pod.metadata;
    const stored = encodeRecord(record);
    try {
      if (Buffer.byteLength(stored) > MAX_ENTRY_BYTES) throw new Error(`it is over ${MAX_ENTRY_BYTES >> 20} MiB`);
      await writeDurably(this.parts.disk, this.#file(uid), stored);
    } catch (error) {
      const message = `cannot store the checkpoint ${this.#file(uid)}: ${reasonOf(error)}`;
      this.parts.problems.report(`checkpoint ${uid}`, problem("checkpoint-unwritable", message));
      return false;
    }
    this.#mended(uid);
    return true;
  }

  async remove(uid: string): Promise<void> {
    await removeDurably(this.parts.disk, this.#file(uid));
    this.#mended(uid);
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
