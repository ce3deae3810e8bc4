import type { Settings } from "../config/settings.ts";
import { CALL_TIMEOUT_MS } from "../kube/api.ts";
import type { Reachability } from "../kube/reachability.ts";
import { hasStatus, retryAfterMs, StatusError } from "../kube/status-error.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { hasCode, problemOf } from "../problems/problem.ts";
import { sleep, Topic, Wakeup } from "../system/async.ts";
import { Backoff, LASTING_FAILURES, TokenBucket } from "../system/backoff.ts";
import type { Pulse } from "../system/loops.ts";
import type { System } from "../system/system.ts";
import { ConnectionReplaced } from "../transport/channel.ts";
import type { Failover } from "../transport/failover.ts";
import { type LeaseRenewer, NodeChanged } from "./lease.ts";
import type { Registrar } from "./registration.ts";

export interface HeartbeatParts {
  settings: Settings;
  system: Pick<System, "clock" | "random">;
  problems: ProblemBoard;
  failover: Failover;
  reachability: Reachability;
  registrar: Registrar;
  lease: LeaseRenewer;
}

export interface Renewal {
  /** Since the renewal before. */
  gapMs: number;
  /** How many tries failed in between. */
  failures: number;
  /** Its time is before one that the Lease has held, so the node controller ignores it. */
  wentBack: boolean;
}

/** Registering and claiming the Lease take at most this many calls. */
const MAX_CALLS = 10;
/** However often it is asked for, a heartbeat comes no sooner than this after the last. */
const MIN_GAP_MS = 100;
/** The longest wait after the API server has refused a renewal. Asking more often would not help. */
const MAX_REFUSED_MS = 60_000;

/** The loop that keeps the Node alive: register if need be, renew the Lease, wait. It never gives up. */
export class Heartbeat {
  readonly renewed = new Topic<Renewal>();
  readonly #wakeup = new Wakeup();
  /** A server that refuses every credential has each new one ask for a heartbeat, which would undo the back-off. */
  readonly #earlyBeats = new TokenBucket(5, 10_000);
  readonly beatNow = this.#wakeup.ring;
  renewals = 0;
  failures = 0;
  lastRenewalMs: number | undefined;
  #isBackingOff = false;

  constructor(private readonly parts: HeartbeatParts) {}

  /** Ends the wait after a failure. A renewal that is under way, or that worked, needs no other after it. */
  retryNow(): void {
    if (this.#isBackingOff) this.beatNow();
  }

  /** Reads the Node afresh, and registers it again if it is gone. */
  readonly recheckNode = (): void => {
    this.parts.registrar.recheck();
    this.beatNow();
  };

  async run(signal: AbortSignal, pulse: Pulse): Promise<never> {
    const { settings, system, problems, failover, reachability, registrar, lease } = this.parts;
    const { clock, random } = system;
    const retries = new Backoff(random, 200, Math.min(7000, settings.heartbeatMs));
    const refusals = new Backoff(
      random,
      200,
      Math.max(settings.heartbeatMs, Math.min(MAX_REFUSED_MS, 6 * settings.heartbeatMs)),
    );
    for (let failures = 0; ; ) {
      pulse(MAX_CALLS * CALL_TIMEOUT_MS);
      const startedMs = clock.monotonicMs();
      let waitMs = settings.heartbeatMs * (1 + random() / 50);
      let askedMs = 0;
      this.#isBackingOff = false;
      try {
        const { wentBack } = await lease.renew(await registrar.ensure(signal), signal);
        failover.record("renewed");
        problems.report("heartbeat", undefined);
        const gapMs = clock.monotonicMs() - (this.lastRenewalMs ?? startedMs);
        this.lastRenewalMs = clock.monotonicMs();
        this.renewals++;
        reachability.set("reachable");
        this.renewed.publish({ gapMs, failures, wentBack });
        if (failures > 0) reachability.resumed.publish();
        failures = 0;
        retries.reset();
        refusals.reset();
      } catch (error) {
        signal.throwIfAborted();
        const routine = error instanceof ConnectionReplaced || error instanceof NodeChanged || hasStatus(error, 409);
        // A 403 that persists over many new connections is a real answer, so it no longer causes reconnects.
        const barred = hasStatus(error, 403) && error.fromApiServer && refusals.failures >= LASTING_FAILURES;
        const answered = barred || hasStatus(error, 429) || hasCode(error, "node-deleted", "node-name-mismatch");
        if (!routine || failures > 0) {
          this.failures++;
          failover.record(answered ? "answered" : "failed");
          reachability.set(
            answered && !hasCode(error, "node-name-mismatch", "forbidden") ? "reachable" : "unreachable",
          );
          problems.report("heartbeat", problemOf(error));
        }
        failures++;
        this.#isBackingOff = true;
        const refused = hasCode(error, "forbidden", "node-deleted", "node-name-mismatch", "request-refused");
        waitMs = (refused && !(error instanceof StatusError && !error.fromApiServer) ? refusals : retries).nextMs();
        askedMs = retryAfterMs(error) * (1 + random() / 10);
      }
      const leftMs = startedMs + waitMs - clock.monotonicMs();
      pulse(askedMs + Math.max(0, leftMs));
      const deafMs = Math.max(askedMs, Math.min(leftMs, this.#earlyBeats.waitMs(clock.monotonicMs())));
      if (deafMs > 0) await sleep(clock, deafMs, signal);
      const isEarly = leftMs > deafMs && (await this.#wakeup.wait(clock, leftMs - deafMs, signal));
      if (isEarly) this.#earlyBeats.take(clock.monotonicMs());
      const soonMs = startedMs + MIN_GAP_MS - clock.monotonicMs();
      if (soonMs > 0) await sleep(clock, soonMs, signal);
    }
  }
}
