import { type Problem, problem } from "../problems/problem.ts";
import { Topic } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { BUILT_MS } from "../system/version.ts";
import { formatDuration } from "../values/duration.ts";
import { formatTime } from "../values/time.ts";
import { isWithin, type Validity } from "./validity.ts";

/** A Date header and the uptime each count whole seconds, and a reply takes a while. */
const TOLERANCE_MS = 5000;
const PRECISE_ROUND_TRIP_MS = 3000;
/** A server's date is confirmed once its replies have kept step with the uptime for this long. */
const CONFIRM_AFTER_MS = 10_000;
const CONFIRM_TOLERANCE_MS = 60_000;
const SKEW_WARNING_MS = 30_000;
const SKEW_WRONG_MS = 30 * 86_400_000;

export function describeSkew(wallMs: number, skewMs: number): string {
  const side = skewMs > 0 ? "ahead of" : "behind";
  return `this device's clock says ${formatTime(wallMs)}, ${formatDuration(skewMs)} ${side} the API server's`;
}

/**
 * All that limpet believes about the date, on a device whose own clock may be decades off.
 *
 * - `nowMs` is the best guess: the API server's date, from the Date header of its replies. Expiry, renewal and every
 *   timestamp use it. It never decides whether a server is trusted.
 * - `floorMs` is a date that has certainly passed.
 * - Certificates are judged by the device's clock if that is believed, and otherwise must only outlast the floor.
 */
export class TrustedTime {
  /** Published when a verified server has given a date within its own certificate's. */
  readonly heard = new Topic<{ confirmed: boolean }>();
  /** When the node's own certificate was issued. */
  #issuedMs = 0;
  /** The API server's last confirmed date. It follows the server both ways, so a wrong one does not last. */
  #confirmedMs: number;
  /** The server's date at an uptime of zero. Unlike an offset from the wall clock, it survives a step. */
  #boot: { atMs: number; verified: boolean } | undefined;
  /** The run of replies whose dates agree with each other. */
  #streak: { bootMs: number; sinceUptimeMs: number } | undefined;
  #serverValidity: Validity | undefined;

  constructor(
    private readonly clock: Clock,
    /** The date that was last confirmed, before this start. */
    storedMs = 0,
    private readonly builtMs: number = BUILT_MS,
  ) {
    this.#confirmedMs = storedMs;
  }

  get confirmedMs(): number {
    return this.#confirmedMs;
  }

  readonly nowMs = (): number => this.clock.wallMs() - (this.skewMs() ?? 0);

  /** Until this is true, `nowMs` may be decades off, so nothing that cannot be undone should depend on it. */
  readonly isDateKnown = (): boolean => this.#boot !== undefined || this.believedClockMs() !== undefined;

  /** How far the device's clock is ahead of the server's. 0 within the tolerance, `undefined` until a reply has come. */
  skewMs(): number | undefined {
    if (!this.#boot) return undefined;
    const skewMs = this.clock.wallMs() - this.clock.uptimeMs() - this.#boot.atMs;
    return Math.abs(skewMs) > TOLERANCE_MS ? skewMs : 0;
  }

  floorMs(): number {
    return Math.max(this.builtMs, this.#issuedMs, this.#confirmedMs);
  }

  /** The device's clock, if a time service keeps it and it is not before the floor. */
  believedClockMs(): number | undefined {
    const wallMs = this.clock.wallMs();
    return wallMs >= this.floorMs() && this.clock.isSynchronised() ? wallMs : undefined;
  }

  /** The start date of the node's own certificate has passed, or the cluster could not have issued it. */
  noteIssued(notBeforeMs: number): void {
    this.#issuedMs = notBeforeMs;
  }

  /** Takes the Date header of a reply. `validity` is of the server's certificates, if they were verified. */
  observe(dateHeader: string | undefined, roundTripMs: number, validity: Validity | undefined): void {
    const dateMs = Date.parse(dateHeader ?? "");
    this.#serverValidity = validity;
    if (!(dateMs > 0)) return;
    const uptimeMs = this.clock.uptimeMs();
    const bootMs = dateMs - uptimeMs;
    const verified = validity !== undefined;
    const isBetter = !this.#boot || (verified && !this.#boot.verified);
    const isTaken = isBetter || roundTripMs <= PRECISE_ROUND_TRIP_MS;
    if (isTaken) this.#boot = { atMs: bootMs, verified };
    if (!validity) return;
    if (!this.#streak || Math.abs(bootMs - this.#streak.bootMs) > CONFIRM_TOLERANCE_MS) {
      // To believe a date past the end of the server's own certificate would lock the device out of that server.
      this.#streak = isWithin(validity, dateMs) ? { bootMs, sinceUptimeMs: uptimeMs } : undefined;
    }
    if (!this.#streak) return;
    const confirmed = uptimeMs - this.#streak.sinceUptimeMs >= CONFIRM_AFTER_MS;
    // Of two dates that are both believed, only the earlier has certainly passed.
    if (confirmed) this.#confirmedMs = Math.min(dateMs, this.believedClockMs() ?? dateMs);
    this.heard.publish({ confirmed });
  }

  /** What is wrong with the device's clock. `credentialEndMs` is when the credential in use expires. */
  problem(credentialEndMs = Number.POSITIVE_INFINITY): Problem | undefined {
    const [wallMs, skewMs] = [this.clock.wallMs(), this.skewMs() ?? 0];
    const validity = this.#serverValidity;
    const failsServer = validity !== undefined && this.believedClockMs() === undefined && !isWithin(validity, wallMs);
    if (Math.abs(skewMs) >= SKEW_WARNING_MS) {
      const isWrong = failsServer || wallMs >= credentialEndMs || Math.abs(skewMs) > SKEW_WRONG_MS;
      return problem(isWrong ? "clock-wrong" : "clock-skew", describeSkew(wallMs, skewMs));
    }
    if (!failsServer) return undefined;
    const dates = `from ${formatTime(validity.fromMs)} to ${formatTime(validity.untilMs)}`;
    return problem(
      "clock-wrong",
      `the API server's certificate is valid ${dates}, and this device's clock is outside those dates`,
      "If the clock is right, renew that certificate. Otherwise set the clock: timedatectl set-ntp true",
    );
  }
}
