/** Every limit of the node API. docs/security.md states them. */
export const LIMITS = {
  connections: 192,
  /** Logs being read, and exec, attach and port-forward sessions. Each takes a connection. */
  streams: 128,
  /** From the connection's start to the end of its first request's headers. Also the slack in later deadlines. */
  requestMs: 10_000,
  /** Between the requests of an authorized caller. Go's clients give a connection up after 90 s. */
  keepAliveMs: 100_000,
  /** A handshake costs a small device about 10 ms, so only this many start in each `handshakeSlotMs`. */
  handshakes: 8,
  handshakeSlotMs: 100,
  reviewMs: 8000,
  /** Reviews under way at once, which leaves the connection to the API server free for everything else. */
  reviews: 4,
  cachedReviews: 256,
  /** Reviews of tokens never seen before cost data and anyone can cause them: a burst, then one in each period. */
  newTokens: { burst: 30, refillMs: 1000, meteredRefillMs: 30_000 },
  runtimeMs: 30_000,
  /** How long a summary waits for the sizes of folders and for the runtime, before it goes without them. */
  statsMs: 5000,
} as const;
