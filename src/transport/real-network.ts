import { withDeadline } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import type { Libc } from "../system/libc.ts";
import type { ConnectionConfig } from "./access.ts";
import { handshake, type TrackedSocket } from "./dial/handshake.ts";
import { type LookUp, lookUpHost, rememberingResolver } from "./dial/resolver.ts";
import { HandshakeStalled } from "./dial-errors.ts";
import { openHttp2 } from "./http2-connection.ts";
import type { Connection, ConnectOptions, Network, Traffic } from "./network.ts";
import { Sockets } from "./sockets.ts";

export function realNetwork(clock: Clock, libc: Libc | undefined, lookUp: LookUp = lookUpHost): Network {
  const sockets = new Sockets(clock, libc);
  /** The protocol is known only after a handshake, so each expects that of the one before. */
  let expectsHttp1 = false;

  async function speakHttp(
    first: TrackedSocket,
    config: ConnectionConfig,
    options: ConnectOptions,
    signal: AbortSignal,
  ): Promise<Connection> {
    if (first.isHttp2) {
      const late = (): Error =>
        new HandshakeStalled(`${config.endpoint.server.host} finished TLS and then fell silent`);
      return withDeadline(clock, options.stepTimeoutMs, signal, late, (own) => openHttp2(first, config, clock, own));
    }
    const { openHttp1 } = await import("./http1-connection.ts");
    const further = { ...options, onStep: undefined, protocols: ["http/1.1"], smallWindow: true };
    return openHttp1(first, config, clock, (own) => handshake(sockets, clock, config, further, own));
  }

  return {
    resolve: rememberingResolver(clock, lookUp),
    async connect(config, options, signal): Promise<Connection> {
      const offer = { ...options, protocols: ["h2", "http/1.1"], smallWindow: expectsHttp1 };
      const first = await handshake(sockets, clock, config, offer, signal);
      expectsHttp1 = !first.isHttp2;
      const connection = await speakHttp(first, config, options, signal).catch((error: unknown) => {
        first.forceClose();
        throw error;
      });
      return {
        ...connection,
        validity: first.validity,
        hasSmallSegments: Boolean(options.smallSegments && libc),
        // A socket that the peer closes takes the kernel's count with it, so that is read after every call.
        send: (request, own) => connection.send(request, own).finally(() => sockets.traffic()),
      };
    },
    async upgrade(config, request, options, signal) {
      const { upgrade } = await import("./upgrade.ts");
      // A post-quantum key exchange costs 2.3 kB. What the stream carries has TLS of its own, so only a token needs it.
      const frugal = config.headers.authorization ? config : { ...config, isClassical: true };
      const offer = { ...options, protocols: ["http/1.1"], smallWindow: false };
      const socket = await handshake(sockets, clock, frugal, offer, signal);
      return upgrade(socket, config, request, { clock, count: (bytes) => options.onBytes?.(bytes) }, signal);
    },
    traffic: (): Traffic => sockets.traffic(),
  };
}
