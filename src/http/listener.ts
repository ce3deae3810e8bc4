/** A TCP port that strangers can reach. It bounds the sockets and the time that they can take from the agent. */
import { createServer, type Server, Socket } from "node:net";
import type { Duplex } from "node:stream";
import { onAbort } from "../system/async.ts";
import type { Cancel, Clock } from "../system/clock.ts";
import { codeOf } from "../system/errors.ts";
import { resetSocket } from "../transport/sockets.ts";

export interface ListenOptions {
  host: string;
  port: number;
  maxConnections: number;
  /** A connection is reset after this long, unless it is given another deadline. */
  firstDeadlineMs: number;
}

/** Bun accepts until the kernel's queue is empty, and no timer fires meanwhile. Under a flood that would never end. */
const MAX_ACCEPTING_MS = 250;
/** A long turn with fewer accepts than this is a busy device, not a flood. */
const MIN_FLOOD_ACCEPTS = 32;
const REST_MS = 250;
/** Silence after which TCP asks whether the peer is still there. */
const PROBE_AFTER_MS = 120_000;

/** A stream that somebody else opened, with its deadline. It starts paused. */
export class InboundConnection {
  /** A trusted connection is never closed to make room for another. */
  trusted = false;
  /** Owed by whoever first trusts it. */
  onTrusted: (() => void) | undefined;
  readonly #gone = new AbortController();
  #cancelDeadline: Cancel | undefined;

  constructor(
    readonly socket: Duplex,
    /** Whom it is from, for logs and limits. */
    readonly address: string,
    private readonly clock: Clock,
  ) {
    socket.on("error", () => this.drop());
    socket.once("close", () => this.#forget());
  }

  /** Aborts when the connection closes. */
  get signal(): AbortSignal {
    return this.#gone.signal;
  }

  /** Replaces the deadline. */
  expireIn(delayMs: number, action: () => void = () => this.drop()): void {
    this.clearDeadline();
    if (!this.signal.aborted) this.#cancelDeadline = this.clock.after(delayMs, action);
  }

  clearDeadline(): void {
    this.#cancelDeadline?.();
  }

  /** Closes at once, whatever is unsent. */
  drop(): void {
    if (this.socket instanceof Socket) resetSocket(this.socket);
    else this.socket.destroy();
    this.#forget();
  }

  #forget(): void {
    this.clearDeadline();
    this.#gone.abort("the connection closed");
  }
}

class Listener {
  readonly #connections = new Set<InboundConnection>();
  #server: Server | undefined;
  /** The accepts since a timer last fired. */
  #run: { sinceMs: number; accepts: number } | undefined;

  constructor(
    private readonly options: ListenOptions,
    private readonly clock: Clock,
    private readonly serve: (connection: InboundConnection) => void,
    private readonly signal: AbortSignal,
  ) {}

  /** As for the kubelet, 0.0.0.0 means both families, where the kernel has both. */
  open(): Promise<void> {
    const { host } = this.options;
    if (host !== "0.0.0.0") return this.#bind(host);
    return this.#bind("::").catch((error) =>
      codeOf(error) === "EADDRINUSE" ? Promise.reject(error) : this.#bind(host),
    );
  }

  #bind(host: string): Promise<void> {
    return new Promise((resolve, reject) => {
      this.signal.throwIfAborted();
      this.#server = createServer({ pauseOnConnect: true, allowHalfOpen: true, noDelay: true });
      this.#server.on("connection", (socket) => this.#accept(socket)).on("error", reject);
      this.#server.listen({ host, port: this.options.port }, resolve);
    });
  }

  close(): void {
    this.#server?.close();
    for (const connection of this.#connections) connection.drop();
  }

  #accept(socket: Socket): void {
    const connection = new InboundConnection(socket, socket.remoteAddress?.replace(/^::ffff:/, "") ?? "", this.clock);
    if (this.#connections.size >= this.options.maxConnections) (this.#firstToDrop() ?? connection).drop();
    if (!connection.signal.aborted) {
      this.#connections.add(connection);
      onAbort(connection.signal, () => this.#connections.delete(connection));
      connection.expireIn(this.options.firstDeadlineMs);
      socket.setKeepAlive(true, PROBE_AFTER_MS);
      this.serve(connection);
    }
    this.#pauseIfFlooded();
  }

  /** The oldest untrusted connection from the address that has the most, so that holding sockets open locks nobody out. */
  #firstToDrop(): InboundConnection | undefined {
    const byAddress = new Map<string, { oldest: InboundConnection; count: number }>();
    let worst: { oldest: InboundConnection; count: number } | undefined;
    for (const connection of this.#connections) {
      if (connection.trusted) continue;
      const tally = byAddress.get(connection.address) ?? { oldest: connection, count: 0 };
      if (tally.count++ === 0) byAddress.set(connection.address, tally);
      if (tally.count > (worst?.count ?? 0)) worst = tally;
    }
    return worst?.oldest;
  }

  /** Only closing the port ends a run of accepts. Open connections are not affected. */
  #pauseIfFlooded(): void {
    const nowMs = this.clock.monotonicMs();
    if (!this.#run) {
      this.#run = { sinceMs: nowMs, accepts: 0 };
      this.clock.after(0, () => {
        this.#run = undefined;
      });
    }
    if (++this.#run.accepts >= MIN_FLOOD_ACCEPTS && nowMs - this.#run.sinceMs > MAX_ACCEPTING_MS && this.#server) {
      this.#server.close();
      this.#server = undefined;
      this.#reopenSoon();
    }
  }

  #reopenSoon(): void {
    if (!this.signal.aborted) this.clock.after(REST_MS, () => this.open().catch(() => this.#reopenSoon()));
  }
}

/** Resolves once the port is open. The port and all its connections close when the signal aborts. */
export async function listen(
  options: ListenOptions,
  clock: Clock,
  serve: (connection: InboundConnection) => void,
  signal: AbortSignal,
): Promise<void> {
  const listener = new Listener(options, clock, serve, signal);
  await listener.open();
  onAbort(signal, () => listener.close());
}
