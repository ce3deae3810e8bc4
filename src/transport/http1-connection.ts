import * as http from "node:http";
import type { Socket } from "node:net";
import { onAbort } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import type { ConnectionConfig } from "./access.ts";
import { wholeBody } from "./body.ts";
import { type Request, type Response, requestHead } from "./channel.ts";
import type { TrackedSocket } from "./dial/handshake.ts";
import { lostError } from "./dial-errors.ts";
import { IdleSockets, restartingWatches } from "./http1-pool.ts";
import type { Connection } from "./network.ts";
import { ReceiveWindow } from "./receive-window.ts";
import { StreamLimits } from "./stream-limits.ts";

/** A socket, with the agent that keeps it alive between requests and can open no other. */
interface Pooled {
  tracked: TrackedSocket;
  agent: http.Agent;
}

/** A pool that acts as one connection, by the rules of http1-pool.ts. */
export function openHttp1(
  first: TrackedSocket,
  config: ConnectionConfig,
  clock: Clock,
  dial: (signal: AbortSignal) => Promise<TrackedSocket>,
): Connection {
  const { server } = config.endpoint;
  const limits = StreamLimits.forPool();
  const pool = new Set<Pooled>();
  const closed = new AbortController();
  const listeners: ((how: "closed") => void)[] = [];
  const window = new ReceiveWindow(clock, first.roundTripMs, (bytes) => {
    for (const { tracked } of pool) tracked.tcp.clampWindow(bytes);
  });
  let discardedBytes = 0;
  const idle = new IdleSockets(adopt(first), discard);

  function adopt(tracked: TrackedSocket): Pooled {
    const agent = new http.Agent({ keepAlive: true, maxSockets: 1 });
    agent.createConnection = (): Socket => tracked.stream;
    // TCP keep-alive would cost data, and its fixed probes are too harsh for a flaky link.
    agent.keepSocketAlive = (): boolean => true;
    tracked.tcp.established();
    tracked.tcp.clampWindow(window.bytes);
    const pooled = { tracked, agent };
    pool.add(pooled);
    tracked.stream.once("close", () => discard(pooled));
    return pooled;
  }

  function discard(pooled: Pooled): void {
    idle.forget(pooled);
    if (!pool.delete(pooled)) return;
    discardedBytes += pooled.tracked.tcp.arrivedBytes();
    pooled.tracked.forceClose();
  }

  function forceClose(reason: Error): void {
    if (closed.signal.aborted) return;
    closed.abort(reason);
    for (const pooled of pool) discard(pooled);
    for (const listener of listeners) listener("closed");
  }

  async function dialAnother(signal: AbortSignal): Promise<Pooled> {
    try {
      return adopt(await dial(signal));
    } catch (error) {
      // With no socket left this is no connection, and the link's back-off must pace the next dial.
      if (pool.size === 0 && !signal.aborted) forceClose(lostError(server.host, error));
      throw error;
    }
  }

  function begin(pooled: Pooled, request: Request): http.ClientRequest {
    try {
      const { path, headers } = requestHead(config, request);
      const length = request.body === undefined ? {} : { "content-length": Buffer.byteLength(request.body) };
      const all = { host: server.host, ...headers, ...length };
      return http.request({ agent: pooled.agent, method: request.method, path, headers: all });
    } catch (error) {
      discard(pooled);
      throw error;
    }
  }

  /** `done` is called once a reply that began is over. */
  function exchange(pooled: Pooled, request: Request, signal: AbortSignal, done: () => void): Promise<Response> {
    const { promise, resolve, reject } = Promise.withResolvers<Response>();
    const outgoing = begin(pooled, request);
    const reply = window.follow(request);
    let incoming: http.IncomingMessage | undefined;
    const failure = (error?: unknown): unknown => {
      if (!error && incoming?.complete) return undefined;
      return signal.aborted ? signal.reason : lostError(server.host, error);
    };
    const detach = onAbort(signal, () => {
      reject(signal.reason);
      reply.close();
      discard(pooled);
    });
    let finished = false;
    const finish = (reusable: boolean): void => {
      if (finished) return;
      finished = true;
      reply.close();
      detach();
      // A download on a socket that is wide open would flood the link's queue.
      const isFit = request.kind === "heartbeat" || !pooled.tracked.isWideOpen;
      if (reusable && isFit && pool.has(pooled)) idle.put(request, pooled);
      else discard(pooled);
      if (incoming) done();
    };
    outgoing.on("error", (error) => {
      reject(failure(error));
      finish(false);
    });
    outgoing.once("response", (message) => {
      incoming = message;
      reply.began();
      message.on("error", () => {});
      message.once("end", () => finish(message.complete && outgoing.shouldKeepAlive));
      message.once("close", () => finish(false));
      resolve({
        status: message.statusCode ?? 0,
        header: (name: string): string | undefined => message.headers[name]?.toString(),
        body: wholeBody(message, failure),
      });
      message.on("data", (chunk: Uint8Array) => reply.arrived(chunk.length));
    });
    outgoing.end(request.body);
    return promise;
  }

  async function send(request: Request, callerSignal: AbortSignal): Promise<Response> {
    const life = new AbortController();
    const undo = [callerSignal, closed.signal].map((signal) => onAbort(signal, () => life.abort(signal.reason)));
    const done = (): void => {
      for (const step of undo) step();
    };
    try {
      undo.push(await limits.take(request, life.signal));
      const kept = idle.take(request);
      // A server may close an idle socket just as a request sets out on it, which is no failure.
      const reply =
        kept &&
        !kept.tracked.stream.destroyed &&
        (await exchange(kept, request, life.signal, done).catch(() => life.signal.throwIfAborted()));
      return reply || (await exchange(await dialAnother(life.signal), request, life.signal, done));
    } catch (error) {
      done();
      throw error;
    }
  }

  return {
    protocol: "http/1.1",
    localAddress: first.localAddress,
    remoteAddress: first.remoteAddress,
    send: restartingWatches({ send }),
    receivedBytes: (): number =>
      [...pool].reduce((sum, { tracked }) => sum + tracked.tcp.arrivedBytes(), discardedBytes),
    makeRoom: () => window.makeRoom(),
    ping: undefined,
    onEnd: (listener: (how: "closed") => void): void => void listeners.push(listener),
    forceClose,
  };
}
