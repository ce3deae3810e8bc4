import { randomBytes } from "node:crypto";
import { join } from "node:path";
import type { Files } from "../host/host.ts";

const RESERVE_BYTES = 256 << 10;

/**
 * A little disk space that is kept in a file. On a disk that is full to the last byte, the runtime can neither record
 * that an evicted container has exited nor remove its files until something else makes room.
 */
export class Reserve {
  readonly #file: string;
  #held = false;

  constructor(
    private readonly files: Files,
    rootDir: string,
  ) {
    this.#file = join(rootDir, "reserve");
  }

  async hold(): Promise<void> {
    if (this.#held) return;
    // Random, since a file system may compress it.
    if ((await this.files.sizeOf(this.#file)) !== RESERVE_BYTES)
      await this.files.writeFile(this.#file, randomBytes(RESERVE_BYTES), 0o600);
    this.#held = true;
  }

  release(): Promise<void> {
    this.#held = false;
    return this.files.remove(this.#file);
  }
}
