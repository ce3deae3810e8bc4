import type { TrustedTime } from "../../pki/trusted-time.ts";
import { hasCode } from "../../problems/problem.ts";
import { sleep } from "../../system/async.ts";
import { TokenBucket } from "../../system/backoff.ts";
import type { Cancel, Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { ConnectionConfig } from "../access.ts";
import type { DialOptions, Network } from "../network.ts";
import { Session } from "../session.ts";
import { type DialPlan, dialAny } from "./dial.ts";
import type { Endpoints } from "./endpoints.ts";

export interface DialerParts {
  network: Network;
  clock: Clock;
  time: TrustedTime;
  endpoints: Endpoints;
  /** After a burst, one handshake may begin this often. */
  refillMs: number;
  onStep: DialOptions["onStep"];
}

export const STEP_TIMEOUT_MS = 7000;
const HANDSHAKE_BURST = 10;
/** A connection that falls silent sooner may be on a path that passes only small packets. */
const EARLY_SILENCE_MS = 60_000;
/** Then large segments get another try. */
const SMALL_SEGMENTS_MS = 3_600_000;

/** Makes every connection of one link. It paces their handshakes, and remembers what earlier dials showed of the path. */
export class Dialer {
  readonly #handshakes: TokenBucket;
  #timeouts = 0;
  #earlySilences = 0;
  #smallSegmentsUntilMs = Number.NEGATIVE_INFINITY;

  constructor(private readonly parts: DialerParts) {
    this.#handshakes = new TokenBucket(HANDSHAKE_BURST, parts.refillMs);
  }

  /** The endpoint and address of `failed` are tried last. */
  async open(config: ConnectionConfig, failed: Session | undefined, signal: AbortSignal): Promise<Session> {
    const { network, clock, time, endpoints, onStep } = this.parts;
    // Each attempt pays for itself. Waiting for the budget first keeps the first from being passed over as slow.
    const refund = await this.#pay(signal);
    refund();
    const configs = endpoints.inOrder(config, failed?.server);
    const unanswered = new Set(configs);
    const plan: DialPlan = {
      // Every third try is patient, or a link that is slower than the timeout would never connect.
      stepTimeoutMs: this.#timeouts % 3 === 2 ? 3 * STEP_TIMEOUT_MS : STEP_TIMEOUT_MS,
      smallSegments: clock.monotonicMs() < this.#smallSegmentsUntilMs,
      avoid: failed?.attempt.address,
      time,
      onStep,
      payForHandshake: (own) => this.#pay(own),
      onFailure(attempt, error): void {
        unanswered.delete(attempt.config);
        endpoints.fail(attempt.config.endpoint.server, messageOf(error));
      },
    };
    const dialled = await dialAny(network, clock, configs, plan, signal).catch((error: unknown) => {
      if (hasCode(error, "connection-timeout")) this.#timeouts++;
      throw error;
    });
    this.#timeouts = 0;
    if (dialled.attempt.smallSegments && !plan.smallSegments) this.#useSmallSegments();
    for (const passed of configs.slice(0, configs.indexOf(dialled.attempt.config))) {
      if (unanswered.has(passed)) endpoints.fail(passed.endpoint.server, "it did not answer in time");
    }
    return new Session(dialled, config, clock, time);
  }

  markFailed(session: Session, cause: "unresponsive" | "renewals-failing"): void {
    const { clock, endpoints } = this.parts;
    const isEarly = cause === "unresponsive" && clock.monotonicMs() - session.openedMs < EARLY_SILENCE_MS;
    this.#earlySilences = isEarly ? this.#earlySilences + 1 : 0;
    if (this.#earlySilences >= 2) this.#useSmallSegments();
    endpoints.fail(session.server, cause === "unresponsive" ? "it stopped answering" : "renewals kept failing");
  }

  /** Gives one handshake back to the budget. */
  readonly refund = (): void => this.#handshakes.giveBack();

  #useSmallSegments(): void {
    this.#smallSegmentsUntilMs = this.parts.clock.monotonicMs() + SMALL_SEGMENTS_MS;
  }

  /** Resolves to the refund. */
  async #pay(signal: AbortSignal): Promise<Cancel> {
    const { clock } = this.parts;
    while (!this.#handshakes.take(clock.monotonicMs())) {
      await sleep(clock, Math.ceil(this.#handshakes.waitMs(clock.monotonicMs())), signal);
    }
    return this.refund;
  }
}
