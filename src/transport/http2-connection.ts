import * as http2 from "node:http2";
import { abortable, onAbort } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import type { ConnectionConfig } from "./access.ts";
import { wholeBody } from "./body.ts";
import { ConnectionReplaced, type Request, type Response, requestHead } from "./channel.ts";
import type { TrackedSocket } from "./dial/handshake.ts";
import { lostError } from "./dial-errors.ts";
import type { Connection } from "./network.ts";
import { FIRST_WINDOW_BYTES, ReceiveWindow } from "./receive-window.ts";
import { StreamLimits } from "./stream-limits.ts";

const { NGHTTP2_CANCEL, NGHTTP2_REFUSED_STREAM } = http2.constants;

/** Wide enough that only the streams' own windows count. */
const SESSION_WINDOW_BYTES = 4 << 20;

/** Resolves once the server has sent its SETTINGS: a stream opened before them may be refused. */
export async function openHttp2(
  tracked: TrackedSocket,
  config: ConnectionConfig,
  clock: Clock,
  signal: AbortSignal,
): Promise<Connection> {
  const { server } = config.endpoint;
  const session = http2.connect(server.origin, {
    createConnection: () => tracked.stream,
    settings: { enablePush: false, initialWindowSize: FIRST_WINDOW_BYTES },
  });
  const settings = Promise.withResolvers<http2.Settings>();
  const listeners: ((how: "goaway" | "closed") => void)[] = [];
  let closedFor: Error | undefined;
  let goneAway = false;

  function forceClose(reason: Error): void {
    if (closedFor) return;
    closedFor = reason;
    tracked.forceClose();
    session.destroy(reason);
    settings.reject(reason);
    for (const listener of listeners) listener("closed");
  }

  session.on("error", (error) => forceClose(lostError(server.host, error)));
  session.on("close", () => forceClose(lostError(server.host)));
  session.once("remoteSettings", settings.resolve);
  session.on("goaway", () => {
    goneAway = true;
    for (const listener of listeners) listener("goaway");
  });
  const limits = StreamLimits.sharing((await abortable(settings.promise, signal)).maxConcurrentStreams ?? 100);
  session.setLocalWindowSize(SESSION_WINDOW_BYTES);
  tracked.tcp.established();
  if (!tracked.isWideOpen) tracked.tcp.clampWindow(SESSION_WINDOW_BYTES);
  const window = new ReceiveWindow(clock, tracked.roundTripMs, (initialWindowSize) => {
    if (!closedFor && !session.destroyed) session.settings({ initialWindowSize });
  });

  async function send(request: Request, signal: AbortSignal): Promise<Response> {
    const release = await limits.take(request, signal);
    if (request.kind === "heartbeat") tracked.tcp.delayAck();
    let stream: http2.ClientHttp2Stream;
    try {
      const { path, headers } = requestHead(config, request);
      const head = { ":method": request.method, ":path": path, ...headers };
      stream = session.request(head, { endStream: request.body === undefined });
    } catch (error) {
      release();
      throw closedFor ?? (goneAway ? new ConnectionReplaced() : lostError(server.host, error));
    }
    const failure = (error?: unknown): unknown => {
      if (signal.aborted) return signal.reason;
      if (!error && !stream.rstCode) return undefined;
      if (stream.rstCode === NGHTTP2_REFUSED_STREAM && goneAway) return new ConnectionReplaced();
      return closedFor ?? lostError(server.host, error);
    };
    const body = wholeBody(stream, failure);
    const reply = window.follow(request);
    stream.once("response", reply.began).on("data", (chunk: Uint8Array) => reply.arrived(chunk.length));
    const head = Promise.withResolvers<http2.IncomingHttpHeaders>();
    const detach = onAbort(signal, () => {
      head.reject(signal.reason);
      if (!stream.closed) stream.close(NGHTTP2_CANCEL);
      stream.destroy();
    });
    stream.once("response", head.resolve);
    stream.on("error", (error) => head.reject(failure(error)));
    stream.once("close", () => {
      detach();
      reply.close();
      release();
      head.reject(failure() ?? lostError(server.host));
    });
    if (request.body !== undefined) stream.end(request.body);
    const received = await head.promise;
    return {
      status: Number(received[":status"]),
      header: (name: string): string | undefined => received[name]?.toString(),
      body,
    };
  }

  return {
    protocol: "h2",
    localAddress: tracked.localAddress,
    remoteAddress: tracked.remoteAddress,
    send,
    receivedBytes: () => tracked.tcp.arrivedBytes(),
    makeRoom: () => window.makeRoom(),
    ping: (): Promise<void> =>
      new Promise((resolve, reject) => {
        session.ping((error) => (error ? reject(error) : resolve()));
      }),
    onEnd(listener: (how: "goaway" | "closed") => void): void {
      listeners.push(listener);
      if (closedFor || goneAway) listener(closedFor ? "closed" : "goaway");
    },
    forceClose,
  };
}
