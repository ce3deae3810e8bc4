/** The path between the device and the API server, and TCP over it. */
import { Topic } from "../../../src/system/async.ts";
import type { Cancel } from "../../../src/system/clock.ts";
import type { ConnectionConfig } from "../../../src/transport/access.ts";
import { MINUTE, SECOND, type Time } from "./time.ts";

const HEADER_BYTES = 80;
const SEGMENT_BYTES = 1400;

export class Wire {
  roundTripMs = 40;
  bytesPerSecond = 1_000_000;
  /** A packet that would wait longer than this for its turn is dropped. */
  queueMs = 2000;
  /** The device's open sockets. */
  readonly flows = new Set<Flow>();
  readonly dialled = new Topic();
  /** Published as a request sets out, with its credential. */
  readonly sent = new Topic<ConnectionConfig>();
  readonly bytes = { up: 0, down: 0 };
  readonly busyUntilMs = { up: 0, down: 0 };
  handshakeBytes = 0;
  /** The API servers that answer nothing, by host. */
  readonly silentHosts = new Set<string>();
  partitions = 0;
  heldUntilMs = 0;

  constructor(readonly time: Time) {}

  /** A NAT forgets every open flow, and tells neither end. New flows work. */
  killFlows(): void {
    for (const flow of this.flows) flow.dead = true;
  }

  /** One of the cluster's API servers falls silent, until the returned function is called. */
  silence(host: string): Cancel {
    this.silentHosts.add(host);
    for (const flow of this.flows) flow.dead ||= flow.host === host;
    return (): void => void this.silentHosts.delete(host);
  }

  /** A balancer keeps answering PING on every open flow, for a server that answers nothing. */
  wedgeFlows(): void {
    for (const flow of this.flows) flow.wedged = true;
  }

  resetFlows(): void {
    for (const flow of this.flows) flow.reset();
  }

  /** Every packet is lost until the returned function is called. TCP sends them again on a doubling timer. */
  partition(): Cancel {
    this.partitions++;
    return (): void => void this.partitions--;
  }

  /** A radio holds every packet back, and then delivers them all. */
  stall(spanMs: number): void {
    this.heldUntilMs = Math.max(this.heldUntilMs, this.time.elapsedMs + spanMs);
  }
}

/** One direction of a flow. What is sent arrives in order, or not at all. */
class Pipe {
  readonly #unsent: { bytes: number; arrive(): void }[] = [];
  readonly #inFlight: { bytes: number; arrive(): void }[] = [];
  arrivedBytes = 0;
  #retrying = false;

  constructor(
    private readonly wire: Wire,
    private readonly flow: Flow,
    private readonly way: "up" | "down",
  ) {}

  send(bytes: number, arrive: () => void, firstRetryMs = 200 + this.wire.roundTripMs): void {
    let left = bytes;
    for (; left > SEGMENT_BYTES; left -= SEGMENT_BYTES) this.#unsent.push({ bytes: SEGMENT_BYTES, arrive: () => {} });
    this.#unsent.push({ bytes: left, arrive });
    if (!this.#retrying) this.#transmit(firstRetryMs);
  }

  #transmit(retryMs: number): void {
    const { wire, way } = this;
    const { time } = wire;
    if (this.flow.dead || this.flow.closed) return void this.#unsent.splice(0);
    this.#retrying = wire.partitions > 0;
    if (this.#retrying) return void time.after(retryMs, () => this.#transmit(Math.min(2 * MINUTE, 2 * retryMs)));
    for (let segment = this.#unsent[0]; segment; segment = this.#unsent[0]) {
      // TCP sends a dropped segment again: soon if others follow it, and on its doubling timer if none does.
      this.#retrying = wire.busyUntilMs[way] - time.elapsedMs >= wire.queueMs;
      if (this.#retrying)
        return void (this.#inFlight.length > 0
          ? time.after(wire.queueMs / 2, () => this.#transmit(retryMs))
          : time.after(wire.queueMs + retryMs, () => this.#transmit(2 * retryMs)));
      const bytes = segment.bytes + HEADER_BYTES;
      wire.bytes[way] += bytes;
      if (!this.flow.isEstablished) wire.handshakeBytes += bytes;
      wire.busyUntilMs[way] = Math.max(wire.busyUntilMs[way], time.elapsedMs) + (bytes * SECOND) / wire.bytesPerSecond;
      this.#inFlight.push(segment);
      this.#unsent.shift();
      time.after(wire.busyUntilMs[way] - time.elapsedMs + wire.roundTripMs / 2, () => this.#deliver());
    }
  }

  #deliver(): void {
    const heldMs = this.wire.heldUntilMs - this.wire.time.elapsedMs;
    if (heldMs > 0) return void this.wire.time.after(heldMs, () => this.#deliver());
    const segment = this.#inFlight.shift();
    if (!segment || this.flow.dead || this.flow.closed) return;
    this.arrivedBytes += segment.bytes;
    segment.arrive();
  }
}

/** One TCP connection. */
export class Flow {
  readonly up: Pipe;
  readonly down: Pipe;
  /** Published when the device's socket closes. */
  readonly ended = new Topic();
  dead: boolean;
  isEstablished = false;
  wedged = false;
  /** The server has closed its end, and the device may not know yet. */
  wasReset = false;
  closed = false;
  /** The paths of the watches that the server feeds on it. */
  readonly watches = new Set<{ path: string }>();

  constructor(
    private readonly wire: Wire,
    readonly host: string,
  ) {
    this.dead = wire.silentHosts.has(host);
    this.up = new Pipe(wire, this, "up");
    this.down = new Pipe(wire, this, "down");
    wire.flows.add(this);
    wire.dialled.publish();
  }

  get works(): boolean {
    return !this.dead && !this.wedged && !this.wasReset;
  }

  reset(): void {
    if (!this.wasReset) this.down.send(0, () => this.close());
    this.wasReset = true;
  }

  close(): void {
    if (this.closed) return;
    this.closed = true;
    this.wire.flows.delete(this);
    this.ended.publish();
  }
}
