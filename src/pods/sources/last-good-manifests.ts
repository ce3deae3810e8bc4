import { createHash } from "node:crypto";
import { join } from "node:path";
import { type Disk, orMissing } from "../../system/disk.ts";
import { removeDurably, writeDurably } from "../../system/durable.ts";
import { lostEnd } from "../../values/lost-end.ts";
import { MAX_FILE_BYTES } from "../../values/yaml.ts";

/** A copy of each manifest that is in use, by which one that has lost its end is told from one that was edited. */
export class LastGoodManifests {
  readonly folder: string;

  constructor(
    private readonly disk: Disk,
    rootDir: string,
  ) {
    this.folder = join(rootDir, "last-good-manifests");
  }

  /** The fields that the file had, and that a cut may have taken. The caller owes that `bytes` parse. */
  async lostFrom(file: string, bytes: Buffer): Promise<string[]> {
    const good = await this.disk.read(this.#copyOf(file), MAX_FILE_BYTES).catch(() => undefined);
    return good ? lostEnd(good, bytes) : [];
  }

  /** Takes every file that is there. One that has no bytes here is broken, and keeps the copy that it has. */
  async keep(files: Map<string, Buffer | undefined>): Promise<void> {
    const { disk, folder } = this;
    const needed = new Set([...files.keys()].map((file) => this.#copyOf(file)));
    for (const name of (await orMissing(disk.list(folder))) ?? [])
      if (!needed.has(join(folder, name))) await removeDurably(disk, join(folder, name));
    for (const [file, bytes] of files) if (bytes) await writeDurably(disk, this.#copyOf(file), bytes);
  }

  #copyOf(file: string): string {
    return join(this.folder, createHash("sha256").update(file).digest("hex").slice(0, 32));
  }
}
