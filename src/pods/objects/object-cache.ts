/** The ConfigMaps and Secrets that pods use. Each is downloaded once for each of its versions, for all pods. */

import type { Api, Call } from "../../kube/api.ts";
import { listAndWatch } from "../../kube/list-watch.ts";
import { path } from "../../kube/paths.ts";
import { asTable, TABLE_CHECK_BYTES } from "../../kube/table.ts";
import { abortable, onAbort } from "../../system/async.ts";
import type { Cancel } from "../../system/clock.ts";
import { noteGarbage } from "../../system/garbage.ts";
import type { System } from "../../system/system.ts";
import type { Content } from "../spec/environment.ts";
import type { Reference } from "../spec/traits.ts";
import { ObjectDownloader, type ObjectId } from "./object-download.ts";
import { SharedRead } from "./shared-read.ts";

/** The API server allows a connection about 100 streams. Objects past this many are checked now and then. */
const MAX_WATCHES = 64;
/** What is kept of the objects that no pod follows, for the next pod that needs them. */
const MAX_UNFOLLOWED = { objects: 256, bytes: 2 << 20 };

/** A copy of an object. Null if it does not exist, and undefined if that is not known. */
export type Copy = Content | null | undefined;

interface Entry {
  id: ObjectId;
  copy: Copy;
  /** Brings the copy up to date. Its answer is the version to watch from. */
  refresh: SharedRead<string>;
  /** A refresh has failed, so a pod may be waiting to be told of the first copy. */
  failed: boolean;
  watch: { stop: AbortController; listeners: Set<() => void>; isCurrent: boolean } | undefined;
}

function sizeOf(copy: Copy): number {
  return [...Object.values(copy?.text ?? {}), ...Object.values(copy?.binary ?? {})].reduce(
    (sum, value) => sum + value.length,
    0,
  );
}

export class ObjectCache {
  /** Least recently used first. */
  readonly #entries = new Map<string, Entry>();
  readonly #downloader: ObjectDownloader;

  constructor(
    private readonly api: Api,
    private readonly system: Pick<System, "clock" | "random">,
    private readonly stopping: AbortSignal,
  ) {
    this.#downloader = new ObjectDownloader(api, system.clock);
  }

  /** Calls `listener` when the object changes. Undefined if there is no watch to spare. `held` is as for `read`. */
  follow(namespace: string, reference: Reference, held: Copy, listener: () => void): Cancel | undefined {
    const entry = this.#entry(namespace, reference, held);
    if (!entry.watch && [...this.#entries.values()].filter(({ watch }) => watch).length >= MAX_WATCHES)
      return undefined;
    const watch = entry.watch ?? this.#startWatch(entry);
    watch.listeners.add(listener);
    return (): void => {
      watch.listeners.delete(listener);
      if (watch.listeners.size > 0) return;
      watch.stop.abort("unused");
      entry.watch = undefined;
      this.#trim();
    };
  }

  /**
   * Null if the object does not exist. The API server was asked no earlier than `since` says. A watch alone does not
   * do, since the event of a change, or its download, may be overtaken by a pod that was created after it.
   * `held` is the caller's own copy, from before a restart say, which is not downloaded again if it is still right.
   */
  async read(
    namespace: string,
    reference: Reference,
    held: Copy,
    since: { watchedMs: number; unwatchedMs: number },
    signal: AbortSignal,
  ): Promise<Content | null> {
    const entry = this.#entry(namespace, reference, held);
    const { refresh, watch } = entry;
    if (!watch?.isCurrent) await abortable(refresh.since(since.unwatchedMs), signal);
    else if (refresh.confirmedAtMs < since.watchedMs) await abortable(refresh.since(since.watchedMs), signal);
    // One that is missing may be made at any moment.
    if (!entry.copy) refresh.forget();
    this.#trim();
    return entry.copy ?? null;
  }

  #entry(namespace: string, { kind, name }: Reference, held: Copy): Entry {
    const collection = path`/api/v1/namespaces/${namespace}/${kind === "Secret" ? "secrets" : "configmaps"}`;
    const key = `${collection}/${name}`;
    const entry: Entry = this.#entries.get(key) ?? {
      id: { collection, kind, name },
      copy: undefined,
      refresh: new SharedRead(this.system.clock, () => this.#download(entry)),
      failed: false,
      watch: undefined,
    };
    if (entry.copy === undefined) entry.copy = held;
    this.#entries.delete(key);
    this.#entries.set(key, entry);
    return entry;
  }

  #trim(): void {
    const kept = { objects: 0, bytes: 0 };
    for (const [key, { watch, copy, refresh }] of [...this.#entries].reverse()) {
      // A second entry for the object could overtake the first one's download, and give its versions out of order.
      if (watch || !refresh.isIdle) continue;
      kept.bytes += sizeOf(copy);
      if (++kept.objects > MAX_UNFOLLOWED.objects || kept.bytes > MAX_UNFOLLOWED.bytes) {
        this.#entries.delete(key);
      }
    }
  }

  async #download(entry: Entry): Promise<string> {
    const { id, copy } = entry;
    // To ask about a small object costs more than to get it.
    const held = copy?.version && sizeOf(copy) > TABLE_CHECK_BYTES ? copy : undefined;
    const { content, watchFrom } = await this.#downloader.download(id, held, this.stopping).catch((error) => {
      entry.failed = true;
      throw error;
    });
    return content === copy ? watchFrom : this.#take(entry, content, watchFrom);
  }

  #take(entry: Entry, content: Content | null, watchFrom: string): string {
    noteGarbage(3 * sizeOf(content));
    if (Bun.deepEquals(content, entry.copy)) return watchFrom;
    // Those who wait for the first copy get it from `read`, and need not be told twice.
    const isAwaited = entry.copy === undefined && !entry.failed;
    entry.copy = content;
    if (!isAwaited) for (const listener of entry.watch?.listeners ?? []) listener();
    return watchFrom;
  }

  /** Its events carry no content, so the versions that an outage has missed are never downloaded. */
  #startWatch(entry: Entry): NonNullable<Entry["watch"]> {
    const { api, system, stopping } = this;
    const watch = { stop: new AbortController(), listeners: new Set<() => void>(), isCurrent: false };
    entry.watch = watch;
    let listed = "";
    const list = async (): Promise<string> => {
      listed = await entry.refresh.since(system.clock.monotonicMs());
      watch.isCurrent = true;
      return listed;
    };
    const onEvent = (_type: string, _table: unknown, version: string): string | Promise<string> =>
      Number(version) <= Number(listed) ? listed : list();
    const call = (): Call => asTable(entry.id.collection, { fieldSelector: `metadata.name=${entry.id.name}` });
    const detach = onAbort(stopping, () => watch.stop.abort(stopping.reason));
    // It ends only by being stopped.
    listAndWatch(
      api,
      system,
      { path: entry.id.collection, call, kind: "object-watch", quiet: () => true, list, onEvent },
      watch.stop.signal,
    ).catch(detach);
    return watch;
  }
}
