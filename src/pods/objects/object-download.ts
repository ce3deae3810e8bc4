/**
 * Downloads ConfigMaps and Secrets. A list is gzipped, but the API server cuts it after a minute. A watch is not gzipped,
 * and may take any time.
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
import { ListPace, NotItsTurn, PLAIN_LIST_LIMIT_MS, TooSlowForList } from "./list-pace.ts";
import { LongDownloads } from "./long-downloads.ts";
import { decodeEvent, decodeList, frames, PROTOBUF } from "./object-protobuf.ts";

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
      const pace = new ListPace(response, this.clock, askedMs, (list, rate) => this.#long.claim(id, list, rate));
      return readDecoded({ ...response, body: pace.body() });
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
