/** A loopback relay to put between an agent and the API server, and then to break. */
import { connect, createServer, type Socket } from "node:net";
import { Balancer } from "./balancer.ts";
import type { Cluster } from "./cluster.ts";
import { listen } from "./ports.ts";

export interface RelayOptions {
  /** Ends TLS at the relay and offers only that protocol; see `balancer`. By default, bytes pass untouched. */
  terminate?: "http1" | "http2";
  /** With `terminate`: a prefix such as "/k8s/clusters/c-1" that every path must have, and that is taken off. */
  pathPrefix?: string;
  roundTripMs?: number;
  /** Where to listen. Default: a free port of 127.0.0.1. */
  host?: string;
  port?: number;
}

interface Flow {
  client: Socket;
  upstream: Socket;
  frozen: boolean;
}

export class Relay {
  port = 0;
  /** The URL for a kubeconfig, with the path prefix. */
  server = "";
  /** Connections ever accepted. */
  totalConnections = 0;
  /** Payload bytes from clients and to them. */
  readonly bytes = { up: 0, down: 0 };
  /** Added to each round trip, the TCP handshake's included. It may be changed at any time. */
  roundTripMs: number;

  readonly #flows = new Set<Flow>();
  readonly #listener = createServer({ allowHalfOpen: true, noDelay: true }, (client) => this.#accept(client));
  readonly #host: string;
  #balancer?: Balancer;
  #blackHole = false;
  #stalledUntil = 0;

  private constructor(
    /** Where new connections go. */
    public target: { host: string; port: number },
    options: RelayOptions,
  ) {
    this.roundTripMs = options.roundTripMs ?? 0;
    this.#host = options.host ?? "127.0.0.1";
  }

  static async start(cluster: Pick<Cluster, "local" | "ca" | "serving">, options: RelayOptions = {}): Promise<Relay> {
    const relay = new Relay(cluster.local, options);
    if (options.terminate) {
      relay.#balancer = await Balancer.start(cluster, options.terminate, options.pathPrefix);
      relay.target = { host: "127.0.0.1", port: relay.#balancer.port };
    }
    relay.port = await listen(relay.#listener, options.port, relay.#host);
    const host = relay.#host.includes(":") ? `[${relay.#host}]` : relay.#host;
    relay.server = `https://${host}:${relay.port}${options.pathPrefix ?? ""}`;
    return relay;
  }

  /** Faults at the level of requests. */
  get balancer(): Balancer {
    if (!this.#balancer) throw new Error("start the relay with the terminate option");
    return this.#balancer;
  }

  /** Connections that their client has not closed, frozen ones included. */
  get openConnections(): number {
    return this.#flows.size;
  }

  /** Present connections die silently and for good, as when a NAT forgets them. New ones work. */
  freeze(): void {
    for (const flow of this.#flows) flow.frozen = true;
  }

  /** Like `freeze`, and new connections are accepted but get nothing, until `heal`. */
  blackHole(): void {
    this.freeze();
    this.#blackHole = true;
  }

  /** Holds all bytes for that long and then delivers them, as a radio does. */
  stall(durationMs: number): void {
    this.#stalledUntil = performance.now() + durationMs;
  }

  /** Resets present connections. */
  cut(): void {
    for (const { client, upstream } of this.#flows) {
      client.resetAndDestroy();
      upstream.destroy();
    }
  }

  /** Like `cut`, and new connections are refused, until `heal`. */
  async refuse(): Promise<void> {
    const closed = new Promise((resolve) => this.#listener.close(resolve));
    this.cut();
    await closed;
  }

  /** New connections work again. Frozen ones stay frozen. */
  async heal(): Promise<void> {
    this.#blackHole = false;
    this.#stalledUntil = 0;
    if (!this.#listener.listening) await listen(this.#listener, this.port, this.#host);
  }

  async stop(): Promise<void> {
    await this.refuse();
    this.#balancer?.stop();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }

  #accept(client: Socket): void {
    const upstream = connect({ ...this.target, allowHalfOpen: true, noDelay: true });
    const flow = { client, upstream, frozen: this.#blackHole };
    this.#flows.add(flow);
    this.totalConnections++;
    this.#carry(flow, client, upstream, "up", this.roundTripMs);
    this.#carry(flow, upstream, client, "down", 0);
    client.on("end", () => flow.frozen && client.destroy());
    client.on("close", () => {
      this.#flows.delete(flow);
      if (flow.frozen) upstream.destroy();
    });
  }

  /** One direction of a flow: data, then its end, each delivered in order once it is due. */
  #carry(flow: Flow, from: Socket, to: Socket, direction: "up" | "down", handshakeMs: number): void {
    const opensAt = performance.now() + handshakeMs;
    let queue = Promise.resolve();
    const deliver = (action: () => void): void => {
      const dueAt = Math.max(performance.now(), opensAt) + this.roundTripMs / 2;
      const remainingMs = (): number => Math.max(dueAt, this.#stalledUntil) - performance.now();
      queue = queue.then(async () => {
        while (remainingMs() > 0) await Bun.sleep(Math.min(remainingMs(), 100));
        if (!flow.frozen && !to.destroyed) action();
      });
    };
    from.on("data", (chunk: Buffer) =>
      deliver(() => {
        this.bytes[direction] += chunk.length;
        to.write(chunk);
      }),
    );
    from.on("end", () => deliver(() => to.end()));
    from.on("error", () => deliver(() => to.resetAndDestroy()));
    from.on("close", () => deliver(() => to.end(() => to.destroy())));
  }
}
