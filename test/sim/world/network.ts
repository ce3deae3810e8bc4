/** Dials, TLS and both HTTP versions over the simulated wire. It stands where src/transport/real-network.ts does. */

import { TrustedTime } from "../../../src/pki/trusted-time.ts";
import { ProblemError } from "../../../src/problems/problem.ts";
import { abortable, onAbort, Topic, withDeadline } from "../../../src/system/async.ts";
import type { Cancel, Clock } from "../../../src/system/clock.ts";
import type { ConnectionConfig } from "../../../src/transport/access.ts";
import {
  ConnectionReplaced,
  isWatch,
  type Request,
  type Response,
  requestHead,
} from "../../../src/transport/channel.ts";
import { lostError, tcpError, untrustedError } from "../../../src/transport/dial-errors.ts";
import { IdleSockets, restartingWatches } from "../../../src/transport/http1-pool.ts";
import type { Connection, DialOptions, Network, Traffic } from "../../../src/transport/network.ts";
import { StreamLimits } from "../../../src/transport/stream-limits.ts";
import { checkDates } from "../../../src/transport/tls.ts";
import type { ApiServer } from "./api-server.ts";
import type { Authority } from "./authority.ts";
import { systemError } from "./disk.ts";
import { StreamWindows } from "./stream-windows.ts";
import { MINUTE, SECOND } from "./time.ts";
import { Flow, type Wire } from "./wire.ts";

export type Protocol = Connection["protocol"];

export interface Path {
  wire: Wire;
  server: ApiServer;
  authority: Authority;
  protocol: Protocol;
  /** Published to make the server send GOAWAY on every HTTP/2 connection. */
  goAway: Topic;
}

export const HOST = "cluster.test:6443";
/** The API server cuts any reply but a watch that it has not finished writing by then. */
const REQUEST_TIMEOUT_MS = MINUTE;
const ADDRESSES = { localAddress: "192.0.2.10", remoteAddress: "192.0.2.1" };

/** Sizes are rounded, so that the length of a real signature cannot change a run's timing. */
const sizeOf = (text = ""): number => (text.includes('"signerName"') ? 1500 : text.length);

export class SimNetwork implements Network {
  constructor(
    private readonly path: Path,
    private readonly clock: Clock,
  ) {}

  traffic(): Traffic {
    const { bytes, flows, handshakeBytes } = this.path.wire;
    return { sentBytes: bytes.up, receivedBytes: bytes.down, handshakeBytes, openSockets: flows.size };
  }

  async resolve(): Promise<string[]> {
    return [ADDRESSES.remoteAddress];
  }

  async upgrade(): Promise<never> {
    throw new Error("the simulation has no gateway");
  }

  async connect(access: ConnectionConfig, options: DialOptions, signal: AbortSignal): Promise<Connection> {
    const flow = await this.#dial(access, options, signal);
    const connection = this.path.protocol === "h2" ? this.#http2(flow, access) : this.#http1(flow, access, options);
    return { ...connection, validity: access.endpoint.insecure ? undefined : { ...this.path.authority.serving } };
  }

  /** The verdicts of src/transport/tls.ts. */
  #verify({ endpoint }: ConnectionConfig, { time }: DialOptions): void {
    const { roles, serving } = this.path.authority;
    if (!endpoint.ca?.includes(roles.server.pem)) throw untrustedError(HOST, "it leads to no trusted CA");
    checkDates(HOST, [serving], time ?? new TrustedTime(this.clock));
  }

  async #dial(access: ConnectionConfig, options: DialOptions, signal: AbortSignal): Promise<Flow> {
    const { wire, server, protocol } = this.path;
    const { stepTimeoutMs } = options;
    signal.throwIfAborted();
    const flow = new Flow(wire, access.endpoint.server.host);
    const late = (): Error => new ProblemError("connection-timeout", `cannot reach ${HOST}: no answer`);
    const roundTrip = (upBytes: number, downBytes: number, retryMs?: number): Promise<boolean> =>
      withDeadline(this.clock, stepTimeoutMs, signal, late, () => {
        const { promise, resolve, reject } = Promise.withResolvers<boolean>();
        flow.ended.subscribe(() => reject(lostError(HOST)));
        flow.up.send(upBytes, () => flow.down.send(downBytes, resolve.bind(null, server.up), retryMs), retryMs);
        return promise;
      });
    try {
      if (!(await roundTrip(0, 0, SECOND))) throw tcpError(HOST, systemError("ECONNREFUSED"));
      options.onStep?.("tcp", flow.host);
      await roundTrip(500, 2000);
      if (!access.endpoint.insecure) this.#verify(access, options);
      // The client's certificate, answered by the server's SETTINGS.
      if (protocol === "h2") await roundTrip(800, 100);
      flow.isEstablished = true;
      return flow;
    } catch (error) {
      flow.close();
      throw error;
    }
  }

  /** One request on a flow. `done` is told, once, the status of a whole reply, or `undefined` for any other end. */
  #exchange(
    flow: Flow,
    access: ConnectionConfig,
    request: Request,
    windows: StreamWindows,
    signal: AbortSignal,
    done: (status: number | undefined) => void,
  ): Promise<Response> {
    try {
      requestHead(access, request);
    } catch (error) {
      done(undefined);
      throw error;
    }
    const head = Promise.withResolvers<Response>();
    const chunks: Buffer[] = [];
    const watch = { path: request.path };
    let status: number | undefined;
    let end: { error: unknown } | "whole" | undefined;
    let wake = (): void => {};
    let stopServing: Cancel | undefined;
    const undo: Cancel[] = [];
    const finish = (how: NonNullable<typeof end>): void => {
      if (end) return;
      end = how;
      if (how !== "whole") head.reject(how.error);
      for (const step of undo) step();
      stopServing?.();
      flow.watches.delete(watch);
      wake();
      done(how === "whole" ? status : undefined);
    };
    async function* body(): AsyncGenerator<Uint8Array> {
      for (;;) {
        const chunk = chunks.shift();
        if (chunk) yield chunk;
        else if (end === "whole") return;
        else if (end) throw end.error;
        else await new Promise<void>((resolve) => (wake = resolve));
      }
    }
    const down = (bytes: number, arrive: () => void): void => {
      if (flow.works) flow.down.send(bytes, () => end || arrive());
    };
    const stream = windows.open(flow, request, down, (chunk) => {
      chunks.push(chunk);
      wake();
    });
    undo.push(stream.close);
    this.path.wire.sent.publish(access);
    flow.up.send(100 + sizeOf(request.body), () => {
      if (!flow.works) return;
      // A request that the client has given up on may be carried out all the same.
      stopServing = this.path.server.serve(access, request, {
        head(code, headers): void {
          if (isWatch(request) && code === 200 && !end) flow.watches.add(watch);
          down(50, () => {
            status = code;
            stream.began();
            head.resolve({ status: code, header: (name) => headers[name], body: body() });
          });
        },
        data: (data) => stream.write(Buffer.from(data), typeof data === "string" ? sizeOf(data) : data.length),
        end: () => stream.end(() => finish("whole")),
        cut: () => flow.reset(),
      });
      if (end) return stopServing();
      const cutIfUnwritten = (): unknown => stream.isBlocked() && down(0, () => finish({ error: lostError(HOST) }));
      if (!request.path.includes("watch=1")) undo.push(this.path.wire.time.after(REQUEST_TIMEOUT_MS, cutIfUnwritten));
    });
    undo.push(onAbort(signal, () => finish({ error: signal.reason })));
    undo.push(flow.ended.subscribe(() => finish({ error: lostError(HOST) })));
    return head.promise;
  }

  /** What both protocols share: the limits on streams, and an end that fails every request. */
  #connection(
    limits: StreamLimits,
    closeSockets: () => void,
    send: (request: Request, signal: AbortSignal, release: Cancel) => Promise<Response>,
  ): Omit<Connection, "protocol" | "makeRoom" | "ping" | "receivedBytes"> & {
    ends: Topic<"goaway" | "closed">;
    closed: AbortSignal;
  } {
    const closed = new AbortController();
    const ends = new Topic<"goaway" | "closed">();
    return {
      ...ADDRESSES,
      ends,
      closed: closed.signal,
      onEnd: (listener) => void ends.subscribe(listener),
      forceClose(reason): void {
        if (closed.signal.aborted) return;
        closed.abort(reason);
        closeSockets();
        ends.publish("closed");
      },
      async send(request, caller): Promise<Response> {
        const life = new AbortController();
        const undo = [caller, closed.signal].map((signal) => onAbort(signal, () => life.abort(signal.reason)));
        const release = (): void => {
          for (const step of undo) step();
        };
        try {
          undo.push(await limits.take(request, life.signal));
          life.signal.throwIfAborted();
          return await send(request, life.signal, release);
        } catch (error) {
          release();
          throw error;
        }
      },
    };
  }

  #http2(flow: Flow, access: ConnectionConfig): Connection {
    let streams = 0;
    let goneAway = false;
    const windows = new StreamWindows(this.clock, this.path.wire.roundTripMs, "h2");
    const goAway = (): void => {
      if (!goneAway) connection.ends.publish("goaway");
      goneAway = true;
      if (streams === 0) flow.reset();
    };
    const connection = this.#connection(
      StreamLimits.sharing(100),
      () => flow.close(),
      (request, signal, release) => {
        if (goneAway) throw new ConnectionReplaced();
        streams++;
        return this.#exchange(flow, access, request, windows, signal, (status) => {
          streams--;
          release();
          if (status === 401 || (goneAway && !flow.closed)) goAway();
        });
      },
    );
    flow.ended.subscribe(this.path.goAway.subscribe(() => flow.down.send(20, goAway)));
    flow.ended.subscribe(() => connection.forceClose(lostError(HOST)));
    const ping = (): Promise<void> =>
      abortable(new Promise<void>((pong) => flow.up.send(17, () => flow.down.send(17, pong))), connection.closed);
    return {
      ...connection,
      protocol: "h2",
      makeRoom: windows.makeRoom,
      ping,
      receivedBytes: () => flow.down.arrivedBytes,
    };
  }

  /** The pool of src/transport/http1-connection.ts. */
  #http1(first: Flow, access: ConnectionConfig, options: DialOptions): Connection {
    const pool = new Set<Flow>();
    const windows = new StreamWindows(this.clock, this.path.wire.roundTripMs, "http/1.1");
    let discardedBytes = 0;
    const adopt = (flow: Flow): Flow => {
      pool.add(flow);
      flow.ended.subscribe(() => {
        pool.delete(flow);
        idle.forget(flow);
        discardedBytes += flow.down.arrivedBytes;
      });
      return flow;
    };
    const idle = new IdleSockets(adopt(first), (flow) => flow.close());
    const checkOut = async (request: Request, signal: AbortSignal): Promise<Flow> => {
      const kept = idle.take(request);
      try {
        return kept ?? adopt(await this.#dial(access, { ...options, onStep: undefined }, signal));
      } catch (error) {
        if (pool.size === 0 && !signal.aborted) connection.forceClose(lostError(HOST, error));
        throw error;
      }
    };
    const connection = this.#connection(
      StreamLimits.forPool(),
      () => [...pool].map((flow) => flow.close()),
      async (request, signal, release) => {
        const flow = await checkOut(request, signal);
        return this.#exchange(flow, access, request, windows, signal, (status) => {
          if (status && !flow.closed) idle.put(request, flow);
          else flow.close();
          release();
        });
      },
    );
    const receivedBytes = (): number => [...pool].reduce((sum, flow) => sum + flow.down.arrivedBytes, discardedBytes);
    return {
      ...connection,
      send: restartingWatches(connection),
      protocol: "http/1.1",
      makeRoom: windows.makeRoom,
      ping: undefined,
      receivedBytes,
    };
  }
}
