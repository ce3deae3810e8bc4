import type { Dates } from "../history/dates.ts";
import { storableMessage, type UnsentEvent } from "../history/history-file.ts";
import { Topic, Wakeup } from "../system/async.ts";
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

interface Series extends UnsentEvent {
  /** Paces updates to an Event that keeps happening. */
  repeats: TokenBucket;
  /** Some of it happened, or was still unsent, while the API server was out of reach. */
  isLate: boolean;
}

/** Enough for a full node's pods that all start at once. */
const MAX_UNSENT_SERIES = 1024;
/** Past this many, a series that has been sent is forgotten, and a repeat of it is a new Event. */
const MAX_KEPT_SERIES = 128;
const MAX_STORED_SERIES = 64;
const DROPPED = {
  type: "Warning",
  reason: "EventsDropped",
  message: "More Events happened during an outage than the device keeps. The count says how many.",
} as const;
/** Of each type, a burst and then one in each `refillMs`. */
const BUDGETS = { usual: { burst: 1000, refillMs: 5000 }, metered: { burst: 60, refillMs: 60_000 } };

function keyOf({ subject, reason, message }: Pick<UnsentEvent, "subject" | "reason" | "message">): string {
  return JSON.stringify([subject.uid, subject.fieldPath, reason, message]);
}

/** Posts Events in the background, at a bounded cost. */
export class EventRecorder implements EventSink {
  readonly recorded = new Topic<Pick<UnsentEvent, "subject" | "type" | "reason" | "message">>();
  /** Published when `unsent` may have changed. */
  readonly changed = new Topic();
  readonly #series = new BoundedMap<string, Series>(MAX_UNSENT_SERIES);
  readonly #wakeup = new Wakeup();
  /** Apart, so that the routine Events of a rollout cannot hold back a warning. */
  readonly #budgets: Record<Series["type"], TokenBucket>;
  readonly #refillMs: number;

  constructor(
    private readonly api: Api,
    private readonly system: Pick<System, "clock" | "random">,
    private readonly dates: Dates,
    private readonly nodeName: string,
    metered: boolean,
  ) {
    const { burst, refillMs } = BUDGETS[metered ? "metered" : "usual"];
    this.#refillMs = refillMs;
    this.#budgets = { Normal: new TokenBucket(burst, refillMs), Warning: new TokenBucket(burst, refillMs) };
    api.reachability.changed.subscribe(() => {
      if (!api.reachability.isReachable) for (const series of this.#pending()) series.isLate = true;
      this.#wakeup.ring();
      this.changed.publish();
    });
  }

  record(subject: EventSubject, type: "Normal" | "Warning", reason: string, text: string): void {
    const message = oneLine(text, 1000);
    const key = keyOf({ subject, reason, message });
    const now = this.dates.stamp();
    const suffix =
      Math.floor(this.dates.dateMs(now)).toString(16) + Math.floor(this.system.random() * 2 ** 24).toString(16);
    const name = `${subject.name.slice(0, 200).replace(/[-.]+$/, "")}.${suffix}`;
    const series =
      this.#series.get(key) ??
      this.#open({ subject, type, reason, message, first: now, last: now, count: 0, sentCount: 0, name });
    series.count++;
    series.last = now;
    series.isLate ||= !this.api.reachability.isReachable;
    this.#series.set(key, series);
    this.#wakeup.ring();
    this.recorded.publish(series);
    this.changed.publish();
  }

  /** Takes over what an earlier agent could not send. */
  restore(unsent: UnsentEvent[]): void {
    for (const event of unsent) this.#series.set(keyOf(event), { ...this.#open(event), isLate: true });
  }

  /** What should outlast a power cut. Past the limit, warnings go before routine Events, and one Event counts the rest. */
  unsent(): UnsentEvent[] {
    const all = this.#pending()
      .filter(({ isLate, type, sentCount }) => isLate || (type === "Warning" && sentCount === 0))
      .map(({ repeats: _, isLate: __, ...event }) => ({
        ...event,
        message: storableMessage(event.reason, event.message),
      }));
    const rank = ({ type, subject }: UnsentEvent): number => (subject.kind === "Node" ? 2 : type === "Warning" ? 1 : 0);
    const byWorth = all.filter(({ reason }) => reason !== DROPPED.reason).sort((a, b) => rank(a) - rank(b));
    const kept = byWorth.slice(-MAX_STORED_SERIES);
    const rest = all.filter((event) => !kept.includes(event));
    const [oldest] = rest;
    if (!oldest) return kept;
    const subject = { kind: "Node", name: this.nodeName, uid: this.nodeName } as const;
    const count = rest.reduce((sum, event) => sum + event.count - event.sentCount, 0);
    const name = `${oldest.name.slice(0, 240)}0`;
    return [
      ...kept,
      { ...DROPPED, subject, name, first: oldest.first, last: (rest.at(-1) ?? oldest).last, count, sentCount: 0 },
    ];
  }

  #open(event: UnsentEvent): Series {
    return { ...event, repeats: new TokenBucket(3, 10 * this.#refillMs), isLate: false };
  }

  #pending(): Series[] {
    return [...this.#series.values()].filter((series) => series.count > series.sentCount);
  }

  async run(signal: AbortSignal): Promise<never> {
    const { clock, random } = this.system;
    const backoff = new Backoff(random, 5000, 300_000);
    for (;;) {
      const nowMs = clock.monotonicMs();
      const heldMs = ({ repeats, type }: Series): number =>
        Math.max(repeats.waitMs(nowMs), this.#budgets[type].waitMs(nowMs));
      // The heartbeat finds the way back, and its reply gives the date, without which an Event might be stamped 1970.
      const [next] = this.api.reachability.isReachable ? this.#pending().sort((a, b) => heldMs(a) - heldMs(b)) : [];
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
      next.isLate &&= next.count > count;
      next.repeats.take(nowMs);
      this.#budgets[next.type].take(nowMs);
      this.#forgetSent();
      this.changed.publish();
    }
  }

  #forgetSent(): void {
    const sent = [...this.#series].filter(([, series]) => series.count === series.sentCount);
    for (const [key] of sent.slice(0, -MAX_KEPT_SERIES)) this.#series.delete(key);
  }

  async #post(series: Series, signal: AbortSignal): Promise<void> {
    const { subject, name, type, reason, message, count } = series;
    const events = path`/api/v1/namespaces/${subject.namespace ?? "default"}/events`;
    const progress = { count, lastTimestamp: formatTime(this.dates.dateMs(series.last)) };
    const update = (): Promise<unknown> =>
      this.api.write({ method: "PATCH", path: events + path`/${name}`, patch: "merge", body: progress }, signal);
    if (series.sentCount > 0) {
      try {
        await update();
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
      firstTimestamp: formatTime(this.dates.dateMs(series.first)),
      type,
      reason,
      message,
      ...progress,
    };
    await this.api.write({ method: "POST", path: events, body }, signal).catch((error: unknown) =>
      // It arrived before its reply was lost or the power failed, and may have happened again since.
      hasStatus(error, 409) ? update() : Promise.reject(error),
    );
  }
}
