import type { Socket } from "node:net";
import type { Validity } from "../../pki/validity.ts";
import { ProblemError } from "../../problems/problem.ts";
import { scoped, settlesWithin } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { formatDuration } from "../../values/duration.ts";
import { joinHostPort, portOf } from "../../values/url.ts";
import type { ConnectionConfig } from "../access.ts";
import { HandshakeStalled, proxyError, tcpError, tlsError } from "../dial-errors.ts";
import type { ConnectOptions } from "../network.ts";
import { FIRST_WINDOW_BYTES } from "../receive-window.ts";
import { type Sockets, socketEvent } from "../sockets.ts";
import { isLoopback, SMALL_SEGMENT_BYTES, type TcpSocket } from "../tcp-socket.ts";
import { secureProxy, secureServer } from "../tls.ts";
import { openTunnel } from "./proxy.ts";

/** A tracked socket that has reached the API server. */
export interface TrackedSocket {
  /** What HTTP is spoken on. */
  stream: Socket;
  tcp: TcpSocket;
  isHttp2: boolean;
  validity: Validity | undefined;
  localAddress: string;
  remoteAddress: string;
  /** As its TCP handshake showed it. */
  roundTripMs: number;
  /** It has offered the peer a wide window, which cannot be taken back. */
  isWideOpen: boolean;
  forceClose(): void;
}

export interface HandshakeOptions extends ConnectOptions {
  /** For ALPN. */
  protocols: string[];
  /** Starts with a small TCP window, which on HTTP/1.1 is all that bounds a download. */
  smallWindow: boolean;
}

/** One attempt on a real socket: TCP, the proxy, TLS. */
export async function handshake(
  sockets: Sockets,
  clock: Clock,
  config: ConnectionConfig,
  { address, protocols, stepTimeoutMs, onStep, time, smallSegments, smallWindow }: HandshakeOptions,
  signal: AbortSignal,
): Promise<TrackedSocket> {
  signal.throwIfAborted();
  const { server, proxy } = config.endpoint;
  const port = portOf(proxy ?? server);
  const target = joinHostPort(address, port);
  const startedMs = clock.monotonicMs();
  const tcp = sockets.open(address, port, {
    maxSegmentBytes: smallSegments ? SMALL_SEGMENT_BYTES : undefined,
    windowBytes: smallWindow ? FIRST_WINDOW_BYTES : undefined,
  });
  const raw = tcp.socket;
  let stream = raw;
  let isConnected = false;

  /** A step goes on while bytes arrive. */
  function step<T>(what: string, work: () => Promise<T>, explain: (error: unknown) => Error): Promise<T> {
    return scoped(signal, async () => {
      const done = work();
      for (let bytes = -1; bytes !== raw.bytesRead; ) {
        bytes = raw.bytesRead;
        if (await settlesWithin(clock, stepTimeoutMs, done)) return done;
      }
      const message = `${what}: no answer in ${formatDuration(stepTimeoutMs)}`;
      throw isConnected ? new HandshakeStalled(message) : new ProblemError("connection-timeout", message);
    }).catch((error: unknown) => {
      throw signal.aborted ? error : explain(error);
    });
  }

  function forceClose(): void {
    sockets.forceClose(tcp);
    stream.destroy();
  }

  try {
    await step(
      `cannot reach ${target}`,
      () => socketEvent(raw, "connect"),
      (error) => (proxy ? proxyError(proxy, error) : tcpError(target, error)),
    );
    const roundTripMs = clock.monotonicMs() - startedMs;
    isConnected = true;
    const localAddress = raw.localAddress ?? "";
    onStep?.("tcp", `${target} from ${localAddress}`);
    if (proxy) {
      const tunnel = async (): Promise<void> => {
        if (proxy.protocol === "https:") stream = await secureProxy(raw, proxy, time);
        await openTunnel(stream, proxy, server);
      };
      await step(`tunnel to ${server.host}`, tunnel, (error) => proxyError(proxy, error));
      onStep?.("proxy", `${proxy.host} opened a tunnel to ${server.host}`);
    }
    let isHttp2 = false;
    let validity: Validity | undefined;
    if (server.protocol === "https:") {
      const secured = await step(
        `TLS handshake with ${server.host}`,
        () => secureServer(stream, config, protocols, time),
        (error) => tlsError(server.host, error),
      );
      ({ stream, validity } = secured);
      isHttp2 = secured.stream.alpnProtocol === "h2";
      onStep?.("tls", `${secured.stream.getProtocol()}, ${isHttp2 ? "HTTP/2" : "HTTP/1.1"}`);
    }
    stream.once("close", () => sockets.forceClose(tcp));
    const isWideOpen = !smallWindow && !isLoopback(address);
    return {
      stream,
      tcp,
      isHttp2,
      validity,
      localAddress,
      remoteAddress: address,
      roundTripMs,
      isWideOpen,
      forceClose,
    };
  } catch (error) {
    forceClose();
    throw error;
  }
}
