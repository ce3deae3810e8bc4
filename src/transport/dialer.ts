import { isIP, type Socket } from "node:net";
import type { Validity } from "../pki/validity.ts";
import { ProblemError } from "../problems/problem.ts";
import { scoped, settlesWithin, withDeadline } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { codeOf, reasonOf } from "../system/errors.ts";
import { formatDuration } from "../values/duration.ts";
import { hostOf, joinHostPort, portOf } from "../values/url.ts";
import type { ConnectionConfig } from "./access.ts";
import { HandshakeStalled, tcpError, tlsError } from "./dial-errors.ts";
import type { DialOptions } from "./network.ts";
import { openTunnel } from "./proxy.ts";
import { FIRST_WINDOW_BYTES } from "./receive-window.ts";
import { SMALL_SEGMENT_BYTES } from "./segment-size.ts";
import { isLoopback, type Sockets, socketEvent } from "./sockets.ts";
import { firstToSucceed } from "./staggered.ts";
import { HandshakeAgain, secureProxy, secureServer } from "./tls.ts";

/** A tracked socket that has reached the API server. */
export interface Wire {
  stream: Socket;
  isHttp2: boolean;
  validity: Validity | undefined;
  localAddress: string;
  remoteAddress: string;
  forceClose(): void;
  /** Saves a packet on the next reply. */
  delayAck(): void;
  /** Marks the end of its handshakes, for the count of what they cost. */
  established(): void;
  receivedBytes(): number;
  clampWindow(bytes: number): void;
  /** Turns on TCP's keep-alive, for a socket that has no heartbeat. */
  probeWhenSilent(delayMs: number): void;
  /** As its TCP handshake showed it. */
  roundTripMs: number;
  /** It has offered the peer a wide window, which cannot be taken back. */
  isWideOpen: boolean;
}

export type Resolve = (host: string) => Promise<string[]>;

/** Asks the system's resolver, past Bun's own cache, so that each dial sees a changed address. */
export async function resolveHost(host: string): Promise<string[]> {
  return (await Bun.dns.lookup(host, { backend: "system", socketType: "tcp" })).map((entry) => entry.address);
}

/** A step of a dial goes on while bytes arrive, for at most this many times its limit. */
const MAX_STEP_PERIODS = 4;

/** The one way that a byte gets to the API server: name, TCP, proxy, TLS. */
export class Dialer {
  readonly #lastResolved = new Map<string, string[]>();

  constructor(
    private readonly clock: Clock,
    private readonly sockets: Sockets,
    private readonly resolve: Resolve,
  ) {}

  async dial(access: ConnectionConfig, offer: string[], options: DialOptions, signal: AbortSignal): Promise<Wire> {
    for (let tries = 1; ; tries++) {
      try {
        return await this.#dialOnce(access, offer, options, signal);
      } catch (error) {
        if (!(error instanceof HandshakeAgain) || tries === 3) throw error;
      }
    }
  }

  async #dialOnce(access: ConnectionConfig, offer: string[], options: DialOptions, signal: AbortSignal): Promise<Wire> {
    const { server, proxy } = access.endpoint;
    try {
      const addresses = await this.#addresses(hostOf(proxy ?? server), options, signal);
      return await firstToSucceed(
        this.clock,
        addresses.toSorted((a, b) => Number(a === options.avoid) - Number(b === options.avoid)),
        (address, own, progressed) => this.#attempt(access, address, offer, options, own, progressed),
        (late) => late.forceClose(),
        signal,
      );
    } catch (error) {
      const unreachable = ["dns-failed", "connection-refused", "network-unreachable"];
      if (!proxy || !(error instanceof ProblemError) || !unreachable.includes(error.problem.code)) throw error;
      throw proxyError(proxy, error);
    }
  }

  /** If the name server is down, the addresses from last time are still worth a try: TLS decides whom to trust. */
  async #addresses(host: string, options: DialOptions, signal: AbortSignal): Promise<string[]> {
    if (isIP(host)) return [host];
    try {
      const late = (): Error => new Error(`no answer in ${formatDuration(options.stepTimeoutMs)}`);
      const addresses = await withDeadline(this.clock, options.stepTimeoutMs, signal, late, () => this.resolve(host));
      if (addresses.length === 0) throw new Error("it has no address");
      this.#lastResolved.set(host, [...new Set(addresses)]);
    } catch (error) {
      signal.throwIfAborted();
      const reason = codeOf(error)?.endsWith("ENOTFOUND") ? "no such name" : reasonOf(error);
      if (!this.#lastResolved.has(host)) throw new ProblemError("dns-failed", `cannot resolve ${host}: ${reason}`);
    }
    const addresses = this.#lastResolved.get(host) ?? [];
    options.onStep?.("dns", `${host} is ${addresses.join(", ")}`);
    return addresses;
  }

  async #attempt(
    access: ConnectionConfig,
    address: string,
    offer: string[],
    { stepTimeoutMs, onStep, time, smallSegments, smallWindow }: DialOptions,
    signal: AbortSignal,
    progressed: () => void,
  ): Promise<Wire> {
    const { server, proxy } = access.endpoint;
    const port = portOf(proxy ?? server);
    const target = joinHostPort(address, port);
    const raw = this.sockets.open(address, port, {
      maxSegmentBytes: smallSegments ? SMALL_SEGMENT_BYTES : undefined,
      windowBytes: smallWindow ? FIRST_WINDOW_BYTES : undefined,
    });
    const startedMs = this.clock.monotonicMs();
    let isConnected = false;
    const step = <T>(what: string, work: () => Promise<T>, explain: (error: unknown) => Error): Promise<T> =>
      scoped(signal, async () => {
        const done = work();
        for (let periods = 0, bytes = -1; periods < MAX_STEP_PERIODS && bytes !== raw.bytesRead; periods++) {
          bytes = raw.bytesRead;
          if (await settlesWithin(this.clock, stepTimeoutMs, done)) return done;
        }
        const message = `${what}: no answer in ${formatDuration(stepTimeoutMs)}`;
        throw isConnected ? new HandshakeStalled(message) : new ProblemError("connection-timeout", message);
      }).catch((error: unknown) => {
        throw signal.aborted ? error : explain(error);
      });
    let stream: Socket = raw;
    const forceClose = (): void => {
      this.sockets.forceClose(raw);
      stream.destroy();
    };
    try {
      await step(
        `cannot reach ${target}`,
        () => socketEvent(raw, "connect"),
        (error) => (proxy ? proxyError(proxy, error) : tcpError(target, error)),
      );
      const roundTripMs = this.clock.monotonicMs() - startedMs;
      progressed();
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
          () => secureServer(stream, access, offer, time),
          (error) => tlsError(server.host, error),
        );
        ({ stream, validity } = secured);
        isHttp2 = secured.stream.alpnProtocol === "h2";
        onStep?.("tls", `${secured.stream.getProtocol()}, ${isHttp2 ? "HTTP/2" : "HTTP/1.1"}`);
      }
      stream.once("close", () => this.sockets.forceClose(raw));
      return {
        ...{ stream, isHttp2, validity, localAddress, remoteAddress: address, roundTripMs, forceClose },
        delayAck: () => this.sockets.delayAck(raw),
        isWideOpen: !smallWindow && !isLoopback(address),
        clampWindow: (bytes) => this.sockets.clampWindow(raw, bytes),
        probeWhenSilent: (delayMs) => void raw.setKeepAlive(true, delayMs),
        established: () => this.sockets.established(raw),
        receivedBytes: this.sockets.arrivals(raw),
      };
    } catch (error) {
      forceClose();
      throw error;
    }
  }
}

function proxyError(proxy: URL, error: unknown): ProblemError {
  return new ProblemError("proxy-failed", `cannot use the proxy ${proxy.host}: ${reasonOf(error)}`);
}
