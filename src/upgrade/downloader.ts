/** Gets a release's files through cuts and silence, without spending much more data than they are long. */
import { writeFileSync } from "node:fs";
import { open } from "node:fs/promises";
import { digest } from "../install/files.ts";
import { hasCode, ProblemError } from "../problems/problem.ts";
import { Backoff, retry } from "../system/backoff.ts";
import { noteGarbage } from "../system/garbage.ts";
import type { System } from "../system/system.ts";
import type { Download } from "./manifest.ts";
import { BadFile, HttpRefusal, type ReleaseServer } from "./release-server.ts";

/** Tries in a row that bring nothing new. Their pauses come to about two minutes. */
const MAX_TRIES = { small: 3, large: 10 };
/** A server without Range requests sends the start again after each cut. */
const MAX_COPIES = 5;

/** Whether the cause is on the way to the server, so that trying again may help. */
export function isOutage(error: unknown): boolean {
  if (error instanceof HttpRefusal) return error.status >= 500 || error.status === 429;
  const unreachable = ["dns-failed", "proxy-failed", "network-unreachable", "connection-refused"] as const;
  return hasCode(error, "connection-lost", "connection-timeout", ...unreachable);
}

export class Downloader {
  constructor(
    readonly server: ReleaseServer,
    private readonly system: Pick<System, "clock" | "random" | "disk">,
    private readonly signal: AbortSignal,
  ) {}

  /** A file of at most `maxBytes`, in memory. */
  small(file: string, maxBytes: number): Promise<Buffer> {
    return this.#retrying(
      async () => {
        const chunks: Uint8Array[] = [];
        const keep = (chunk: Uint8Array, position: number): void => {
          if (position + chunk.length > maxBytes) {
            throw new BadFile(this.server.urlOf(file), `is over the limit of ${maxBytes} bytes`);
          }
          chunks.push(chunk);
        };
        await this.server.read(file, { from: 0, maxBytes }, keep, this.signal);
        return Buffer.concat(chunks);
      },
      (failures) => failures < MAX_TRIES.small,
    );
  }

  /** Completes the file at `path`, and verifies it. What has come stays there for the next run, unless it is bad. */
  async large(download: Download, path: string, onProgress: (bytes: number) => void): Promise<void> {
    const { disk } = this.system;
    const wasResumed = Bun.file(path).size > 0;
    try {
      await this.#complete(download, path, onProgress);
      if ((await digest(path)) !== download.sha256) {
        throw new BadFile(this.server.urlOf(download.file), "is not the file that was signed");
      }
    } catch (error) {
      if (!(error instanceof BadFile)) throw error;
      await disk.remove(path);
      // A power cut can leave zeros in the part that an earlier run wrote.
      if (!wasResumed) throw error;
      return this.large(download, path, onProgress);
    }
    await disk.sync(path);
  }

  async #complete({ file, size }: Download, path: string, onProgress: (bytes: number) => void): Promise<void> {
    await using part = await open(path, "a", 0o600);
    const url = this.server.urlOf(file);
    let { size: held } = await part.stat();
    let [received, heldAtFailure] = [0, held];
    const append = (chunk: Uint8Array, position: number): void => {
      if (position + chunk.length > size) throw new BadFile(url, "is longer than the file that was signed");
      received += chunk.length;
      const fresh = chunk.subarray(held - position);
      writeFileSync(part.fd, fresh);
      held += fresh.length;
      noteGarbage(2 * chunk.length);
      onProgress(held);
    };
    const attempt = async (): Promise<void> => {
      if (held >= size) return;
      const from = held;
      await this.server.read(file, { from, maxBytes: size }, append, this.signal).catch((error: unknown) => {
        if (!(error instanceof HttpRefusal && error.status === 416)) throw error;
      });
      if (held >= size) return;
      if (held === from) throw new BadFile(url, "is shorter than the file that was signed");
      // A server that gives no length ends a cut reply as it ends a whole one.
      throw new ProblemError("connection-lost", `${url}: the reply ended early`);
    };
    await this.#retrying(attempt, (failures, backoff) => {
      if (held > heldAtFailure) backoff.reset();
      heldAtFailure = held;
      return failures < MAX_TRIES.large && received < MAX_COPIES * size;
    });
  }

  #retrying<T>(work: () => Promise<T>, goesOn: (failures: number, backoff: Backoff) => boolean): Promise<T> {
    const backoff = new Backoff(this.system.random, 500, 30_000);
    return retry(this.system.clock, backoff, this.signal, work, (error) => {
      if (!isOutage(error) || !goesOn(backoff.failures + 1, backoff)) throw error;
    });
  }
}
