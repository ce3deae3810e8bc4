/**
 * How much of a reply may be on its way: HTTP/2's flow control, or on HTTP/1.1 TCP's window. limpet's own
 * `ReceiveWindow` sets the size, as it does for the real connections.
 */
import type { Cancel, Clock } from "../../../src/system/clock.ts";
import type { Request } from "../../../src/transport/channel.ts";
import { ReceiveWindow } from "../../../src/transport/receive-window.ts";
import type { Flow } from "./wire.ts";

/** The most in one frame. None of it can be read before all of it has come. */
const FRAME_BYTES = 16 << 10;
/** On HTTP/1.1, what waits for the window waits in the server's kernel, up to this much. */
const SOCKET_BUFFER_BYTES = 80 << 10;

export interface Stream {
  began(): void;
  /** `wireBytes` is what it is to cost. */
  write(data: Buffer, wireBytes: number): void;
  end(arrive: () => void): void;
  /** The server still waits to write some of it. */
  isBlocked(): boolean;
  close: Cancel;
}

export class StreamWindows {
  readonly #window: ReceiveWindow;
  readonly #acknowledgers = new Set<() => void>();

  constructor(
    clock: Clock,
    roundTripMs: number,
    private readonly protocol: "h2" | "http/1.1",
  ) {
    this.#window = new ReceiveWindow(clock, roundTripMs, () => {
      for (const acknowledge of this.#acknowledgers) acknowledge();
    });
  }

  readonly makeRoom = (): Cancel => this.#window.makeRoom();

  open(
    flow: Flow,
    request: Request,
    down: (bytes: number, arrive: () => void) => void,
    onChunk: (chunk: Buffer) => void,
  ): Stream {
    const reply = this.#window.follow(request);
    const unsent: { data: Buffer; wireBytes: number }[] = [];
    let ending: (() => void) | undefined;
    /** As the server knows them. */
    let [windowBytes, outstanding] = [this.#window.bytes, 0];
    let unacknowledged = 0;
    const acknowledge = (): void => {
      const [bytes, size] = [unacknowledged, this.#window.bytes];
      if (unsent.length === 0 && bytes === 0) return;
      unacknowledged = 0;
      flow.up.send(13, () => {
        [windowBytes, outstanding] = [size, outstanding - bytes];
        pump();
      });
    };
    const pump = (): void => {
      for (let next = unsent[0]; next && outstanding < windowBytes; next = unsent[0]) {
        const bytes = Math.min(next.wireBytes, FRAME_BYTES, windowBytes >> 1, windowBytes - outstanding);
        const isLast = bytes === next.wireBytes;
        const chunk = isLast ? next.data : next.data.subarray(0, bytes);
        if (isLast) unsent.shift();
        else unsent[0] = { data: next.data.subarray(bytes), wireBytes: next.wireBytes - bytes };
        outstanding += bytes;
        down(bytes, () => {
          unacknowledged += bytes;
          reply.arrived(bytes);
          if (unacknowledged >= Math.min(windowBytes, this.#window.bytes) >> 1) acknowledge();
          onChunk(chunk);
        });
      }
      if (unsent.length > 0 || !ending) return;
      down(0, ending);
      ending = undefined;
    };
    this.#acknowledgers.add(acknowledge);
    return {
      began: reply.began,
      write(data, wireBytes): void {
        unsent.push({ data, wireBytes });
        pump();
      },
      end(arrive): void {
        ending = arrive;
        pump();
      },
      isBlocked: () =>
        unsent.reduce((sum, { wireBytes }) => sum + wireBytes, 0) > (this.protocol === "h2" ? 0 : SOCKET_BUFFER_BYTES),
      close: (): void => {
        unsent.length = 0;
        reply.close();
        this.#acknowledgers.delete(acknowledge);
      },
    };
  }
}
