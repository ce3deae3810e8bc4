import type { Settings } from "../config/settings.ts";
import { CALL_TIMEOUT_MS } from "../kube/api.ts";
import type { Reachability } from "../kube/reachability.ts";
import { hasStatus, retryAfterMs, StatusError } from "../kube/status-error.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { hasCode, type Problem, problemOf } from "../problems/problem.ts";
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

export interface LeaseRenewal {
  /** Since the renewal before. */
  gapMs: number;
  /** How many tries failed in between. */
  failures: number;
  /** Its time is before one that the Lease has held, so the node controller ignores it. */
  wentBack: boolean;
}

interface Pause {
  /** From the start of one renewal to the start of the next. */
  periodMs: number;
  /** What the server asked for, counted from its answer. */
  retryAfterMs: number;
}

/** Registering and claiming the Lease take at most this many calls. */
const MAX_CALLS = 10;
/** However often it is asked for, a heartbeat comes no sooner than this after the last. */
const MIN_GAP_MS = 100;
/** The longest wait after the API server has refused a renewal. Asking more often would not help. */
const MAX_REFUSED_MS = 60_000;

/** The loop that keeps the Node alive: register if need be, renew the Lease, wait. It never gives up. */
export class Heartbeat {
  readonly renewed = new Topic<LeaseRenewal>();
  readonly failed = new Topic<Problem>();
  readonly #wakeup = new Wakeup();
  /** A server that refuses every credential has each new one ask for a heartbeat, which would undo the back-off. */
  readonly #earlyBeats = new TokenBucket(5, 10_000);
  readonly beatNow = this.#wakeup.ring;
  renewals = 0;
  failures = 0;
  lastRenewalMs: number | undefined;
  #failuresInARow = 0;
  #isBackingOff = false;
  readonly #retries: Backoff;
  readonly #refusals: Backoff;

  constructor(private readonly parts: HeartbeatParts) {
    const { heartbeatMs } = parts.settings;
    const { random } = parts.system;
    this.#retries = new Backoff(random, 200, Math.min(7000, heartbeatMs));
    this.#refusals = new Backoff(random, 200, Math.max(heartbeatMs, Math.min(MAX_REFUSED_MS, 6 * heartbeatMs)));
  }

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
    const { settings, system, registrar, lease } = this.parts;
    const { clock, random } = system;
    for (;;) {
      pulse(MAX_CALLS * CALL_TIMEOUT_MS);
      const startedMs = clock.monotonicMs();
      let pause: Pause = { periodMs: settings.heartbeatMs * (1 + random() / 50), retryAfterMs: 0 };
      this.#isBackingOff = false;
      try {
        const { wentBack } = await lease.renew(await registrar.ensure(signal), signal);
        this.#succeeded(startedMs, wentBack);
      } catch (error) {
        signal.throwIfAborted();
        pause = this.#failed(error);
      }
      await this.#wait(startedMs, pause, pulse, signal);
    }
  }

  #succeeded(startedMs: number, wentBack: boolean): void {
    const { system, problems, failover, reachability } = this.parts;
    const failures = this.#failuresInARow;
    failover.record("renewed");
    problems.report("heartbeat", undefined);
    const gapMs = system.clock.monotonicMs() - (this.lastRenewalMs ?? startedMs);
    this.lastRenewalMs = system.clock.monotonicMs();
    this.renewals++;
    reachability.set("reachable");
    this.renewed.publish({ gapMs, failures, wentBack });
    if (failures > 0) reachability.resumed.publish();
    this.#failuresInARow = 0;
    this.#retries.reset();
    this.#refusals.reset();
  }

  #failed(error: unknown): Pause {
    const { system, problems, failover, reachability } = this.parts;
    const isRoutine = error instanceof ConnectionReplaced || error instanceof NodeChanged || hasStatus(error, 409);
    // A 403 that persists over many new connections is a real answer, so it no longer causes reconnects.
    const isBarred = hasStatus(error, 403) && error.fromApiServer && this.#refusals.failures >= LASTING_FAILURES;
    const wasAnswered = isBarred || hasStatus(error, 429) || hasCode(error, "node-deleted", "node-name-mismatch");
    if (!isRoutine || this.#failuresInARow > 0) {
      this.failures++;
      failover.record(wasAnswered ? "answered" : "failed");
      const isReachable = wasAnswered && !hasCode(error, "node-name-mismatch", "forbidden");
      reachability.set(isReachable ? "reachable" : "unreachable");
      problems.report("heartbeat", problemOf(error));
      this.failed.publish(problemOf(error));
    }
    this.#failuresInARow++;
    this.#isBackingOff = true;
    const isFromBalancer = error instanceof StatusError && !error.fromApiServer;
    const isRefusal = hasCode(error, "forbidden", "node-deleted", "node-name-mismatch", "request-refused");
    return {
      periodMs: (isRefusal && !isFromBalancer ? this.#refusals : this.#retries).nextMs(),
      retryAfterMs: retryAfterMs(error) * (1 + system.random() / 10),
    };
  }

  /** `beatNow` ends the wait, but not within Retry-After, nor while early heartbeats are used up. */
  async #wait(startedMs: number, pause: Pause, pulse: Pulse, signal: AbortSignal): Promise<void> {
    const { clock } = this.parts.system;
    const leftMs = startedMs + pause.periodMs - clock.monotonicMs();
    pulse(pause.retryAfterMs + Math.max(0, leftMs));
    const leastMs = Math.max(pause.retryAfterMs, Math.min(leftMs, this.#earlyBeats.waitMs(clock.monotonicMs())));
    if (leastMs > 0) await sleep(clock, leastMs, signal);
    const isEarly = leftMs > leastMs && (await this.#wakeup.wait(clock, leftMs - leastMs, signal));
    if (isEarly) this.#earlyBeats.take(clock.monotonicMs());
    const tooSoonMs = startedMs + MIN_GAP_MS - clock.monotonicMs();
    if (tooSoonMs > 0) await sleep(clock, tooSoonMs, signal);
  }
}
