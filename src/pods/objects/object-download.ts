/**
 * Downloads ConfigMaps and Secrets. A list is gzipped, but the API server cuts it after a minute. A watch is not gzipped,
 * and may take any time. Only a reply's first bytes tell an object's size, so a list is judged in its first seconds.
 */
import { type Api, readDecoded } from "../../kube/api.ts";
import { LONG_REPLY_MS } from "../../kube/informer.ts";
import { FROM_START } from "../../kube/list-watch.ts";
import { path } from "../../kube/paths.ts";
import { readTable } from "../../kube/table.ts";
import { ProblemError } from "../../problems/problem.ts";
import type { Clock } from "../../system/clock.ts";
import type { Response } from "../../transport/channel.ts";
import type { Content } from "../spec/environment.ts";
import type { Reference } from "../spec/traits.ts";
import { LongDownloads, type LongList } from "./long-downloads.ts";
import { decodeEvent, decodeList, expectedSize, frames, PROTOBUF } from "./object-protobuf.ts";

export interface ObjectId extends Pick<Reference, "kind" | "name"> {
  /** The path of its collection. */
  collection: string;
}

export interface Download {
  /** Null if there is no such object. */
  content: Content | null;
  /** A watch from this version misses no change. */
  watchFrom: string;
}

/** A list's size is read once it has got going, and its pace is measured from then. */
const PACE = { fromMs: 3000, untilMs: 8000 };
/** How much of the server's minute a list may be expected to take. */
const LIST_LIMIT_MS = 54_000;
/** An object that gzip does not shrink costs no more by watch, so its list must fit with room to spare. */
const PLAIN_LIST_LIMIT_MS = 45_000;
/** A list is long if this much of it is left when it has got going. */
const LONG_BYTES = 32 << 10;
/** The rest is framing and heartbeats. */
const PAYLOAD_SHARE = 0.93;

/** The list might be cut before its end, or was. */
class TooSlowForList extends Error {}
/** The list will take long, and so does another download. Side by side, one might be cut. */
class NotItsTurn extends Error {}

/** The cause is left out, since it may quote a Secret. */
function unreadable({ collection, name }: ObjectId): ProblemError {
  return new ProblemError("server-error", `GET ${collection}/${name}: cannot read the API server's reply`);
}

function readable<T>(id: ObjectId, decode: () => T): T {
  try {
    return decode();
  } catch {
    throw unreadable(id);
  }
}

export class ObjectDownloader {
  readonly #long: LongDownloads;
  /** The objects that are known to take too long for a list. */
  readonly #byWatch = new WeakSet<ObjectId>();

  constructor(
    private readonly api: Api,
    private readonly clock: Clock,
  ) {
    this.#long = new LongDownloads(clock);
  }

  /** A consistent read. `held` is a copy that is not downloaded again if it is still right. */
  async download(id: ObjectId, held: Content | undefined, signal: AbortSignal): Promise<Download> {
    try {
      for (;;) {
        try {
          return await this.#downloadOnce(id, held, signal);
        } catch (error) {
          signal.throwIfAborted();
          if (error instanceof NotItsTurn) await this.#long.awaitTurn(id, signal);
          else if (error instanceof TooSlowForList) this.#byWatch.add(id);
          else throw error;
        }
      }
    } finally {
      this.#long.end(id);
    }
  }

  async #downloadOnce(id: ObjectId, held: Content | undefined, signal: AbortSignal): Promise<Download> {
    if (!held && !this.#byWatch.has(id)) return this.#list(id, signal);
    const list = await readTable(this.api, id.collection, `metadata.name=${id.name}`, signal);
    if (list.names.length === 0) return { content: null, watchFrom: list.version };
    const { version } = await readTable(this.api, id.collection + path`/${id.name}`, undefined, signal);
    if (held?.version === version) return { content: held, watchFrom: list.version };
    if (!this.#byWatch.has(id)) return this.#list(id, signal);
    await this.#long.awaitTurn(id, signal);
    const startedMs = this.clock.monotonicMs();
    const content = await this.#watch(id, version, signal);
    if (this.clock.monotonicMs() - startedMs < PLAIN_LIST_LIMIT_MS) this.#byWatch.delete(id);
    return { content, watchFrom: list.version };
  }

  async #list(id: ObjectId, signal: AbortSignal): Promise<Download> {
    const query = { fieldSelector: `metadata.name=${id.name}` };
    const askedMs = this.clock.monotonicMs();
    let hasBegun = false;
    const read = (response: Response): Promise<Buffer> => {
      hasBegun = true;
      return readDecoded({ ...response, body: this.#ifInTime(id, response, askedMs) });
    };
    const reply = await this.api
      .transfer({ method: "GET", path: id.collection, query, accept: PROTOBUF }, read, signal)
      .catch((error: unknown) => {
        const wasCut =
          hasBegun && !(error instanceof NotItsTurn) && this.clock.monotonicMs() - askedMs >= LONG_REPLY_MS;
        throw wasCut ? new TooSlowForList() : error;
      });
    const { content, version } = readable(id, () => decodeList(id.kind, reply));
    return { content, watchFrom: version };
  }

  /** Passes a list on, and gives it up early if it may not end in time. */
  async *#ifInTime(id: ObjectId, response: Response, askedMs: number): AsyncGenerator<Uint8Array> {
    const isGzipped = response.header("content-encoding") === "gzip";
    let size = 0;
    const measure = (): { atMs: number; size: number; linkBytes: number } => ({
      atMs: this.clock.monotonicMs(),
      size,
      linkBytes: response.link?.().receivedBytes ?? 0,
    });
    let from = measure();
    let beginning: Uint8Array[] | undefined = [];
    let list: LongList | undefined;
    for await (const chunk of response.body) {
      size += chunk.length;
      beginning?.push(chunk);
      const spanMs = this.clock.monotonicMs() - from.atMs;
      if (beginning && spanMs >= (list ? PACE.untilMs - PACE.fromMs : PACE.fromMs)) {
        const now = measure();
        const expected = await expectedSize(Buffer.concat(beginning), isGzipped).catch(() => undefined);
        const wireBytes = expected?.wireBytes ?? 0;
        const isCompressed = wireBytes < 0.9 * (expected?.plainBytes ?? 0);
        const linkBytesPerMs = (now.linkBytes - from.linkBytes) / spanMs;
        // A pod's other calls slow the list at first. Unless another download goes on, it will have the link to itself.
        const isAlone = (response.link?.().transfers ?? 1) === 1;
        const bytesPerMs = Math.max((size - from.size) / spanMs, isAlone ? PAYLOAD_SHARE * linkBytesPerMs : 0);
        const totalMs = now.atMs - askedMs + (wireBytes - size) / bytesPerMs;
        // The first seconds understate the pace, above all beside other downloads. That is reason to wait if a watch would cost more.
        const isLate = list
          ? !list.hasTime && totalMs > LIST_LIMIT_MS
          : isAlone && !isCompressed && totalMs > PLAIN_LIST_LIMIT_MS;
        if (isLate) throw new TooSlowForList();
        if (list) beginning = undefined;
        else {
          list = { leftBytes: (): number => wireBytes - size, dueMs: askedMs + LIST_LIMIT_MS, hasTime: false };
          if (list.leftBytes() > LONG_BYTES && !this.#long.claim(id, list, linkBytesPerMs)) throw new NotItsTurn();
        }
        from = now;
      }
      yield chunk;
    }
  }

  /** A watch begins with the server's cache, which may be behind, so its events are read up to `notOlderThan`. */
  #watch(id: ObjectId, notOlderThan: string, signal: AbortSignal): Promise<Content> {
    const query = { watch: "1", fieldSelector: `metadata.name=${id.name}`, resourceVersion: FROM_START };
    async function read({ body }: Response): Promise<Content> {
      for await (const frame of frames(body)) {
        const content = readable(id, () => decodeEvent(id.kind, frame));
        if (Number(content.version) >= Number(notOlderThan)) return content;
      }
      throw unreadable(id);
    }
    return this.api.transfer({ method: "GET", path: id.collection, query, accept: PROTOBUF }, read, signal);
  }
}
