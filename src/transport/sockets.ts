import { connect, isIPv6, type NetConnectOpts, type Socket } from "node:net";
import type { Clock } from "../system/clock.ts";
import type { Libc, TcpTuning } from "../system/libc.ts";
import type { Traffic } from "./network.ts";
import { SMALL_SEGMENT_BYTES } from "./segment-size.ts";

/** TCP's header with its timestamp option, and IP's. */
const HEADER_BYTES = { ipv4: 52, ipv6: 72 };
/** The runtime tells nothing of a socket that it did not connect itself, so the kernel is asked this often. */
const CONNECTED_POLL_MS = 20;

interface Meter {
  fd: number | undefined;
  headerBytes: number;
  sentBytes: number;
  receivedBytes: number;
  /** What it had cost when it was ready for requests. Until then, all of its cost is its handshake's. */
  handshakeBytes?: number;
}

const handshakeCost = (meter: Meter): number => meter.handshakeBytes ?? meter.sentBytes + meter.receivedBytes;

/** Its window is left alone: it has no queue, and its segments are larger than a small window. */
export const isLoopback = (address: string): boolean => address === "::1" || address.startsWith("127.");

/** The descriptor is not public API. Without it, traffic is counted without headers. */
function descriptorOf(socket: Socket): number | undefined {
  const fd: unknown = Reflect.get(socket, "_handle")?.fd;
  return typeof fd === "number" && fd >= 0 ? fd : undefined;
}

/** A reset frees the descriptor even when the send buffer is full; only `destroy` stops a connect in progress. */
export function resetSocket(socket: Socket): void {
  if (socket.destroyed) return;
  try {
    if (!socket.connecting) socket.resetAndDestroy();
  } catch {
    // The peer closed it first.
  }
  socket.destroy();
}

/** Opens every socket to the API server, knows each from its first instant, and counts what they cost. */
export class Sockets {
  readonly #open = new Map<Socket, Meter>();
  #sentBytes = 0;
  #receivedBytes = 0;
  #handshakeBytes = 0;

  constructor(
    private readonly clock: Clock,
    private readonly libc: Libc | undefined,
  ) {}

  /** Bun cannot set options before it connects, so a socket that needs some is connected through libc. */
  open(address: string, port: number, tuning: TcpTuning): Socket {
    const windowBytes = isLoopback(address) ? undefined : tuning.windowBytes;
    const isTuned = windowBytes || tuning.maxSegmentBytes;
    const fd = isTuned ? this.libc?.connectTuned(address, port, { ...tuning, windowBytes }) : undefined;
    // Bun's `connect` takes a descriptor, which Node's types lack.
    const socket = connect({
      ...(fd === undefined ? { host: address, port } : { fd }),
      noDelay: true,
    } as NetConnectOpts);
    if (fd !== undefined) this.#tellWhenConnected(socket, fd);
    const headerBytes = isIPv6(address) ? HEADER_BYTES.ipv6 : HEADER_BYTES.ipv4;
    // Until the kernel can be asked, a dial has cost its SYN.
    const meter: Meter = { fd: undefined, headerBytes, sentBytes: headerBytes, receivedBytes: 0 };
    this.#open.set(socket, meter);
    socket.once("connect", () => {
      meter.fd = descriptorOf(socket);
    });
    socket.on("error", () => {});
    socket.once("close", () => this.#forget(socket));
    return socket;
  }

  forceClose(socket: Socket): void {
    this.#forget(socket);
    resetSocket(socket);
  }

  /** A reply's headers and body come as two segments, and after a quiet spell Linux acknowledges each at once. */
  delayAck(socket: Socket): void {
    const fd = this.#descriptor(socket);
    if (fd !== undefined) this.libc?.delayAck(fd);
  }

  clampWindow(socket: Socket, bytes: number): void {
    const fd = this.#descriptor(socket);
    if (fd !== undefined && !isLoopback(socket.remoteAddress ?? "")) this.libc?.clampWindow(fd, bytes);
  }

  /** Marks the end of its handshakes. */
  established(socket: Socket): void {
    const meter = this.#open.get(socket);
    if (!meter) return;
    this.#read(socket, meter);
    meter.handshakeBytes = meter.sentBytes + meter.receivedBytes;
  }

  /** Gives a count of the data that has arrived on it, be that half a TLS record or segments behind a lost one. */
  arrivals(socket: Socket): () => number {
    let bytes = 0;
    return (): number => {
      const fd = this.#descriptor(socket);
      const counted = fd === undefined ? undefined : this.libc?.tcpCounters(fd);
      const now = counted ? counted.receivedBytes + counted.outOfOrderSegments * SMALL_SEGMENT_BYTES : socket.bytesRead;
      bytes = Math.max(bytes, now || 0);
      return bytes;
    };
  }

  /** Takes the kernel's present count of every socket. */
  read(): void {
    for (const [socket, meter] of this.#open) this.#read(socket, meter);
  }

  traffic(): Traffic {
    this.read();
    const total = {
      sentBytes: this.#sentBytes,
      receivedBytes: this.#receivedBytes,
      handshakeBytes: this.#handshakeBytes,
      openSockets: this.#open.size,
    };
    for (const meter of this.#open.values()) {
      total.sentBytes += meter.sentBytes;
      total.receivedBytes += meter.receivedBytes;
      total.handshakeBytes += handshakeCost(meter);
    }
    return total;
  }

  #descriptor(socket: Socket): number | undefined {
    return socket.destroyed ? undefined : this.#open.get(socket)?.fd;
  }

  #tellWhenConnected(socket: Socket, fd: number): void {
    this.clock.after(CONNECTED_POLL_MS, () => {
      if (socket.destroyed) return;
      if (this.libc?.tcpCounters(fd)?.isEstablished) socket.setNoDelay(true).emit("connect");
      else this.#tellWhenConnected(socket, fd);
    });
  }

  #read(socket: Socket, meter: Meter): void {
    const counted = meter.fd !== undefined && !socket.destroyed ? this.libc?.tcpCounters(meter.fd) : undefined;
    const sent = counted ? counted.sentBytes + counted.sentSegments * meter.headerBytes : socket.bytesWritten;
    const received = counted ? counted.receivedBytes + counted.receivedSegments * meter.headerBytes : socket.bytesRead;
    meter.sentBytes = Math.max(meter.sentBytes, sent || 0);
    meter.receivedBytes = Math.max(meter.receivedBytes, received || 0);
  }

  #forget(socket: Socket): void {
    const meter = this.#open.get(socket);
    if (!meter) return;
    this.#read(socket, meter);
    this.#sentBytes += meter.sentBytes;
    this.#receivedBytes += meter.receivedBytes;
    this.#handshakeBytes += handshakeCost(meter);
    this.#open.delete(socket);
  }
}

/** Resolves on `event`, and rejects if the socket fails or closes first. */
export function socketEvent(socket: Socket, event: string): Promise<void> {
  return new Promise((resolve, reject) => {
    socket.once(event, () => resolve());
    socket.on("error", reject);
    socket.once("close", () => reject(Object.assign(new Error("connection closed"), { code: "ECONNRESET" })));
  });
}
