import * as v from "valibot";
import { hasCode } from "../problems/problem.ts";
import type { System } from "../system/system.ts";
import type { Api, Call, Schema } from "./api.ts";
import { type EventType, FROM_START, inEvent, type ListWatch, listAndWatch, Versioned } from "./list-watch.ts";
import type { Query } from "./paths.ts";
import { asTable, readTable, Table } from "./table.ts";

export interface Reflection<T> {
  /** The collection. */
  path: string;
  fieldSelector?: string;
  schema: Schema<T>;
  /** The first list is no older than this version. Without it, the first list may come from a stale cache. */
  notOlderThan?: string;
  /** Whether the next watch is to do without bookmarks. */
  quiet?(): boolean;
  /** A whole list, which replaces everything known. Never called for a list that failed or was cut. */
  onList(items: T[]): void;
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

const Identified = v.object({ metadata: v.object({ name: v.string(), namespace: v.optional(v.string()) }) });

/** A list that comes as the first events of a watch. It is whole once every name that a table gave has come. */
interface StreamedList<T> {
  version: string;
  awaitedNames: string[];
  items: Map<string, T>;
}

/** Keeps a copy of a collection up to date until the signal aborts. */
export function reflect<T>(
  api: Api,
  system: Pick<System, "clock" | "random">,
  reflection: Reflection<T>,
  signal: AbortSignal,
): Promise<never> {
  const { path, fieldSelector, schema, byName } = reflection;
  const listSchema = v.object({ ...Versioned.entries, items: v.nullish(v.array(schema), []) });
  let notOlderThan: string | undefined = reflection.notOlderThan ?? "0";
  let listWasCut = false;
  let isTerse = false;
  let streamed: StreamedList<T> | undefined;
  let lastRead = { name: "", version: "" };

  async function read(query: Query): Promise<{ items: T[]; version: string }> {
    const startedMs = system.clock.monotonicMs();
    try {
      const { items, metadata } = await api.call({ method: "GET", path, query, timeoutMs: 60_000 }, listSchema, signal);
      return { items, version: metadata.resourceVersion };
    } catch (error) {
      listWasCut = hasCode(error, "connection-lost") && system.clock.monotonicMs() - startedMs >= LONG_REPLY_MS;
      throw error;
    }
  }

  async function list(consistent: boolean): Promise<string> {
    if (consistent) notOlderThan = undefined;
    const table = listWasCut ? await readTable(api, path, fieldSelector, signal) : undefined;
    streamed = table?.names.length
      ? { version: table.version, awaitedNames: table.names, items: new Map() }
      : undefined;
    if (streamed) return FROM_START;
    const { items, version } = await read({ fieldSelector, resourceVersion: notOlderThan });
    return listed(items, version);
  }

  function listed(items: T[], version: string): string {
    [notOlderThan, listWasCut, streamed] = [version, false, undefined];
    lastRead = { name: "", version };
    reflection.onList(items);
    return version;
  }

  function collect(into: StreamedList<T>, type: EventType, object: unknown): void {
    const { namespace, name } = inEvent(path, object, Identified).metadata;
    const key = `${namespace}/${name}`;
    const at = into.items.has(key) ? -1 : into.awaitedNames.indexOf(name);
    if (at >= 0) into.awaitedNames.splice(at, 1);
    if (type === "DELETED") into.items.delete(key);
    else into.items.set(key, inEvent(path, object, schema));
  }

  async function readChanged({ versionToRead, onNamed }: ByName<T>, table: unknown, version: string): Promise<void> {
    const name = inEvent(path, table, Table).rows[0]?.cells[0] ?? "";
    const resourceVersion = await versionToRead(version);
    if (!resourceVersion || (name === lastRead.name && Number(version) <= Number(lastRead.version))) return;
    const selector = [fieldSelector, `metadata.name=${name}`].filter(Boolean).join();
    const found = await read({ fieldSelector: selector, resourceVersion });
    lastRead = { name, version: found.version };
    onNamed(name, found.items);
  }

  const onEvent: ListWatch["onEvent"] = async (type, object, version) => {
    if (!streamed) {
      if (type !== "BOOKMARK" && !isTerse) reflection.onEvent(type, inEvent(path, object, schema));
      if (type !== "BOOKMARK" && isTerse && byName) await readChanged(byName, object, version);
      notOlderThan = version;
      return version;
    }
    if (type !== "BOOKMARK") collect(streamed, type, object);
    // No bookmark comes before the last of the first events, so one ends the wait for an object that has gone since.
    const isWhole = type === "BOOKMARK" || streamed.awaitedNames.length === 0;
    return isWhole ? listed([...streamed.items.values()], streamed.version) : undefined;
  };

  const quiet = (): boolean => !streamed && (reflection.quiet?.() ?? false);
  function call(): Call {
    // What could not be read in time comes whole, as an event.
    isTerse = Boolean(byName) && !listWasCut;
    return isTerse ? asTable(path, { fieldSelector }) : { method: "GET", path, query: { fieldSelector } };
  }

  return listAndWatch(
    api,
    system,
    { path, call, kind: "watch", quiet, list, onEvent, onHealth: reflection.onHealth },
    signal,
  );
}
