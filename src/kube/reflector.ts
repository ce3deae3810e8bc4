import * as v from "valibot";
import { ProblemError, problemOf } from "../problems/problem.ts";
import { onAbort, scoped } from "../system/async.ts";
import { Backoff } from "../system/backoff.ts";
import type { System } from "../system/system.ts";
import { type Api, conform, decode, type Schema } from "./api.ts";
import { lines } from "./lines.ts";
import { hasStatus, StatusError, StatusSchema } from "./status-error.ts";

export interface Reflection<T> {
  /** The collection. */
  path: string;
  fieldSelector?: string;
  schema: Schema<T>;
  /** The first list is no older than this version. Without it, the first list may come from a stale cache. */
  notOlderThan?: string;
  /** Asks for no bookmarks, which are all that an idle watch costs. A dead socket then goes unnoticed for longer. */
  quiet?: boolean;
  /** A whole list, which replaces everything known. Never called for a list that failed or was cut. */
  onList(items: T[]): void;
  onEvent(type: "ADDED" | "MODIFIED" | "DELETED", item: T): void;
  /** Called with each failure, and with `undefined` each time a watch opens. */
  onHealth?(error: unknown): void;
}

const Versioned = v.object({ metadata: v.object({ resourceVersion: v.string() }) });
const WatchEvent = v.object({
  type: v.picklist(["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]),
  object: v.unknown(),
});

/** Each new watch costs data, so they are long. The server sends a bookmark about once a minute. */
const MIN_WATCH_SECONDS = 1800;
/** A watch that misses this many bookmarks may be on a dead socket of its own, as on HTTP/1.1, and is resumed. */
const SILENCE_MS = 150_000;
const SHORT_WATCH_MS = 1000;
const STEADY_WATCH_MS = 30_000;

class WatchSilent extends Error {}

function versionIsUnusable(error: unknown): boolean {
  return hasStatus(error, 410) || (error instanceof StatusError && error.causes.includes("ResourceVersionTooLarge"));
}

/** Lists a collection, then watches it until the signal aborts, through every kind of failure. */
export async function reflect<T>(
  api: Api,
  { clock, random }: Pick<System, "clock" | "random">,
  reflection: Reflection<T>,
  signal: AbortSignal,
): Promise<never> {
  const { path, fieldSelector, schema } = reflection;
  const listSchema = v.object({ ...Versioned.entries, items: v.nullish(v.array(schema), []) });
  const backoff = new Backoff(random, 800, 30_000);
  let version: string | undefined = reflection.notOlderThan ?? "0";
  let listed = false;

  async function list(): Promise<void> {
    const query = { fieldSelector, resourceVersion: version };
    const reply = await api.call({ method: "GET", path, query, timeoutMs: 60_000 }, listSchema, signal);
    version = reply.metadata.resourceVersion;
    listed = true;
    reflection.onList(reply.items);
  }

  function apply(line: string): void {
    const { type, object } = decode(`watch ${path}`, line, WatchEvent);
    if (type === "ERROR") {
      const status = conform(object, StatusSchema);
      throw new StatusError(`watch ${path}`, status.code ?? 500, status);
    }
    const next = conform(object, Versioned).metadata.resourceVersion;
    if (type !== "BOOKMARK") reflection.onEvent(type, conform(object, schema));
    version = next;
  }

  async function watch(scope: AbortSignal, abort: (reason: unknown) => void): Promise<void> {
    const silent = (): void => abort(new WatchSilent());
    const timeoutSeconds = String(Math.floor(MIN_WATCH_SECONDS * (1 + random())));
    const silenceMs = SILENCE_MS + (reflection.quiet ? 1000 * Number(timeoutSeconds) : 0);
    let cancelSilence = clock.after(silenceMs, silent);
    onAbort(scope, () => cancelSilence());
    const allowWatchBookmarks = reflection.quiet ? undefined : "true";
    const query = { watch: "1", fieldSelector, resourceVersion: version, allowWatchBookmarks, timeoutSeconds };
    const response = await api.stream(path, query, scope);
    reflection.onHealth?.(undefined);
    const openedMs = clock.monotonicMs();
    try {
      for await (const line of lines(response.body)) {
        scope.throwIfAborted();
        cancelSilence();
        cancelSilence = clock.after(silenceMs, silent);
        apply(line);
      }
    } finally {
      if (clock.monotonicMs() - openedMs >= STEADY_WATCH_MS) backoff.reset();
    }
    if (clock.monotonicMs() - openedMs >= SHORT_WATCH_MS) return;
    throw new ProblemError("server-error", `watch ${path}: the server ended it at once`);
  }

  for (;;) {
    const resuming = listed;
    try {
      if (!listed) await list();
      await scoped(signal, watch);
    } catch (error) {
      signal.throwIfAborted();
      if (error instanceof WatchSilent) continue;
      // A resumed watch would meet the same event that could not be read, or end at once again.
      if (!(error instanceof StatusError) && problemOf(error).code === "server-error") listed = false;
      if (versionIsUnusable(error)) {
        version = undefined;
        listed = false;
        // A version that aged during an outage is no fault. One that is refused straight after its list is.
        if (resuming) continue;
      } else reflection.onHealth?.(error);
      await api.backOff(backoff, error, signal);
    }
  }
}
