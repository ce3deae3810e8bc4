import { hasCode, type ProblemError } from "../problems/problem.ts";
import { type Backoff, handshakeBackoff } from "../system/backoff.ts";
import type { System } from "../system/system.ts";
import { anonymous, type Endpoint } from "../transport/access.ts";
import { DATE_REQUEST } from "../transport/clock-diagnosis.ts";
import type { Link } from "../transport/link.ts";

const TIMEOUT_MS = 15_000;
const ANSWERED_MS = 3_600_000;

/**
 * Asks the verified server for the date, anonymously. That is for when the credential looks expired, and so may not be
 * sent.
 */
export class TimeCheck {
  /** Set while a clock that the kernel calls synchronised is so far off that the server cannot be verified. */
  wrongClock: ProblemError | undefined;
  #nextMs = Number.NEGATIVE_INFINITY;
  readonly #backoff: Backoff;

  constructor(
    private readonly link: Pick<Link, "tryOut">,
    private readonly system: Pick<System, "clock" | "random">,
    metered: boolean | undefined,
  ) {
    this.#backoff = handshakeBackoff(system.random, metered);
  }

  async run(endpoint: Endpoint, signal: AbortSignal): Promise<void> {
    const { clock } = this.system;
    if (clock.monotonicMs() < this.#nextMs) return;
    try {
      await this.link.tryOut(anonymous(endpoint), TIMEOUT_MS, signal, (session, own) =>
        session.send(DATE_REQUEST, own),
      );
      this.reset();
      this.#nextMs = clock.monotonicMs() + ANSWERED_MS;
    } catch (error) {
      signal.throwIfAborted();
      this.wrongClock = hasCode(error, "clock-wrong") ? error : undefined;
      this.#nextMs = clock.monotonicMs() + this.#backoff.nextMs();
    }
  }

  reset(): void {
    this.wrongClock = undefined;
    this.#nextMs = Number.NEGATIVE_INFINITY;
    this.#backoff.reset();
  }
}
