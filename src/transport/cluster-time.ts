import type { Clock } from "../system/clock.ts";

/** A Date header and the uptime each count whole seconds, and a reply takes a while. */
const TOLERANCE_MS = 5000;

/**
 * The date as the API server has it, learnt from the Date header of verified replies. The server's clock is the one
 * that decides whether a credential has expired. It is never used for TLS verification.
 */
export class ClusterTime {
  /** The server's date at an uptime of zero. Unlike an offset from the wall clock, it survives a step. */
  #bootMs: number | undefined;

  constructor(private readonly clock: Clock) {}

  observe(dateHeader: string | undefined, roundTripMs: number): void {
    const dateMs = Date.parse(dateHeader ?? "");
    const precise = roundTripMs <= TOLERANCE_MS - 2000;
    if (dateMs > 0 && (precise || this.#bootMs === undefined)) this.#bootMs = dateMs - this.clock.uptimeMs();
  }

  /** How far the device's clock is ahead of the server's. 0 within the tolerance, `undefined` until a reply has come. */
  skewMs(): number | undefined {
    if (this.#bootMs === undefined) return undefined;
    const skewMs = this.clock.wallMs() - this.clock.uptimeMs() - this.#bootMs;
    return Math.abs(skewMs) > TOLERANCE_MS ? skewMs : 0;
  }

  readonly nowMs = (): number => this.clock.wallMs() - (this.skewMs() ?? 0);
}
