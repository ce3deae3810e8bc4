/** One file for each pod, holding all that it takes to start it with no network. */
import { createHash } from "node:crypto";
import { join } from "node:path";
import * as v from "valibot";
import { problem } from "../../problems/problem.ts";
import { orMissing } from "../../system/disk.ts";
import { removeDurably, writeDurably } from "../../system/durable.ts";
import { reasonOf } from "../../system/errors.ts";
import { parseJson } from "../../values/json.ts";
import type { Outside } from "../context.ts";
import { Strings, text } from "../spec/fields.ts";
import { PodSchema } from "../spec/pod.ts";

const FORMAT = 1;
const MAX_ENTRY_BYTES = 32 << 20;

const strings = v.optional(v.array(v.string()), []);
const RecordSchema = v.object({
  /** Its status holds only what must not be forgotten: when it started, and what has run for the last time. */
  pod: PodSchema,
  /** The file of a static pod. */
  manifest: text,
  failure: v.optional(v.object({ reason: v.string(), message: v.string() })),
  /** The images that it has run here, and so may run again without asking the registry. */
  images: strings,
  /** The runs that have passed their startup probe. */
  started: strings,
  hostIps: strings,
  /** The device's resolv.conf, as it was when it last named a server. */
  resolver: v.optional(v.object({ servers: strings, searches: strings, options: strings })),
  /** By "Kind/name". Null for an optional one that does not exist. */
  objects: v.optional(
    v.record(v.string(), v.nullable(v.object({ text: Strings, binary: Strings, version: text }))),
    {},
  ),
  services: v.optional(Strings),
  runtimeHandler: text,
});
const Envelope = v.object({ format: v.number(), sha256: v.string(), record: v.unknown() });

export type PodRecord = v.InferOutput<typeof RecordSchema>;

export function newRecord(pod: PodRecord["pod"], manifest?: string): PodRecord {
  return { pod, manifest, images: [], started: [], hostIps: [], objects: {} };
}

function digest(json: string): string {
  return createHash("sha256").update(json).digest("hex");
}

export function encodeRecord(record: PodRecord): string {
  const json = JSON.stringify(record);
  return `{"format":${FORMAT},"sha256":"${digest(json)}","record":${json}}\n`;
}

/** Throws unless the text is whole. An error never repeats the text, which may hold a Secret. */
export function decodeRecord(stored: string): PodRecord {
  const envelope = v.safeParse(Envelope, parseJson(stored));
  if (!envelope.success) throw new Error("it is not a checkpoint entry");
  const { format, sha256, record } = envelope.output;
  if (format !== FORMAT) throw new Error(`it has format ${format}, and this limpet reads format ${FORMAT}`);
  if (digest(JSON.stringify(record ?? null)) !== sha256) throw new Error("its checksum does not match");
  const parsed = v.safeParse(RecordSchema, record);
  if (!parsed.success) throw new Error(`${v.getDotPath(parsed.issues[0])} is not valid`);
  return parsed.output;
}

export class Checkpoint {
  readonly #folder: string;
  /** The UIDs of the entries that could not be read. */
  readonly damaged = new Set<string>();

  constructor(private readonly outside: Pick<Outside, "settings" | "system" | "problems">) {
    this.#folder = join(outside.settings.rootDir, "checkpoint");
  }

  async load(): Promise<PodRecord[]> {
    const { disk } = this.outside.system;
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

  /** Takes the text of `encodeRecord`. The caller owes that calls for one pod do not overlap. */
  async save(uid: string, stored: string): Promise<void> {
    try {
      if (Buffer.byteLength(stored) > MAX_ENTRY_BYTES) throw new Error(`it is over ${MAX_ENTRY_BYTES >> 20} MiB`);
      await writeDurably(this.outside.system.disk, this.#file(uid), stored);
    } catch (error) {
      const message = `cannot store the checkpoint ${this.#file(uid)}: ${reasonOf(error)}`;
      this.outside.problems.report(`checkpoint ${uid}`, problem("checkpoint-unwritable", message));
      throw new Error(message);
    }
    this.#mended(uid);
  }

  async remove(uid: string): Promise<void> {
    await removeDurably(this.outside.system.disk, this.#file(uid));
    this.#mended(uid);
  }

  #file(uid: string): string {
    return join(this.#folder, `${uid}.json`);
  }

  #mended(uid: string): void {
    this.damaged.delete(uid);
    for (const each of [uid, ""]) this.outside.problems.report(`checkpoint ${each}`, undefined);
  }

  #reportDamage(uid: string, path: string, error: unknown): undefined {
    const message = `cannot read the checkpoint ${path}: ${reasonOf(error)}`;
    this.outside.problems.report(`checkpoint ${uid}`, problem("checkpoint-damaged", message));
  }
}
