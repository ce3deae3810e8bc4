import { Slots } from "../system/async.ts";
import type { Cancel } from "../system/clock.ts";
import type { Request } from "./channel.ts";

type Limits = Record<Exclude<Request["kind"], "heartbeat">, number>;

/** Of the Node, of pods, of a client and a serving certificate's request, and the gateway's stream. */
const OWN_WATCHES = 5;

/** Gives each kind of request places of its own, so that none starves another. The heartbeat never queues. */
export class StreamLimits {
  readonly #slots: Record<keyof Limits, Slots>;

  private constructor(limits: Limits) {
    this.#slots = {
      call: new Slots(limits.call),
      watch: new Slots(limits.watch),
      "object-watch": new Slots(limits["object-watch"]),
    };
  }

  /** Divides the streams that an HTTP/2 server allows. Past them, a request would queue unseen while PING succeeds. */
  static sharing(streams: number): StreamLimits {
    const call = Math.max(1, Math.min(8, Math.floor(streams / 2) - 1));
    const watch = Math.max(1, Math.min(OWN_WATCHES, streams - call - 1));
    return new StreamLimits({ call, watch, "object-watch": Math.max(0, streams - call - watch - 1) });
  }

  /** On HTTP/1.1 each place is a socket. */
  static forPool(): StreamLimits {
    return new StreamLimits({ call: 3, watch: OWN_WATCHES, "object-watch": 64 });
  }

  async take(request: Request, signal: AbortSignal): Promise<Cancel> {
    signal.throwIfAborted();
    return request.kind === "heartbeat" ? (): void => {} : this.#slots[request.kind].take(signal);
  }
}
