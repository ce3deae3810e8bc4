/** One node's port: its device's stream, the callers that wait for a tunnel, and what a wake-up is allowed to cost. */
import { randomBytes } from "node:crypto";
import { type InboundConnection, listen } from "../../http/listener.ts";
import { onAbort, settlesWithin } from "../../system/async.ts";
import { TokenBucket } from "../../system/backoff.ts";
import { BoundedMap } from "../../system/bounded-map.ts";
import type { Clock } from "../../system/clock.ts";
import type { Message } from "../protocol.ts";
import type { ApiServers } from "./api-servers.ts";
import { tagged } from "./instance.ts";
import { LIMITS } from "./limits.ts";
import type { Counts } from "./metrics.ts";
import { type DeviceEnd, Tunnel } from "./tunnel.ts";

/** The reply that a device holds open. */
export interface Stream {
  send(message: Message): void;
  end(): void;
  /** Aborts when it has closed. */
  signal: AbortSignal;
}

export interface DeviceParts {
  clock: Clock;
  counts: Counts;
  apiServers: ApiServers;
}

interface Call {
  caller: InboundConnection;
  head: Buffer;
  /** What its wake-up is charged to, until the device has authorized it. */
  budget: TokenBucket | undefined;
  tunnel?: Tunnel;
}

/** The first byte of a TLS handshake. A scan that only connects, or speaks anything else, wakes nobody. */
const TLS_HANDSHAKE = 0x16;
const MAX_API_SERVERS = 16;

const newTicket = (): string => tagged(randomBytes(16).toString("base64url"));

export class Device {
  /** The key that it last proved. */
  key: string | undefined;
  /** Tunnels that it has ever opened. */
  opened = 0;
  /** By ticket, the calls that the device has been told of. */
  readonly #calls = new Map<string, Call>();
  /** Those of the wake-ups that the device still has time to answer, though their callers may have left. */
  readonly #recentTickets = new Set<string>();
  /** Calls that wait for the others to be authorized, or to end. */
  readonly #queue = new Set<Call>();
  readonly #strangersBudget = new TokenBucket(LIMITS.wakes.stranger.burst, LIMITS.wakes.stranger.refillMs);
  /** By address. Nodes that pass an address off as an API server's cannot spend a real one's budget. */
  #apiServersBudgets: Map<string, TokenBucket> | undefined;
  readonly #closed = new AbortController();
  #stream: Stream | undefined;
  #heardMs = Number.NEGATIVE_INFINITY;
  #ping: { ticket: string; answered(): void; outcome: Promise<boolean> } | undefined;

  constructor(
    private readonly parts: DeviceParts,
    readonly name: string,
    readonly port: number,
  ) {}

  get isWaiting(): boolean {
    return this.#stream !== undefined;
  }

  /** The port stays open while the device is offline, so that nothing else on the host can take it. */
  listen(): Promise<void> {
    const options = { host: "0.0.0.0", port: this.port, maxConnections: LIMITS.callers };
    const accept = (caller: InboundConnection): void => this.#accept(caller);
    return listen({ ...options, firstDeadlineMs: LIMITS.wakeMs }, this.parts.clock, accept, this.#closed.signal);
  }

  close(): void {
    this.disconnect();
    this.#closed.abort("the port is closed");
  }

  /** Ends the stream and every call, for a device that can no longer prove its name. */
  disconnect(): void {
    this.parts.apiServers.forget(this.name);
    this.#endStream();
    for (const { caller } of [...this.#calls.values()]) caller.drop();
  }

  /** Takes the place of any earlier stream. `wasLost` says that the device's last connection died. */
  attach(stream: Stream, key: string, wasLost: boolean): void {
    this.#stream?.end();
    [this.#stream, this.key] = [stream, key];
    this.#heard();
    onAbort(stream.signal, () => this.#stream === stream && this.#endStream());
    for (const [ticket, { caller, tunnel }] of this.#calls) {
      if (!tunnel) stream.send({ wake: ticket, from: caller.address });
      else if (wasLost) tunnel.dropIfSilent();
    }
  }

  /** The device has come with a ticket. Says whether a caller still waits for it; if so, `join` is owed at once. */
  claim(ticket: string): boolean {
    if (this.#recentTickets.has(ticket)) this.#heard();
    const call = this.#calls.get(ticket);
    return call !== undefined && !call.tunnel;
  }

  join(ticket: string, end: DeviceEnd): void {
    const { clock, counts } = this.parts;
    const call = this.#calls.get(ticket);
    if (!call) return;
    this.#heard();
    this.opened++;
    counts.calls.tunnelled++;
    const count = (direction: keyof Counts["bytes"], bytes: number): void => {
      counts.bytes[direction] += bytes;
    };
    call.tunnel = new Tunnel({ clock, count, isAlive: () => this.#isAlive() }, call.caller, end, call.head);
  }

  /** The device answers a ping, or says that it has authorized a call's caller, whose wake-up is then free. */
  answer(ticket: string): void {
    const call = this.#calls.get(ticket);
    if (ticket === this.#ping?.ticket) this.#ping.answered();
    else if (!call) return;
    this.#heard();
    if (!call) return;
    call.budget?.giveBack();
    call.budget = undefined;
    call.tunnel?.authorize();
    this.#wakeQueued();
  }

  #heard(): void {
    this.#heardMs = this.parts.clock.monotonicMs();
  }

  #endStream(): void {
    const stream = this.#stream;
    this.#stream = undefined;
    stream?.end();
    for (const call of this.#queue) this.#refuse(call.caller, "offline");
  }

  #refuse(caller: InboundConnection, why: keyof Counts["calls"]): void {
    this.parts.counts.calls[why]++;
    caller.drop();
  }

  #accept(caller: InboundConnection): void {
    if (!this.#stream) return void this.#refuse(caller, "offline");
    const { counts, apiServers } = this.parts;
    const isStranger = !apiServers.isOneFor(this.name, caller.address);
    if (isStranger) {
      if (counts.strangers >= LIMITS.strangers) return void this.#refuse(caller, "limited");
      counts.strangers++;
      onAbort(caller.signal, () => counts.strangers--);
    }
    const { socket } = caller;
    const onEnd = (): void => this.#refuse(caller, "notTls");
    socket.once("end", onEnd).once("data", (head: Buffer) => {
      socket.pause().off("end", onEnd);
      if (head[0] !== TLS_HANDSHAKE || head.length > LIMITS.unauthorizedBytes) return this.#refuse(caller, "notTls");
      if (!this.#stream) return this.#refuse(caller, "offline");
      const budget = isStranger ? this.#strangersBudget : this.#budgetOf(caller.address);
      const call = { caller, head, budget };
      this.#queue.add(call);
      onAbort(caller.signal, () => this.#queue.delete(call));
      caller.expireIn(LIMITS.wakeMs, () => this.#refuse(caller, this.#queue.has(call) ? "limited" : "timedOut"));
      this.#wakeQueued();
    });
    socket.resume();
  }

  #budgetOf(apiServer: string): TokenBucket {
    const { burst, refillMs } = LIMITS.wakes.apiServer;
    this.#apiServersBudgets ??= new BoundedMap(MAX_API_SERVERS);
    const budget = this.#apiServersBudgets.get(apiServer) ?? new TokenBucket(burst, refillMs);
    this.#apiServersBudgets.set(apiServer, budget);
    return budget;
  }

  #wakeQueued(): void {
    const { clock, counts } = this.parts;
    for (const call of this.#queue) {
      if (this.#calls.size >= LIMITS.tunnelsPerDevice) return;
      const mayBeRepaid = (): boolean => [...this.#calls.values()].some(({ budget }) => budget === call.budget);
      if (counts.tunnels >= LIMITS.tunnels) this.#refuse(call.caller, "limited");
      else if (call.budget?.take(clock.monotonicMs())) this.#wake(call);
      else if (!mayBeRepaid()) this.#refuse(call.caller, "limited");
    }
  }

  #wake(call: Call): void {
    const { clock, counts } = this.parts;
    const ticket = newTicket();
    this.#queue.delete(call);
    this.#calls.set(ticket, call);
    counts.tunnels++;
    this.#stream?.send({ wake: ticket, from: call.caller.address });
    const wokenMs = clock.monotonicMs();
    this.#recentTickets.add(ticket);
    clock.after(LIMITS.wakeMs, () => {
      this.#recentTickets.delete(ticket);
      // Later callers then get their error at once. A device that was only slow opens a new stream.
      if (this.#heardMs < wokenMs) this.#endStream();
    });
    onAbort(call.caller.signal, () => {
      this.#calls.delete(ticket);
      counts.tunnels--;
      this.#wakeQueued();
    });
  }

  async #isAlive(): Promise<boolean> {
    const { clock } = this.parts;
    if (this.#ping) return this.#ping.outcome;
    const askedMs = clock.monotonicMs();
    const { promise, resolve } = Promise.withResolvers<void>();
    const outcome = settlesWithin(clock, LIMITS.pingMs, promise).then(() => {
      this.#ping = undefined;
      if (this.#heardMs < askedMs) this.#endStream();
      return this.#heardMs >= askedMs;
    });
    this.#ping = { ticket: newTicket(), answered: resolve, outcome };
    this.#stream?.send({ ping: this.#ping.ticket });
    return outcome;
  }
}
