import { hasCode, ProblemError } from "../problems/problem.ts";
import { onAbort, scoped, settlesWithin } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { formatDuration } from "../values/duration.ts";
import { buffered, type Channel, type Request, type Response } from "./channel.ts";
import type { Link } from "./link.ts";
import { isWorthReplacing } from "./link-state.ts";
import type { Session } from "./session.ts";

const RENEWAL_TIMEOUT_MS = 10_000;
/** A renewal gets that time twice if this much arrives meanwhile, since its reply may be queued behind it. */
const BUSY_LINK_BYTES = 2048;
const MIN_MARGIN_MS = 1100;
/** HTTP/2 waits its margin twice, for the reply and then for PING. HTTP/1.1 pays a dial each time its one runs out. */
const MAX_MARGIN_MS = { h2: 6000, "http/1.1": 9500 };
/** The longest that the old connection is given to come back from a stall that the new one met too. */
const MAX_STALL_GRACE_MS = 4000;

type Suspicion = "unresponsive" | "renewals-failing";
type Outcome = { response: Response } | { error: unknown };

/** Whether the reply shows a path to a server that works. Only then is its connection worth keeping. */
function isSound(outcome: Outcome): boolean {
  return "response" in outcome && outcome.response.status < 500 && ![401, 403].includes(outcome.response.status);
}

/**
 * The heartbeat's channel. It is what notices a dead connection: a late request is followed by a PING, an unanswered
 * PING by the same request on a new connection, and whichever connection answers first is the one that stays.
 */
export class Failover implements Channel {
  /** The last two round trips. The shorter sets the margin, so one stall does not slow the next detection. */
  #roundTripsMs: number[] = [];

  constructor(
    private readonly link: Link,
    private readonly clock: Clock,
  ) {}

  get roundTripMs(): number {
    return this.#roundTripsMs.length > 0 ? Math.min(...this.#roundTripsMs) : 0;
  }

  /** The caller tells how each renewal ended. `answered` is a refusal by a server that works, such as a 429. */
  record(renewal: "renewed" | "answered" | "failed"): void {
    this.link.report({ type: "heartbeat", failed: renewal === "failed" });
  }

  send(request: Request, signal: AbortSignal): Promise<Response> {
    this.link.report({ type: "heartbeat-due" });
    return this.link.sendWith(async (session) => {
      const receivedBefore = session.receivedBytes();
      const outcome = await scoped(signal, (race) => this.#race(session, { ...request, kind: "heartbeat" }, race));
      const wasSilent = "error" in outcome && session.receivedBytes() === receivedBefore;
      if (session === this.link.current) this.link.report({ type: "exchanged", wasSilent });
      if ("error" in outcome) throw outcome.error;
      return outcome.response;
    }, signal);
  }

  async #race(old: Session, request: Request, signal: AbortSignal): Promise<Outcome> {
    const sentMs = this.clock.monotonicMs();
    const onOld = this.#attempt(old, request, signal);
    const cause = await this.#suspect(old, onOld);
    if (!cause) return onOld;
    if (old === this.link.current) this.link.report({ type: "suspected", cause });
    onAbort(signal, () => this.link.report({ type: "cleared" }));
    const onNew = this.#replace(old, onOld, request, cause, sentMs, signal);
    const first = await Promise.race([onOld, onNew]);
    if (isSound(first)) return first;
    const second = (await Promise.all([onOld, onNew])).find((outcome) => outcome !== first) ?? first;
    return "response" in second ? second : first;
  }

  /** Resolves to the reason for trying a new connection, or to `undefined` once the request on the old one is over. */
  async #suspect(old: Session, onOld: Promise<Outcome>): Promise<Suspicion | undefined> {
    if (isWorthReplacing(this.link.state, this.clock.monotonicMs())) return "renewals-failing";
    const marginMs = this.#marginMs(old);
    // Without PING, the request's own silence has to tell.
    if (!old.connection.ping) return (await this.#settlesWhileHeard(old, onOld, marginMs)) ? undefined : "unresponsive";
    if (await settlesWithin(this.clock, marginMs, onOld)) return undefined;
    if (!(await this.#settlesWhileHeard(old, Promise.race([onOld, old.connection.ping()]), marginMs)))
      return "unresponsive";
    // A server that answers only PING is worth waiting for if there is no other.
    const isStuck = this.link.endpoints.areSeveral && !(await this.#settlesWhileHeard(old, onOld, 2 * marginMs));
    return isStuck ? "unresponsive" : undefined;
  }

  #marginMs(session: Session): number {
    const roundTripMs = this.#roundTripsMs.length > 0 ? this.roundTripMs : session.dialMs / 2;
    return Math.min(MAX_MARGIN_MS[session.connection.protocol], MIN_MARGIN_MS + 1.5 * roundTripMs);
  }

  /** While bytes keep coming, the answer may only be queued behind them. False once nothing has come for `silenceMs`. */
  async #settlesWhileHeard(session: Session, answer: Promise<unknown>, silenceMs: number): Promise<boolean> {
    for (;;) {
      const before = this.link.receivedBytes(session);
      if (await settlesWithin(this.clock, silenceMs, answer)) return true;
      if (this.link.receivedBytes(session) <= before) return false;
    }
  }

  async #replace(
    old: Session,
    onOld: Promise<Outcome>,
    request: Request,
    cause: Suspicion,
    sentMs: number,
    signal: AbortSignal,
  ): Promise<Outcome> {
    const receivedBefore = old.receivedBytes();
    let fresh: Session;
    try {
      fresh = await this.link.open(old.config, signal, old);
    } catch (error) {
      return { error };
    }
    // A dial that was held up too means that the link stalled, not that the flow died. TCP retries on a doubling
    // timer, so the old connection may be a little later to notice that the stall is over.
    if (cause === "unresponsive" && fresh.dialMs > 1.5 * old.dialMs + 900) {
      await settlesWithin(this.clock, Math.min(MAX_STALL_GRACE_MS, this.clock.monotonicMs() - sentMs), onOld);
    }
    if (cause === "unresponsive" && old.receivedBytes() !== receivedBefore) {
      await this.#settlesWhileHeard(old, onOld, this.#marginMs(old));
    }
    const outcome = await this.#attempt(fresh, request, signal);
    const wasUnsent = "error" in outcome && hasCode(outcome.error, "credential-expired");
    if (!isSound(outcome) && !signal.aborted && !wasUnsent)
      this.link.endpoints.fail(fresh.server, "it failed a heartbeat");
    const stillWanted = !signal.aborted && (this.link.current ?? old) === old;
    if (isSound(outcome) && stillWanted) this.link.install(fresh, cause);
    else fresh.close();
    return outcome;
  }

  async #attempt(session: Session, request: Request, signal: AbortSignal): Promise<Outcome> {
    const sentMs = this.clock.monotonicMs();
    const receivedBefore = this.link.receivedBytes(session);
    try {
      const response = await scoped(signal, async (own, abort) => {
        const giveUp = (): void => {
          const waited = formatDuration(this.clock.monotonicMs() - sentMs);
          abort(
            new ProblemError("connection-timeout", `${session.server.host} did not answer a heartbeat in ${waited}`),
          );
        };
        const timers = [
          this.clock.after(
            RENEWAL_TIMEOUT_MS,
            () => this.link.receivedBytes(session) - receivedBefore >= BUSY_LINK_BYTES || giveUp(),
          ),
          this.clock.after(2 * RENEWAL_TIMEOUT_MS, giveUp),
        ];
        for (const cancel of timers) onAbort(own, cancel);
        return buffered(await session.send(request, own));
      });
      this.#roundTripsMs = [this.clock.monotonicMs() - sentMs, ...this.#roundTripsMs].slice(0, 2);
      return { response };
    } catch (error) {
      return { error };
    }
  }
}
