import type { Duplex } from "node:stream";
import type { TrustedTime } from "../pki/trusted-time.ts";
import type { Validity } from "../pki/validity.ts";
import type { Cancel } from "../system/clock.ts";
import type { ConnectionConfig } from "./access.ts";
import type { Channel, Request } from "./channel.ts";

export type DialStep = "dns" | "tcp" | "proxy" | "tls";

export interface DialOptions {
  /** The longest that any one step may take. */
  stepTimeoutMs: number;
  /** Asks for small TCP segments. */
  smallSegments?: boolean;
  /** Judges the dates of certificates. Without it, the device's clock alone does. */
  time?: TrustedTime | undefined;
  /** Told as each step succeeds. */
  onStep?: ((step: DialStep, detail: string) => void) | undefined;
}

export interface ConnectOptions extends DialOptions {
  /** Of the server, or of its proxy. */
  address: string;
}

/** One HTTP/2 connection, or on HTTP/1.1 a small pool of sockets that are closed as one. */
export interface Connection extends Channel {
  readonly protocol: "h2" | "http/1.1";
  readonly localAddress: string;
  readonly remoteAddress: string;
  /** The dates of the server's certificates, if they were verified. */
  readonly validity?: Validity | undefined;
  readonly hasSmallSegments?: boolean;
  /** Grows with all data that arrives on its sockets, even what cannot be read yet. */
  receivedBytes(): number;
  /** Slows its downloads until the result is called. */
  makeRoom(): Cancel;
  /** Resolves when the peer answers. HTTP/1.1 has no PING. */
  readonly ping: (() => Promise<void>) | undefined;
  /** `listener` is told when the peer wants no new requests here, and when the connection is gone. */
  onEnd(listener: (how: "goaway" | "closed") => void): void;
  /** Resets every socket now, even on a dead path, and fails each open request with `reason`. */
  forceClose(reason: Error): void;
}

/** Bytes on the wire, with IP and TCP headers, since the start. */
export interface Traffic {
  sentBytes: number;
  receivedBytes: number;
  /** The part of both that went into dials, failed ones too. */
  handshakeBytes: number;
  openSockets: number;
}

export interface UpgradeOptions extends ConnectOptions {
  /** Told of what the stream carries, either way. */
  onBytes?(bytes: number): void;
}

/** The way to the API server. A simulation passes its own. */
export interface Network {
  resolve(host: string, timeoutMs: number, signal: AbortSignal): Promise<string[]>;
  /** One attempt, with one handshake. dial/dial.ts decides which to make. */
  connect(config: ConnectionConfig, options: ConnectOptions, signal: AbortSignal): Promise<Connection>;
  /** Dials a socket for one request, which turns it into a stream. `signal` ends only the wait for that. */
  upgrade(config: ConnectionConfig, request: Request, options: UpgradeOptions, signal: AbortSignal): Promise<Duplex>;
  traffic(): Traffic;
}
