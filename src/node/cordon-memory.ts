import { join } from "node:path";
import * as v from "valibot";
import type { Disk } from "../system/disk.ts";
import { writeDurably } from "../system/durable.ts";

const Stored = v.object({ version: v.literal(1), name: v.string(), cordoned: v.boolean() });

/** Whether the Node was cordoned when last seen. It is on disk because a Node may be deleted while its device is off. */
export class CordonMemory {
  #writing: Promise<void> = Promise.resolve();
  #unstored = false;

  private constructor(
    private readonly disk: Disk,
    private readonly path: string,
    private readonly name: string,
    public cordoned: boolean,
  ) {}

  static async load(disk: Disk, rootDir: string, name: string): Promise<CordonMemory> {
    const path = join(rootDir, "node.json");
    const stored = await disk
      .read(path, 4096)
      .then((bytes) => v.parse(Stored, JSON.parse(bytes.toString())))
      .catch(() => undefined);
    return new CordonMemory(disk, path, name, stored?.name === name && stored.cordoned);
  }

  /** Rejects if it could not be stored; it is remembered for this run all the same, and the next call tries again. */
  async remember(cordoned: boolean): Promise<void> {
    if (cordoned === this.cordoned && !this.#unstored) return;
    this.#unstored = false;
    this.cordoned = cordoned;
    const text = `${JSON.stringify({ version: 1, name: this.name, cordoned })}\n`;
    this.#writing = this.#writing.catch(() => {}).then(() => writeDurably(this.disk, this.path, text));
    await this.#writing.catch((error: unknown) => {
      this.#unstored = true;
      throw error;
    });
  }
}
