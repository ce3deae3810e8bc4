import { Wakeup } from "../system/async.ts";
import { Backoff, TokenBucket } from "../system/backoff.ts";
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

const MAX_SERIES = 128;

/** Posts Events in the background, at a bounded cost: of each type, a burst of 60, then one each `refillMs`. */
export class EventRecorder implements EventSink {
  readonly #series = new Map<string, Series>();
  readonly #wakeup = new Wakeup();
  /** Apart, so that the routine Events of a rollout cannot hold back a warning. */
  readonly #budgets: Record<Series["type"], TokenBucket>;

  constructor(
    private readonly api: Api,
    private readonly system: Pick<System, "clock" | "random">,
    private readonly nowMs: () => number,
    private readonly nodeName: string,
    private readonly refillMs: number,
  ) {
    this.#budgets = { Normal: new TokenBucket(60, refillMs), Warning: new TokenBucket(60, refillMs) };
  }

  record(subject: EventSubject, type: "Normal" | "Warning", reason: string, text: string): void {
    const message = oneLine(text, 1000);
    const key = JSON.stringify([subject.uid, subject.fieldPath, reason, message]);
    const nowMs = this.nowMs();
    const suffix = Math.floor(nowMs).toString(16) + Math.floor(this.system.random() * 2 ** 24).toString(16);
    const series = this.#series.get(key) ?? {
      ...{ subject, type, reason, message, firstMs: nowMs, lastMs: nowMs, count: 0, sentCount: 0 },
      name: `${subject.name.slice(0, 200).replace(/[-.]+$/, "")}.${suffix}`,
      repeats: new TokenBucket(3, 10 * this.refillMs),
    };
    series.count++;
    series.lastMs = nowMs;
    this.#series.delete(key);
    this.#series.set(key, series);
    const [oldest] = this.#series.keys();
    if (oldest && this.#series.size > MAX_SERIES) this.#series.delete(oldest);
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
    }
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
      ...{ type, reason, message, ...progress },
    };
    await this.api.write({ method: "POST", path: events, body }, signal);
  }
}
