/** The loop under every watch: list, watch, resume, and list again only when resuming cannot work. */
import * as v from "valibot";
import { hasCode, ProblemError } from "../problems/problem.ts";
import { onAbort, scoped } from "../system/async.ts";
import { Backoff } from "../system/backoff.ts";
import { messageOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import type { WatchKind } from "../transport/channel.ts";
import { type Api, type Call, conform, decode, type Schema } from "./api.ts";
import { hasStatus, StatusError, StatusSchema } from "./status-error.ts";

export type EventType = "ADDED" | "MODIFIED" | "DELETED";

/** A watch from this version begins with an event for each object that exists. */
export const FROM_START = "0";

export interface ListWatch {
  /** The collection. */
  path: string;
  /** The next watch, without its version and timeout. */
  call(): Call;
  kind: WatchKind;
  /** Asks for no bookmarks, which are all that an idle watch costs. A dead socket then goes unnoticed for longer. */
  quiet(): boolean;
  /** Resolves to the version to watch from. `consistent` is set when no version that is held can be used. */
  list(consistent: boolean): Promise<string>;
  /** Gives the version to resume from, or `undefined` if a break after this event would call for a new list. */
  onEvent(type: EventType | "BOOKMARK", object: unknown, version: string): Resumption | Promise<Resumption>;
  /** Called with each failure, and with `undefined` each time a watch opens. */
  onHealth?: ((error: unknown) => void) | undefined;
}

type Resumption = string | undefined;

export const Versioned = v.object({ metadata: v.object({ resourceVersion: v.string() }) });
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

/** The watch was ended from this side, and the next begins at once. */
class Restart extends Error {}

function versionIsUnusable(error: unknown): boolean {
  return hasStatus(error, 410) || (error instanceof StatusError && error.causes.includes("ResourceVersionTooLarge"));
}

/** Reads a part of a watch event. */
export function inEvent<T>(path: string, value: unknown, schema: Schema<T>): T {
  try {
    return conform(value, schema);
  } catch (error) {
    throw new ProblemError("server-error", `watch ${path}: cannot read an event: ${messageOf(error)}`);
  }
}

/** Runs until the signal aborts, through every kind of failure. */
export async function listAndWatch(
  api: Api,
  { clock, random }: Pick<System, "clock" | "random">,
  source: ListWatch,
  signal: AbortSignal,
): Promise<never> {
  const { path } = source;
  const backoff = new Backoff(random, 800, 30_000);
  /** For a server that refuses everything. A heartbeat that works again ends this wait early. */
  const outageBackoff = new Backoff(random, 800, 30_000, 120_000);
  let version: Resumption;
  let consistent = false;
  let rewound = false;
  let endWatch = (_reason: Error): void => {};

  async function apply(line: string): Promise<void> {
    const { type, object } = decode(`watch ${path}`, line, WatchEvent);
    if (type === "ERROR") {
      const status = inEvent(path, object, StatusSchema);
      throw new StatusError(`watch ${path}`, status.code ?? 500, status);
    }
    const next = inEvent(path, object, Versioned).metadata.resourceVersion;
    api.versions.saw(next);
    version = await source.onEvent(type, object, next);
  }

  async function watch(scope: AbortSignal, abort: (reason: Error) => void): Promise<void> {
    endWatch = abort;
    const [call, quiet] = [source.call(), source.quiet()];
    const timeoutSeconds = Math.floor(MIN_WATCH_SECONDS * (1 + random()));
    const silenceMs = SILENCE_MS + (quiet ? 1000 * timeoutSeconds : 0);
    const query = {
      watch: "1",
      ...call.query,
      resourceVersion: version,
      allowWatchBookmarks: quiet ? undefined : "true",
      timeoutSeconds: String(timeoutSeconds),
    };
    if (version === FROM_START) version = undefined;
    // One that cannot open, for want of a free stream say, makes do with a list each time.
    let cancelSilence = clock.after(SILENCE_MS, () => {
      version = undefined;
      abort(new Restart());
    });
    const awaitEvent = (): void => {
      cancelSilence();
      cancelSilence = clock.after(silenceMs, () => abort(new Restart()));
    };
    onAbort(scope, () => cancelSilence());
    const events = await api.watch({ ...call, query }, source.kind, scope, () => cancelSilence());
    scope.throwIfAborted();
    source.onHealth?.(undefined);
    const openedMs = clock.monotonicMs();
    try {
      awaitEvent();
      for await (const line of events) {
        scope.throwIfAborted();
        awaitEvent();
        await apply(line);
      }
    } finally {
      if (clock.monotonicMs() - openedMs >= STEADY_WATCH_MS) for (const each of [backoff, outageBackoff]) each.reset();
    }
    if (clock.monotonicMs() - openedMs >= SHORT_WATCH_MS) return;
    throw new ProblemError("server-error", `watch ${path}: the server ended it at once`);
  }

  const unsubscribe = api.versions.rewound.subscribe(() => {
    rewound = true;
    endWatch(new Restart());
  });
  onAbort(signal, unsubscribe);
  for (;;) {
    if (rewound) [version, consistent, rewound] = [undefined, true, false];
    const resuming = version !== undefined;
    try {
      if (version === undefined) {
        version = await source.list(consistent);
        consistent = false;
        if (rewound) continue;
        api.versions.saw(version);
      }
      await scoped(signal, watch);
    } catch (error) {
      signal.throwIfAborted();
      if (error instanceof Restart) continue;
      // A resumed watch would meet the same event that could not be read, or end at once again.
      if (!(error instanceof StatusError) && hasCode(error, "server-error")) version = undefined;
      if (versionIsUnusable(error)) {
        version = undefined;
        consistent = true;
        // A version that aged during an outage is no fault. One that is refused straight after its list is.
        if (resuming) continue;
      } else source.onHealth?.(error);
      await api.backOff(hasStatus(error, 401, 502, 503) ? outageBackoff : backoff, error, signal);
    }
  }
}
