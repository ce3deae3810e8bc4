import { Wakeup } from "../system/async.ts";
import { Backoff, TokenBucket } from "../system/backoff.ts";
import { BoundedMap } from "../system/bounded-map.ts";
import { oneLine } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { formatTime } from "../values/time.ts";
import type { Api } from "./api.ts";
import { path } from "./paths.ts";
import { hasStatus, isNotFound } from "./status-error.ts";

export interface EventSubject {
  kind: "Node" | "Pod";
  name: string;
  namespace?: string;
  uid: string;
  fieldPath?: string;
}

export interface EventSink {
  /** Never waits and never fails. Repeats are counted, and past the rate limit an Event waits or is dropped. */
  record(subject: EventSubject, type: "Normal" | "Warning", reason: string, message: string): void;
}

interface Series {
  subject: EventSubject;
  type: "Normal" | "Warning";
  reason: string;
  message: string;
  firstMs: number;
  lastMs: number;
  count: number;
  sentCount: number;
  /** The Event's name, fixed before its first attempt so that a retry cannot make a second one. */
  name: string;
  /** Paces updates to an Event that keeps happening. */
  repeats: TokenBucket;
}

/** Enough for a full node's pods that all start at once. */
const MAX_UNSENT_SERIES = 1024;
/** Past this many, a series that has been sent is forgotten, and a repeat of it is a new Event. */
const MAX_KEPT_SERIES = 128;
/** Of each type, a burst and then one in each `refillMs`. */
const BUDGETS = { usual: { burst: 1000, refillMs: 5000 }, metered: { burst: 60, refillMs: 60_000 } };

/** Posts Events in the background, at a bounded cost. */
export class EventRecorder implements EventSink {
  readonly #series = new BoundedMap<string, Series>(MAX_UNSENT_SERIES);
  readonly #wakeup = new Wakeup();
  /** Apart, so that the routine Events of a rollout cannot hold back a warning. */
  readonly #budgets: Record<Series["type"], TokenBucket>;
  readonly #refillMs: number;

  constructor(
    private readonly api: Api,
    private readonly system: Pick<System, "clock" | "random">,
    private readonly nowMs: () => number,
    private readonly nodeName: string,
    metered: boolean,
  ) {
    const { burst, refillMs } = BUDGETS[metered ? "metered" : "usual"];
    this.#refillMs = refillMs;
    this.#budgets = { Normal: new TokenBucket(burst, refillMs), Warning: new TokenBucket(burst, refillMs) };
  }

  record(subject: EventSubject, type: "Normal" | "Warning", reason: string, text: string): void {
    const message = oneLine(text, 1000);
    const key = JSON.stringify([subject.uid, subject.fieldPath, reason, message]);
    const nowMs = this.nowMs();
    const suffix = Math.floor(nowMs).toString(16) + Math.floor(this.system.random() * 2 ** 24).toString(16);
    const series = this.#series.get(key) ?? {
      subject,
      type,
      reason,
      message,
      firstMs: nowMs,
      lastMs: nowMs,
      count: 0,
      sentCount: 0,
      name: `${subject.name.slice(0, 200).replace(/[-.]+$/, "")}.${suffix}`,
      repeats: new TokenBucket(3, 10 * this.#refillMs),
    };
    series.count++;
    series.lastMs = nowMs;
    this.#series.set(key, series);
    this.#wakeup.ring();
  }

  async run(signal: AbortSignal): Promise<never> {
    const { clock, random } = this.system;
    const backoff = new Backoff(random, 5000, 300_000);
    for (;;) {
      const nowMs = clock.monotonicMs();
      const heldMs = ({ repeats, type }: Series): number =>
        Math.max(repeats.waitMs(nowMs), this.#budgets[type].waitMs(nowMs));
      const [next] = [...this.#series.values()]
        .filter((series) => series.count > series.sentCount)
        .sort((a, b) => heldMs(a) - heldMs(b));
      const waitMs = next ? heldMs(next) : Number.POSITIVE_INFINITY;
      if (!next || waitMs > 0) {
        await this.#wakeup.wait(clock, Math.ceil(Math.min(waitMs, 3_600_000)), signal);
        continue;
      }
      const { count } = next;
      try {
        await this.#post(next, signal);
        backoff.reset();
      } catch (error) {
        // An Event that the server refuses for what it is would be refused again.
        if (!hasStatus(error, 400, 403, 404, 409, 413, 422)) {
          await this.api.backOff(backoff, error, signal);
          continue;
        }
      }
      next.sentCount = count;
      next.repeats.take(nowMs);
      this.#budgets[next.type].take(nowMs);
      this.#forgetSent();
    }
  }

  #forgetSent(): void {
    const sent = [...this.#series].filter(([, series]) => series.count === series.sentCount);
    for (const [key] of sent.slice(0, -MAX_KEPT_SERIES)) this.#series.delete(key);
  }

  async #post(series: Series, signal: AbortSignal): Promise<void> {
    const { subject, name, type, reason, message, count } = series;
    const events = path`/api/v1/namespaces/${subject.namespace ?? "default"}/events`;
    const progress = { count, lastTimestamp: formatTime(series.lastMs) };
    if (series.sentCount > 0) {
      try {
        await this.api.write(
          { method: "PATCH", path: events + path`/${name}`, patch: "merge", body: progress },
          signal,
        );
        return;
      } catch (error) {
        if (!isNotFound(error)) throw error;
      }
    }
    const body = {
      metadata: { name },
      involvedObject: { apiVersion: "v1", ...subject },
      // Alerts and tools pick a node's Events by this source.
      source: { component: "kubelet", host: this.nodeName },
      reportingComponent: "limpet",
      firstTimestamp: formatTime(series.firstMs),
      type,
      reason,
      message,
      ...progress,
    };
    await this.api.write({ method: "POST", path: events, body }, signal);
  }
}
