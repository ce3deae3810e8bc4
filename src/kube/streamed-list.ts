import * as v from "valibot";
import type { Schema } from "./api.ts";
import { type EventType, inEvent } from "./list-watch.ts";

const Identified = v.object({ metadata: v.object({ name: v.string(), namespace: v.optional(v.string()) }) });

/** A list that comes as the first events of a watch, which the API server never cuts. */
export class StreamedList<T> {
  readonly #items = new Map<string, T>();

  /** `version` and `awaitedNames` come from a consistent read of the names alone. */
  constructor(
    private readonly path: string,
    private readonly schema: Schema<T>,
    readonly version: string,
    private readonly awaitedNames: string[],
  ) {}

  /** Gives the list once it is whole. */
  add(type: EventType | "BOOKMARK", object: unknown): T[] | undefined {
    // No bookmark comes before the last of the first events, so one ends the wait for an object that has gone since.
    if (type === "BOOKMARK") return [...this.#items.values()];
    const { namespace, name } = inEvent(this.path, object, Identified).metadata;
    const key = `${namespace}/${name}`;
    const at = this.#items.has(key) ? -1 : this.awaitedNames.indexOf(name);
    if (at >= 0) this.awaitedNames.splice(at, 1);
    if (type === "DELETED") this.#items.delete(key);
    else this.#items.set(key, inEvent(this.path, object, this.schema));
    return this.awaitedNames.length === 0 ? [...this.#items.values()] : undefined;
  }
}
