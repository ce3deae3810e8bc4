/** How much of a reply the server may have on its way: HTTP/2's flow control, or on HTTP/1.1 the kernel's buffer. */
import type { Cancel, Clock } from "../../../src/system/clock.ts";
import type { Request } from "../../../src/transport/channel.ts";
import { FIRST_WINDOW_BYTES, ReceiveWindow } from "../../../src/transport/receive-window.ts";
import type { Flow } from "./wire.ts";

/** The most in one frame, or one TLS record. None of it can be read before all of it has come. */
const FRAME_BYTES = 16 << 10;
const SOCKET_BUFFER_BYTES = 80 << 10;

export interface Stream {
  /** `wireBytes` is what it is to cost. */
  write(data: Buffer, wireBytes: number): void;
  end(arrive: () => void): void;
  /** Some of what was written waits for the window. */
  readonly isBlocked: boolean;
  close: Cancel;
}

export class StreamWindows {
  /** The size as the client knows it, and as the server does. */
  readonly #size: { client: number; server: number };
  readonly #streams = new Set<{ acknowledge(): void; pump(): void }>();
  #controller: { window: ReceiveWindow; clock: Clock } | undefined;

  private constructor(
    private readonly flow: Flow,
    bytes: number,
  ) {
    this.#size = { client: bytes, server: bytes };
  }

  static socketBuffer(flow: Flow): StreamWindows {
    return new StreamWindows(flow, SOCKET_BUFFER_BYTES);
  }

  /** limpet's own `ReceiveWindow` sets the size, as src/transport/http2-connection.ts has it do. */
  static http2(flow: Flow, clock: Clock, roundTripMs: number): StreamWindows {
    const windows = new StreamWindows(flow, FIRST_WINDOW_BYTES);
    const window = new ReceiveWindow(clock, roundTripMs, (bytes) => {
      windows.#size.client = bytes;
      flow.up.send(15, () => {
        windows.#size.server = bytes;
        for (const stream of windows.#streams) stream.pump();
      });
      for (const stream of windows.#streams) stream.acknowledge();
    });
    windows.#controller = { window, clock };
    return windows;
  }

  open(request: Request, down: (bytes: number, arrive: () => void) => void, onChunk: (chunk: Buffer) => void): Stream {
    const { window, clock } = this.#controller ?? {};
    const sentMs = clock?.monotonicMs() ?? 0;
    const unsent: { data: Buffer; wireBytes: number }[] = [];
    let ending: (() => void) | undefined;
    let outstanding = 0;
    let unacknowledged = 0;
    const acknowledge = (): void => {
      const bytes = unacknowledged;
      if (bytes < Math.min(FRAME_BYTES * 4, this.#size.client / 2)) return;
      unacknowledged = 0;
      this.flow.up.send(13, () => {
        outstanding -= bytes;
        pump();
      });
    };
    const pump = (): void => {
      for (let next = unsent[0]; next && outstanding < this.#size.server; next = unsent[0]) {
        const bytes = Math.min(next.wireBytes, FRAME_BYTES, this.#size.server / 2, this.#size.server - outstanding);
        const isLast = bytes === next.wireBytes;
        const chunk = isLast ? next.data : next.data.subarray(0, Math.ceil(bytes));
        if (isLast) unsent.shift();
        else unsent[0] = { data: next.data.subarray(chunk.length), wireBytes: next.wireBytes - Math.ceil(bytes) };
        outstanding += bytes;
        down(bytes, () => {
          unacknowledged += bytes;
          if (request.kind !== "heartbeat") window?.arrived(stream, bytes);
          acknowledge();
          onChunk(chunk);
        });
      }
      if (unsent.length > 0 || !ending) return;
      down(0, ending);
      ending = undefined;
    };
    const stream = { acknowledge, pump };
    const leave = window?.opened(stream, request);
    this.#streams.add(stream);
    return {
      write(data, wireBytes): void {
        unsent.push({ data, wireBytes });
        pump();
      },
      end(arrive): void {
        ending = (): void => {
          if (request.kind === "heartbeat") window?.heartbeatTook((clock?.monotonicMs() ?? 0) - sentMs);
          arrive();
        };
        pump();
      },
      get isBlocked(): boolean {
        return unsent.length > 0;
      },
      close: (): void => {
        unsent.length = 0;
        leave?.();
        this.#streams.delete(stream);
      },
    };
  }
}
