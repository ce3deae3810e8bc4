/** Every limit of the gateway. docs/gateway.md states them. */
export const LIMITS = {
  /** To one device's port, tunnels included. */
  callers: 64,
  tunnelsPerDevice: 32,
  tunnels: 4096,
  /** Connections to all devices' ports from other addresses than the API servers', which leaves those some tunnels. */
  strangers: 3072,
  /** From a caller's connection to its tunnel. The API server gives up on its TLS handshake after 10 s. */
  wakeMs: 8000,
  /** Wake-ups of one device, by one API server or by all strangers, that it does not go on to authorize: a burst, then one in each period. */
  wakes: {
    apiServer: { burst: 16, refillMs: 30_000 },
    stranger: { burst: 8, refillMs: 600_000 },
  },
  /** What a caller may send before the device has authorized it. */
  unauthorizedBytes: 32 << 10,
  /** By now the device has dropped a caller that it did not authorize. */
  unauthorizedMs: 60_000,
  /** A request that gets no reply for this long leads to a ping, and a ping that gets none to an error. */
  replyMs: 3000,
  pingMs: 6000,
  /** After a device has lost its connection, a tunnel that is silent for this long is taken for lost too. */
  silenceMs: 10_000,
  nonceMs: 60_000,
  /** On the gateway's own port. */
  requestMs: 10_000,
  /** Go's clients give a connection up after 90 s. */
  keepAliveMs: 100_000,
  /** Besides one connection for each port of the range and each tunnel. */
  spareConnections: 2048,
} as const;
