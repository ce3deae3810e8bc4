/**
 * Some paths drop large packets and send no ICMP, so that TCP connects and the TLS handshake then hangs. A connection
 * that asks for small segments gets through any such path, for about 7% more data in large transfers.
 */
import type { Clock } from "../system/clock.ts";
import { HandshakeStalled } from "./dial-errors.ts";

/** It makes packets of 576 bytes, which every IPv4 path carries. */
export const SMALL_SEGMENT_BYTES = 536;
/** Then large segments get another try. */
const REMEMBER_MS = 3_600_000;

export class SegmentSize {
  #smallUntilMs = Number.NEGATIVE_INFINITY;

  constructor(private readonly clock: Clock) {}

  /** Runs `dial`, and again with small segments if its handshake hangs. */
  async dial<T>(startSmall: boolean, dial: (small: boolean) => Promise<T>): Promise<T> {
    if (startSmall || this.clock.monotonicMs() < this.#smallUntilMs) return dial(true);
    try {
      return await dial(false);
    } catch (error) {
      if (!(error instanceof HandshakeStalled)) throw error;
      const result = await dial(true);
      this.#smallUntilMs = this.clock.monotonicMs() + REMEMBER_MS;
      return result;
    }
  }
}
