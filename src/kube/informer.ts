import * as v from "valibot";
import { hasCode } from "../problems/problem.ts";
import type { System } from "../system/system.ts";
import type { Api, Call, Schema } from "./api.ts";
import { type EventType, FROM_START, inEvent, listAndWatch, Versioned } from "./list-watch.ts";
import type { Query } from "./paths.ts";
import { StreamedList } from "./streamed-list.ts";
import { asTable, readTable, Table } from "./table.ts";

export interface InformerOptions<T> {
  /** The collection. */
  path: string;
  fieldSelector?: string;
  schema: Schema<T>;
  /** The first list is no older than this version. Without it, the first list may come from a stale cache. */
  notOlderThan?: string | undefined;
  /** Gives the version of a list that the owner holds from an earlier run, if it may serve as the first list. */
  resume?(): Promise<string | undefined>;
  /** Whether the next watch is to do without bookmarks. By default it asks for them only where they are of use. */
  quiet?(): boolean;
  /** A whole list, which replaces everything known. Never called for a list that failed or was cut. */
  onList(items: T[], version: string): void;
  onEvent(type: EventType, item: T): void;
  /** Called with each failure, and with `undefined` each time a watch opens. */
  onHealth?(error: unknown): void;
  /** Takes the place of `onEvent`, to save data: events carry only a name, and what has changed is then read. */
  byName?: ByName<T> | undefined;
}

export interface ByName<T> {
  /** The oldest version at which a change is worth reading, or `undefined` if the caller made it and knows it. */
  versionToRead(version: string): Promise<string | undefined>;
  /** Every object of that name, in any namespace. */
  onNamed(name: string, items: T[]): void;
}

/** The API server cuts any reply but a watch after a minute, by default. One cut after this long would be cut again. */
export const LONG_REPLY_MS = 20_000;

/** What the events of the open watch are. */
type Events<T> =
  { carry: "objects" } | { carry: "names"; byName: ByName<T> } | { carry: "the list"; list: StreamedList<T> };

/** Follows a collection: tells its owner of a whole list, and then of each change. Its watch never waits for another. */
export class Informer<T> {
  #events: Events<T> = { carry: "objects" };
  #notOlderThan: string | undefined;
  /** The latest read did not fit in the API server's minute, so objects come by watch until the next whole list. */
  #readWasCut = false;
  #lastRead = { name: "", version: "" };
  #objects = 0;
  #mayResume = true;

  constructor(
    private readonly api: Api,
    private readonly system: Pick<System, "clock" | "random">,
    private readonly options: InformerOptions<T>,
  ) {
    this.#notOlderThan = options.notOlderThan ?? "0";
  }

  /** Runs until the signal aborts, through every kind of failure. */
  run(signal: AbortSignal): Promise<never> {
    return listAndWatch(
      this.api,
      this.system,
      {
        path: this.options.path,
        kind: "watch",
        call: () => this.#nextWatch(),
        quiet: () => this.#isQuiet(),
        list: (consistent) => this.#list(consistent, signal),
        onEvent: (type, object, version) => this.#onEvent(type, object, version, signal),
        onHealth: this.options.onHealth,
      },
      signal,
    );
  }

  /**
   * Bookmarks cost about 0.3 MB a day. They spare a new list when a watch expires, which for one object costs less than
   * that. They also show that the watch is alive. The heartbeat shows that too, unless the watch has a socket of its
   * own, or a proxy on the way could lose its stream alone.
   */
  #isQuiet(): boolean {
    if (this.#events.carry === "the list") return false;
    return this.options.quiet?.() ?? (this.#objects <= 1 && this.api.isEndToEnd);
  }

  #nextWatch(): Call {
    const { path, fieldSelector, byName } = this.options;
    if (this.#events.carry !== "the list") {
      this.#events = byName && !this.#readWasCut ? { carry: "names", byName } : { carry: "objects" };
    }
    const query = { fieldSelector };
    return this.#events.carry === "names" ? asTable(path, query) : { method: "GET", path, query };
  }

  async #list(consistent: boolean, signal: AbortSignal): Promise<string> {
    const { path, fieldSelector, schema } = this.options;
    if (consistent) this.#notOlderThan = undefined;
    const held = this.#mayResume && !consistent ? await this.options.resume?.() : undefined;
    this.#mayResume = false;
    if (held) return held;
    const table = this.#readWasCut ? await readTable(this.api, path, fieldSelector, signal) : undefined;
    if (table?.names.length) {
      this.#events = { carry: "the list", list: new StreamedList(path, schema, table.version, table.names) };
      return FROM_START;
    }
    const { items, version } = await this.#read({ fieldSelector, resourceVersion: this.#notOlderThan }, signal);
    return this.#listed(items, version);
  }

  #listed(items: T[], version: string): string {
    this.#events = { carry: "objects" };
    this.#notOlderThan = version;
    this.#readWasCut = false;
    this.#lastRead = { name: "", version };
    this.#objects = items.length;
    this.options.onList(items, version);
    return version;
  }

  async #onEvent(
    type: EventType | "BOOKMARK",
    object: unknown,
    version: string,
    signal: AbortSignal,
  ): Promise<string | undefined> {
    const { path, schema } = this.options;
    const events = this.#events;
    if (events.carry === "the list") {
      const items = events.list.add(type, object);
      return items && this.#listed(items, events.list.version);
    }
    if (type !== "BOOKMARK") {
      if (events.carry === "names") await this.#readChanged(events.byName, object, version, signal);
      else this.options.onEvent(type, inEvent(path, object, schema));
      this.#objects += { ADDED: 1, MODIFIED: 0, DELETED: -1 }[type];
    }
    this.#notOlderThan = version;
    return version;
  }

  async #readChanged(byName: ByName<T>, table: unknown, version: string, signal: AbortSignal): Promise<void> {
    const name = inEvent(this.options.path, table, Table).rows[0]?.cells[0] ?? "";
    const resourceVersion = await byName.versionToRead(version);
    const isRead = name === this.#lastRead.name && Number(version) <= Number(this.#lastRead.version);
    if (!resourceVersion || isRead) return;
    const fieldSelector = [this.options.fieldSelector, `metadata.name=${name}`].filter(Boolean).join();
    const found = await this.#read({ fieldSelector, resourceVersion }, signal);
    this.#lastRead = { name, version: found.version };
    byName.onNamed(name, found.items);
  }

  async #read(query: Query, signal: AbortSignal): Promise<{ items: T[]; version: string }> {
    const { path, schema } = this.options;
    const { clock } = this.system;
    const List = v.object({ ...Versioned.entries, items: v.nullish(v.array(schema), []) });
    const startedMs = clock.monotonicMs();
    try {
      const { items, metadata } = await this.api.call({ method: "GET", path, query, timeoutMs: 60_000 }, List, signal);
      return { items, version: metadata.resourceVersion };
    } catch (error) {
      this.#readWasCut = hasCode(error, "connection-lost") && clock.monotonicMs() - startedMs >= LONG_REPLY_MS;
      throw error;
    }
  }
}
