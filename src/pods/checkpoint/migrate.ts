/** Reads the checkpoint entries of limpet 0.1.0 and 0.2.0, which held copies of objects and of the Services' variables. */
import * as v from "valibot";
import { isTerminal } from "../pod-api.ts";
import type { Content } from "../spec/environment.ts";
import { Strings } from "../spec/fields.ts";
import { environmentReferences, volumeReferences } from "../spec/traits.ts";
import { ContentSchema, keyOfReference, keyOfServices, type PodRecord, RecordSchema, sharedKey } from "./record.ts";

/** An entry of any version. An older one has no `read`. */
export const EntrySchema = v.object({
  ...RecordSchema.entries,
  read: v.optional(RecordSchema.entries.read),
  /** Null for an optional object that did not exist. 0.2.0 kept all but the cluster's CA in files of their own. */
  objects: v.optional(v.record(v.string(), v.nullable(ContentSchema)), {}),
  services: v.optional(Strings),
});
type Entry = v.InferOutput<typeof EntrySchema>;

/** Turns older entries into records, and keeps the newest of the copies that they held. */
export class Migration {
  /** Of two copies, the one with the higher rank is the newer. */
  readonly #copies = new Map<string, { content: Content; rank: number }>();

  copyOf(key: string): Content | undefined {
    return this.#copies.get(key)?.content;
  }

  recordOf({ objects, services, ...entry }: Entry): PodRecord {
    if (entry.read) return { ...entry, read: entry.read };
    const { pod, failure, manifest } = entry;
    const read: PodRecord["read"] = {};
    // 0.1.0 stored this only in the wording.
    if (failure?.message.startsWith("The node was low on resource: ")) failure.disruption = true;
    if (isTerminal(pod.status)) return { ...entry, read };
    const mounted = volumeReferences(pod).map(keyOfReference);
    for (const key of [...mounted, ...environmentReferences(pod).map(keyOfReference)]) {
      const content = objects[key];
      read[key] = content !== null;
      // A mounted object was kept up to date, and any other was read when a container started.
      if (content) this.#offer(sharedKey(pod, key), content, Number(content.version ?? mounted.includes(key)));
    }
    if (services && !(manifest && Object.keys(services).length === 0)) {
      read[keyOfServices(pod)] = true;
      this.#mergeServices(sharedKey(pod, keyOfServices(pod)), services, Date.parse(pod.status.startTime ?? "") || 0);
    }
    return { ...entry, read };
  }

  #offer(key: string, content: Content, rank: number): void {
    if (rank >= (this.#copies.get(key)?.rank ?? 0)) this.#copies.set(key, { content, rank });
  }

  /** Each pod had the variables of its own last start, and must lose none of them. */
  #mergeServices(key: string, variables: Record<string, string>, rank: number): void {
    const held = this.#copies.get(key) ?? { content: { text: {}, binary: {} }, rank };
    const text = rank >= held.rank ? { ...held.content.text, ...variables } : { ...variables, ...held.content.text };
    this.#copies.set(key, { content: { text, binary: {} }, rank: Math.max(rank, held.rank) });
  }
}
