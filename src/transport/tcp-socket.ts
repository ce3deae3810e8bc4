import { connect, isIPv6, type NetConnectOpts, type Socket } from "node:net";
import type { Clock } from "../system/clock.ts";
import type { Libc, TcpTuning } from "../system/libc.ts";

/** It makes packets of 576 bytes, which every IPv4 path carries. */
export const SMALL_SEGMENT_BYTES = 536;
/** TCP's header with its timestamp option, and IP's. */
const HEADER_BYTES = { ipv4: 52, ipv6: 72 };
/** The runtime tells nothing of a socket that it did not connect itself, so the kernel is asked this often. */
const CONNECTED_POLL_MS = 20;

/** Its window is left alone: it has no queue, and its segments are larger than a small window. */
export const isLoopback = (address: string): boolean => address === "::1" || address.startsWith("127.");

/** Bytes on the wire, with IP and TCP headers. */
export interface Cost {
  sentBytes: number;
  receivedBytes: number;
  /** The part of both that went into dials, failed ones too. */
  handshakeBytes: number;
}

/** One outgoing socket, with what only the kernel can tell of it or do to it. Without libc, headers go uncounted. */
export class TcpSocket {
  readonly socket: Socket;
  readonly #headerBytes: number;
  #fd: number | undefined;
  #sentBytes: number;
  #receivedBytes = 0;
  #arrivedBytes = 0;
  #handshakeBytes: number | undefined;

  /** Bun cannot set options before it connects, so a socket that needs some is connected through libc. */
  constructor(
    private readonly address: string,
    port: number,
    tuning: TcpTuning,
    private readonly clock: Clock,
    private readonly libc: Libc | undefined,
  ) {
    const windowBytes = isLoopback(address) ? undefined : tuning.windowBytes;
    const isTuned = windowBytes || tuning.maxSegmentBytes;
    const fd = isTuned ? libc?.connectTuned(address, port, { ...tuning, windowBytes }) : undefined;
    // Bun's `connect` takes a descriptor, which Node's types lack.
    this.socket = connect({
      ...(fd === undefined ? { host: address, port } : { fd }),
      noDelay: true,
    } as NetConnectOpts);
    if (fd !== undefined) this.#emitWhenConnected(fd);
    this.#headerBytes = isIPv6(address) ? HEADER_BYTES.ipv6 : HEADER_BYTES.ipv4;
    // Until the kernel can be asked, a dial has cost its SYN.
    this.#sentBytes = this.#headerBytes;
    this.socket.on("error", () => {});
    this.socket.once("connect", () => {
      // The descriptor is not public API.
      const own: unknown = Reflect.get(this.socket, "_handle")?.fd;
      if (typeof own === "number" && own >= 0) this.#fd = own;
    });
  }

  /** Takes the kernel's present count, which goes when the socket does. */
  cost(): Cost {
    const counted = this.#counters();
    const sent = counted ? counted.sentBytes + counted.sentSegments * this.#headerBytes : this.socket.bytesWritten;
    const received = counted
      ? counted.receivedBytes + counted.receivedSegments * this.#headerBytes
      : this.socket.bytesRead;
    this.#sentBytes = Math.max(this.#sentBytes, sent || 0);
    this.#receivedBytes = Math.max(this.#receivedBytes, received || 0);
    const handshakeBytes = this.#handshakeBytes ?? this.#sentBytes + this.#receivedBytes;
    return { sentBytes: this.#sentBytes, receivedBytes: this.#receivedBytes, handshakeBytes };
  }

  /** Marks the end of its handshakes. Until then, all of its cost is theirs. */
  established(): void {
    this.#handshakeBytes = this.cost().handshakeBytes;
  }

  /** The data that has arrived, be that half a TLS record or segments behind a lost one. */
  arrivedBytes(): number {
    const counted = this.#counters();
    const now = counted
      ? counted.receivedBytes + counted.outOfOrderSegments * SMALL_SEGMENT_BYTES
      : this.socket.bytesRead;
    this.#arrivedBytes = Math.max(this.#arrivedBytes, now || 0);
    return this.#arrivedBytes;
  }

  /** Saves a packet: a reply's headers and body are two segments, and after a quiet spell Linux acknowledges each. */
  delayAck(): void {
    const fd = this.#descriptor();
    if (fd !== undefined) this.libc?.delayAck(fd);
  }

  clampWindow(bytes: number): void {
    const fd = this.#descriptor();
    if (fd !== undefined && !isLoopback(this.address)) this.libc?.clampWindow(fd, bytes);
  }

  #descriptor(): number | undefined {
    return this.socket.destroyed ? undefined : this.#fd;
  }

  #counters(): ReturnType<Libc["tcpCounters"]> {
    const fd = this.#descriptor();
    return fd === undefined ? undefined : this.libc?.tcpCounters(fd);
  }

  #emitWhenConnected(fd: number): void {
    this.clock.after(CONNECTED_POLL_MS, () => {
      if (this.socket.destroyed) return;
      if (this.libc?.tcpCounters(fd)?.isEstablished) this.socket.setNoDelay(true).emit("connect");
      else this.#emitWhenConnected(fd);
    });
  }
}
