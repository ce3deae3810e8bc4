/** The states of the link, and the one function that moves between them. Time and chance enter as values. */
import { LASTING_FAILURES } from "../system/backoff.ts";
import type { ConnectionConfig } from "./access.ts";

/** Why a connection gave way to another. These appear in `/status` and as a metric's label. */
export type ReconnectCause = "unresponsive" | "renewals-failing" | "closed" | "goaway" | "credential-changed";

/** What the state needs to know of a connection. */
export interface Opened {
  readonly config: ConnectionConfig;
  readonly openedMs: number;
}

export type Phase<S> =
  /** No connection. The next request dials. */
  | { is: "idle" }
  /**
   * No connection, and no dial with `config` before `untilMs`, or for a heartbeat before `earliestMs`. `error` is the
   * failed dial's, if there was one.
   */
  | { is: "waiting"; untilMs: number; earliestMs: number; config: ConnectionConfig; error?: unknown }
  /** One dial serves every waiting request. */
  | { is: "dialing" }
  | { is: "up"; session: S }
  /** `session` still serves, while a second connection is tried beside it. */
  | { is: "replacing"; session: S; cause: ReconnectCause };

export interface LinkState<S> {
  phase: Phase<S>;
  /** The last connection, until there is another. */
  lost: { session: S; cause: ReconnectCause } | undefined;
  /** Failed dials since the last steady connection. A costly one has paid for a whole handshake. */
  failedDials: { cheap: number; costly: number };
  /** Heartbeats in a row that failed, and those during which not a byte arrived. */
  failedHeartbeats: number;
  silentHeartbeats: number;
  /** When failing heartbeats last had a connection replaced. */
  forcedMs: number;
}

export type LinkEvent =
  /** A request needs a connection with the present credential. */
  | { type: "dial" }
  | { type: "dial-failed"; config: ConnectionConfig; startedMs: number; how: DialFailure; error: unknown }
  /** The peer closed the connection in use, or asked for no more requests on it. */
  | { type: "ended"; how: "closed" | "goaway"; wasRejected: boolean }
  /** Something has happened that could cure the last failure. */
  | { type: "redial-now" }
  | { type: "heartbeat-due" }
  | { type: "suspected"; cause: "unresponsive" | "renewals-failing" }
  /** The trial of a second connection is over. */
  | { type: "cleared" }
  /** One request of the heartbeat is over. */
  | { type: "exchanged"; wasSilent: boolean }
  | { type: "heartbeat"; failed: boolean };

export type DialFailure = "refused" | "cheap" | "costly";

export interface Circumstances {
  nowMs: number;
  /** In [0, 1). */
  random: number;
  /** The longest pause between dials that cost next to nothing, such as refused ones. */
  maxRedialMs: number;
  metered: boolean;
}

/** A connection that ends sooner counts as a failed dial, which bounds what a flapping link costs. */
const STEADY_MS = 10_000;
/** A server that stops drops all its nodes in the same instant. Their first dials are spread over up to this long. */
const MAX_SPREAD_MS = 7000;
/** This many failed heartbeats each get a new connection. Later ones share one for each `SLOW_REDIAL_MS`. */
const EAGER_FAILURES = 5;
const SLOW_REDIAL_MS = 60_000;
/** A connection dialled for this very request is as new as one can be. */
const JUST_DIALLED_MS = 100;

export function initialState<S>(): LinkState<S> {
  return {
    phase: { is: "idle" },
    lost: undefined,
    failedDials: { cheap: 0, costly: 0 },
    failedHeartbeats: 0,
    silentHeartbeats: 0,
    forcedMs: Number.NEGATIVE_INFINITY,
  };
}

export function sessionOf<S>({ phase }: LinkState<S>): S | undefined {
  return "session" in phase ? phase.session : undefined;
}

/** Whether heartbeats have failed so often that a new connection is worth a try, even if this one answers. */
export function isWorthReplacing(state: LinkState<Opened>, nowMs: number): boolean {
  const isDue = state.failedHeartbeats <= EAGER_FAILURES || nowMs - state.forcedMs >= SLOW_REDIAL_MS;
  return state.failedHeartbeats >= 2 && isDue && nowMs - (sessionOf(state)?.openedMs ?? nowMs) > JUST_DIALLED_MS;
}

/** Doubles with each failure up to a cap, and is drawn from the upper half of its range so that a fleet spreads out. */
function pauseMs(cost: "cheap" | "costly", failures: number, { random, maxRedialMs, metered }: Circumstances): number {
  const costlyCapMs = metered && failures >= LASTING_FAILURES ? 600_000 : 60_000;
  const [firstMs, capMs] = cost === "cheap" ? [250, maxRedialMs] : [1000, costlyCapMs];
  return Math.min(capMs, firstMs * 2 ** failures) * (0.5 + random / 2);
}

/** An event that does not apply to the phase changes nothing. */
export function next<S extends Opened>(
  state: LinkState<S>,
  event: LinkEvent | { type: "connected"; session: S },
  circumstances: Circumstances,
): LinkState<S> {
  const { phase } = state;
  const { nowMs, random, maxRedialMs } = circumstances;
  const session = sessionOf(state);
  const isChangingCredential = phase.is === "replacing" && phase.cause === "credential-changed";
  switch (event.type) {
    case "dial":
      return {
        ...state,
        phase: session ? { is: "replacing", session, cause: "credential-changed" } : { is: "dialing" },
      };
    case "connected":
      return { ...state, phase: { is: "up", session: event.session }, lost: undefined, silentHeartbeats: 0 };
    case "dial-failed": {
      if (phase.is !== "dialing" && !isChangingCredential) return state;
      const cost = event.how === "costly" ? "costly" : "cheap";
      // A server that is down has refused its whole fleet, which short pauses would bring back all at once.
      const spreadMs = event.how === "refused" && state.lost ? maxRedialMs * random : 0;
      const untilMs = event.startedMs + Math.max(spreadMs, pauseMs(cost, state.failedDials[cost], circumstances));
      return {
        ...state,
        phase: { is: "waiting", untilMs, earliestMs: untilMs, config: event.config, error: event.error },
        lost: session ? { session, cause: "credential-changed" } : state.lost,
        failedDials: { ...state.failedDials, [cost]: state.failedDials[cost] + 1 },
      };
    }
    case "ended": {
      if (!session) return state;
      const lost = { session, cause: event.how };
      if (isChangingCredential) return { ...state, phase: { is: "dialing" }, lost };
      const wasSteady = nowMs - session.openedMs >= STEADY_MS;
      const failedDials = wasSteady ? { cheap: 0, costly: 0 } : state.failedDials;
      // A fleet's heartbeats are spread already, and dial when they are due. The root evens out the sum of both.
      const spreadMs = wasSteady ? Math.sqrt(random) * Math.min(MAX_SPREAD_MS, maxRedialMs) : 0;
      const cost = event.wasRejected ? "costly" : "cheap";
      const earliestMs = nowMs + pauseMs(cost, failedDials[cost], circumstances);
      return {
        ...state,
        phase: { is: "waiting", untilMs: earliestMs + spreadMs, earliestMs, config: session.config },
        lost,
        failedDials: { ...failedDials, [cost]: failedDials[cost] + 1 },
      };
    }
    case "redial-now":
      return phase.is === "waiting" ? { ...state, phase: { is: "idle" } } : state;
    case "heartbeat-due":
      return phase.is === "waiting" ? { ...state, phase: { ...phase, untilMs: phase.earliestMs } } : state;
    case "suspected": {
      if (phase.is !== "up") return state;
      const forcedMs = event.cause === "renewals-failing" ? nowMs : state.forcedMs;
      return { ...state, phase: { is: "replacing", session: phase.session, cause: event.cause }, forcedMs };
    }
    case "cleared":
      return session && !isChangingCredential ? { ...state, phase: { is: "up", session } } : state;
    case "exchanged":
      if (!session || !event.wasSilent) return { ...state, silentHeartbeats: 0 };
      if (state.silentHeartbeats === 0) return { ...state, silentHeartbeats: 1 };
      return {
        ...state,
        phase: { is: isChangingCredential ? "dialing" : "idle" },
        lost: { session, cause: "unresponsive" },
        silentHeartbeats: 0,
      };
    case "heartbeat":
      return { ...state, failedHeartbeats: event.failed ? state.failedHeartbeats + 1 : 0 };
  }
}
