import { withDeadline } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import type { Libc } from "../system/libc.ts";
import type { ConnectionConfig } from "./access.ts";
import { HandshakeStalled } from "./dial-errors.ts";
import { Dialer, type Resolve, resolveHost, type Wire } from "./dialer.ts";
import { openHttp2 } from "./http2-connection.ts";
import type { Connection, DialOptions, Network, Traffic } from "./network.ts";
import { SegmentSize } from "./segment-size.ts";
import { Sockets } from "./sockets.ts";

export function realNetwork(clock: Clock, libc: Libc | undefined, resolve: Resolve = resolveHost): Network {
  const sockets = new Sockets(clock, libc);
  const segments = new SegmentSize(clock);
  const dialer = new Dialer(clock, sockets, resolve);
  /** The protocol is known only after a dial, so each dial expects that of the one before. */
  let expectsHttp1 = false;

  async function open(
    wire: Wire,
    access: ConnectionConfig,
    options: DialOptions,
    signal: AbortSignal,
  ): Promise<Connection> {
    const { stepTimeoutMs, avoid, time } = options;
    try {
      if (wire.isHttp2) {
        const late = (): Error =>
          new HandshakeStalled(`${access.endpoint.server.host} finished TLS and then fell silent`);
        return await withDeadline(clock, stepTimeoutMs, signal, late, (own) => openHttp2(wire, access, clock, own));
      }
      const { openHttp1 } = await import("./http1-connection.ts");
      const dialMore = (own: AbortSignal): Promise<Wire> =>
        segments.dial(options.smallSegments ?? false, (smallSegments) =>
          dialer.dial(access, ["http/1.1"], { stepTimeoutMs, avoid, time, smallSegments, smallWindow: true }, own),
        );
      return openHttp1(wire, access, clock, dialMore);
    } catch (error) {
      wire.forceClose();
      throw error;
    }
  }

  /** A socket that the peer closes takes the kernel's count with it, so that is read after every call. */
  async function connectOnce(access: ConnectionConfig, options: DialOptions, signal: AbortSignal): Promise<Connection> {
    const wire = await dialer.dial(access, ["h2", "http/1.1"], { ...options, smallWindow: expectsHttp1 }, signal);
    expectsHttp1 = !wire.isHttp2;
    const connection = await open(wire, access, options, signal);
    return {
      ...connection,
      validity: wire.validity,
      hasSmallSegments: Boolean(options.smallSegments && libc),
      send: (request, own) => connection.send(request, own).finally(() => sockets.read()),
    };
  }

  return {
    connect: (access, options, signal) =>
      segments.dial(options.smallSegments ?? false, (smallSegments) =>
        connectOnce(access, { ...options, smallSegments }, signal),
      ),
    async upgrade(access, request, options, signal) {
      const { upgrade } = await import("./upgrade.ts");
      // A post-quantum key exchange costs 2.3 kB. What the stream carries has TLS of its own, so only a token needs it.
      const frugal = access.headers.authorization ? access : { ...access, ecdhCurve: "X25519:P-256:P-384" };
      const wire = await dialer.dial(frugal, ["http/1.1"], options, signal);
      return upgrade(wire, access, request, { clock, count: (bytes) => options.onBytes?.(bytes) }, signal);
    },
    traffic: (): Traffic => sockets.traffic(),
  };
}
