import { sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { noteGarbage } from "../../system/garbage.ts";
import { type LogFile, LogFiles } from "./files.ts";
import { Decoder, headerAt, MAX_HEADER_LENGTH, type Presentation } from "./records.ts";

export interface LogQuery extends Presentation {
  tailLines: number | undefined;
  limitBytes: number | undefined;
  /** Set to follow the log. Reading goes on until it returns false: the container has ended. */
  followWhile: (() => boolean) | undefined;
}

const CHUNK_BYTES = 64 << 10;
/** A followed log is looked at less often the longer it is quiet. */
const POLL_MS = { first: 25, last: 400 };

/** Reads one run's log, with one buffer and at most two open files. */
class LogReader {
  readonly #buffer = Buffer.allocUnsafe(CHUNK_BYTES + MAX_HEADER_LENGTH);
  readonly #decoder: Decoder;
  #file: LogFile | undefined;
  #offset = 0;
  /** Open only while the end of `#file` is read. */
  #next: LogFile | undefined;

  constructor(
    private readonly files: LogFiles,
    private readonly query: LogQuery,
    private readonly clock: Clock,
    private readonly signal: AbortSignal,
  ) {
    this.#decoder = new Decoder(query);
  }

  async *read(): AsyncGenerator<string> {
    const { followWhile, tailLines } = this.query;
    const newestRotated = (await this.files.rotated()).at(-1) ?? "";
    if (tailLines !== undefined) await this.#seekTail(tailLines);
    for (let waitMs = POLL_MS.first; ; waitMs = Math.min(2 * waitMs, POLL_MS.last)) {
      // Asked before reading, so that the last output of a container that has just ended is read too.
      const following = followWhile?.() ?? false;
      const offset = this.#offset;
      yield* this.#drain();
      if (this.#offset !== offset) waitMs = POLL_MS.first;
      // When not following, stop at the file that was live at the start, or a slow reader might never finish.
      if (!followWhile && this.#file && (this.#file.live || this.#file.place > newestRotated)) return;
      if (await this.#openNext(following)) {
        yield* this.#drain();
        yield this.#decoder.endFile();
        await this.#moveTo(this.#next);
      } else if (following) await sleep(this.clock, waitMs, this.signal);
      else return;
    }
  }

  async close(): Promise<void> {
    await Promise.all([this.#file?.handle.close(), this.#next?.handle.close()]);
  }

  async #moveTo(file: LogFile | undefined): Promise<void> {
    const old = this.#file;
    [this.#file, this.#next, this.#offset] = [file, undefined, 0];
    await old?.handle.close();
  }

  async #openNext(following: boolean): Promise<boolean> {
    if (this.#file && (await this.files.isLive(this.#file))) {
      // Something other than limpet has emptied it.
      if ((await this.#file.handle.stat()).size < this.#offset) this.#offset = 0;
      return false;
    }
    this.#next = await this.files.after(this.#file);
    // The runtime makes the new file before it leaves the old one. Only a write there shows that it has.
    if (this.#next?.live && following && (await this.#next.handle.stat()).size === 0) {
      await this.#next.handle.close();
      this.#next = undefined;
    }
    return this.#next !== undefined;
  }

  async #text({ handle }: LogFile, offset: number, length: number): Promise<string> {
    this.signal.throwIfAborted();
    const { bytesRead } = await handle.read(this.#buffer, 0, length, offset);
    noteGarbage(bytesRead);
    return this.#buffer.toString("latin1", 0, bytesRead);
  }

  async *#drain(): AsyncGenerator<string> {
    while (this.#file) {
      const text = await this.#text(this.#file, this.#offset, CHUNK_BYTES);
      if (!text) return;
      this.#offset += text.length;
      yield this.#decoder.decode(text);
    }
  }

  /** Goes back to the end of the line before the last `count`. A split line counts once, and so does an unfinished one. */
  async #seekTail(count: number): Promise<void> {
    let lines = 0;
    for (let file = await this.files.before(); file; file = await this.files.before(file)) {
      await this.#moveTo(file);
      let recordEnd = (await file.handle.stat()).size;
      for (let end = recordEnd; end > 0; end -= CHUNK_BYTES) {
        const start = Math.max(0, end - CHUNK_BYTES);
        const text = await this.#text(file, start, end - start + MAX_HEADER_LENGTH);
        // Each record that follows a newline in this chunk, last first, and then the file's first.
        for (let newline = end - start; newline >= 0; ) {
          newline = newline > 0 ? text.lastIndexOf("\n", newline - 1) : -1;
          const recordStart = start + newline + 1;
          if ((newline < 0 && start > 0) || recordStart === recordEnd) continue;
          const header = headerAt(text, newline + 1);
          if (header && (!header.partial || lines === 0) && lines++ === count) {
            this.#offset = recordEnd;
            return;
          }
          recordEnd = recordStart;
        }
      }
    }
  }
}

/** What a container printed, in pieces. The next is not read until the last has been taken. */
export async function* readLog(
  livePath: string,
  query: LogQuery,
  clock: Clock,
  signal: AbortSignal,
): AsyncGenerator<string> {
  const reader = new LogReader(new LogFiles(livePath), query, clock, signal);
  let leftBytes = query.limitBytes ?? Number.POSITIVE_INFINITY;
  try {
    for await (const text of reader.read()) {
      if (text) yield text.slice(0, leftBytes);
      leftBytes -= text.length;
      if (leftBytes <= 0) return;
    }
  } finally {
    await reader.close();
  }
}
