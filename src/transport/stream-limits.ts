import { Slots } from "../system/async.ts";
import type { Cancel } from "../system/clock.ts";
import type { Request } from "./channel.ts";

/** Gives each kind of request places of its own, so that none starves another. The heartbeat never queues. */
export class StreamLimits {
  readonly #slots: Record<Exclude<Request["kind"], "heartbeat">, Slots>;

  private constructor(calls: number, watches: number, objectWatches: number) {
    this.#slots = { call: new Slots(calls), watch: new Slots(watches), "object-watch": new Slots(objectWatches) };
  }

  /**
   * Divides the streams that an HTTP/2 server allows. Past them, a request would queue unseen while PING succeeds.
   * Object watches can be done without, so they get only what is left beyond a share that no set of features fills.
   */
  static sharing(streams: number): StreamLimits {
    const calls = Math.max(1, Math.min(8, Math.floor(streams / 4)));
    const rest = Math.max(1, streams - calls - 1);
    const watches = Math.min(rest, 16);
    return new StreamLimits(calls, watches, rest - watches);
  }

  /** On HTTP/1.1 each place is a socket, and each watch brings its own. */
  static forPool(): StreamLimits {
    return new StreamLimits(3, Number.POSITIVE_INFINITY, 64);
  }

  async take(request: Request, signal: AbortSignal): Promise<Cancel> {
    signal.throwIfAborted();
    return request.kind === "heartbeat" ? (): void => {} : this.#slots[request.kind].take(signal);
  }
}
