import { Slots } from "../system/async.ts";
import type { Cancel } from "../system/clock.ts";
import type { Request } from "./channel.ts";

/** Keeps watches from starving calls, and both from starving the heartbeat, which never queues. */
export class StreamLimits {
  readonly #slots: Record<"call" | "watch", Slots>;

  constructor(calls: number, watches: number) {
    this.#slots = { call: new Slots(calls), watch: new Slots(watches) };
  }

  /** Divides the streams that an HTTP/2 server allows. Past them, a request would queue unseen while PING succeeds. */
  static sharing(streams: number): StreamLimits {
    const calls = Math.max(1, Math.min(8, Math.floor(streams / 2) - 1));
    return new StreamLimits(calls, Math.max(1, streams - calls - 1));
  }

  async take(request: Request, signal: AbortSignal): Promise<Cancel> {
    signal.throwIfAborted();
    return request.kind === "heartbeat" ? (): void => {} : this.#slots[request.kind].take(signal);
  }
}
