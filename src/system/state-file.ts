import * as v from "valibot";
import { type Disk, orMissing } from "./disk.ts";
import { removeDurably, writeDurably } from "./durable.ts";

export interface StateFileOptions {
  /** Default: 64 KiB. */
  maxBytes?: number;
  /** Default: only the owner may read it. */
  mode?: number;
}

/** One JSON file of limpet's own state. The schema holds the format's version. */
export class StateFile<T> {
  #lastChange: Promise<void> = Promise.resolve();

  constructor(
    private readonly disk: Disk,
    readonly path: string,
    private readonly schema: v.GenericSchema<unknown, T>,
    private readonly options: StateFileOptions = {},
  ) {}

  /** `undefined` if there is no file. Throws if it is unreadable or damaged, which is not the same as absent. */
  async read(): Promise<T | undefined> {
    const bytes = await orMissing(this.disk.read(this.path, this.options.maxBytes ?? 64 << 10));
    if (!bytes) return undefined;
    try {
      return v.parse(this.schema, JSON.parse(bytes.toString()));
    } catch {
      // The parsers' own messages would repeat the content.
      throw new Error("it is damaged, or from a later version of limpet");
    }
  }

  /** Replaces the file atomically, unless it already holds `value`. Changes take effect in the order of the calls. */
  write(value: T): Promise<void> {
    const text = `${JSON.stringify(value)}\n`;
    return this.#inTurn(() => writeDurably(this.disk, this.path, text, this.options.mode));
  }

  remove(): Promise<void> {
    return this.#inTurn(() => removeDurably(this.disk, this.path));
  }

  #inTurn(change: () => Promise<void>): Promise<void> {
    this.#lastChange = this.#lastChange.then(change, change);
    return this.#lastChange;
  }
}
