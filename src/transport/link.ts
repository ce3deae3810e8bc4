import type { Duplex } from "node:stream";
import type { TrustedTime } from "../pki/trusted-time.ts";
import { hasCode, ProblemError } from "../problems/problem.ts";
import { abortable, onAbort, Topic, Wakeup, withDeadline } from "../system/async.ts";
import type { System } from "../system/system.ts";
import { formatDuration } from "../values/duration.ts";
import type { ConnectionConfig, CredentialSource } from "./access.ts";
import { buffered, type Channel, type Request, type Response } from "./channel.ts";
import { Dialer, STEP_TIMEOUT_MS } from "./dial/dialer.ts";
import { Endpoints } from "./dial/endpoints.ts";
import { lostError } from "./dial-errors.ts";
import {
  type DialFailure,
  initialState,
  type LinkEvent,
  type LinkState,
  next,
  type ReconnectCause,
  sessionOf,
} from "./link-state.ts";
import type { DialOptions, Network } from "./network.ts";
import type { Session } from "./session.ts";

export type { ReconnectCause };

export interface LinkParts {
  system: Pick<System, "clock" | "random" | "env">;
  network: Network;
  time: TrustedTime;
  credentials: CredentialSource;
  /** The longest pause between dials that cost next to nothing. It is also the lasting pace of handshakes. */
  maxRedialMs: number;
  metered?: boolean;
  /** Further endpoints of the same cluster. */
  apiServers?: URL[];
  /** Closes the link for good. */
  signal: AbortSignal;
  onStep?: DialOptions["onStep"];
}

/** A request that waited longer for the next dial would time out, and the timeout would hide the real cause. */
const MAX_WAIT_MS = 14_000;

function failureOf(error: unknown): DialFailure {
  if (hasCode(error, "clock-wrong", "server-untrusted", "server-name-mismatch", "tls-failed")) return "costly";
  return hasCode(error, "connection-refused") ? "refused" : "cheap";
}

/** The agent's one connection to the API server. link-state.ts decides what becomes of it, and this class acts. */
export class Link implements Channel {
  readonly connected = new Topic();
  readonly reconnected = new Topic<ReconnectCause>();
  readonly endpoints: Endpoints;
  readonly #dialer: Dialer;
  /** Every connection that is not closed yet: the one in use, those on trial, and those that are finishing. */
  readonly #sessions = new Set<Session>();
  readonly #stateChanged = new Wakeup();
  #state: LinkState<Session> = initialState();
  #connecting: Promise<void> | undefined;

  constructor(private readonly parts: LinkParts) {
    const { system, network, time, maxRedialMs, onStep, signal } = parts;
    const { clock } = system;
    this.endpoints = new Endpoints(parts.apiServers ?? [], system.env, clock);
    this.#dialer = new Dialer({ network, clock, time, endpoints: this.endpoints, refillMs: maxRedialMs, onStep });
    onAbort(signal, () => {
      for (const session of this.#sessions) session.close(new ProblemError("connection-lost", "the agent is stopping"));
    });
  }

  get state(): Readonly<LinkState<Session>> {
    return this.#state;
  }

  get current(): Session | undefined {
    return sessionOf(this.#state);
  }

  /** A client certificate shows that no proxy ends TLS on the way. A token would pass through one. */
  get isEndToEnd(): boolean {
    return this.current?.connection.protocol === "h2" && this.current.config.pair !== undefined;
  }

  send(request: Request, signal: AbortSignal): Promise<Response> {
    return this.sendWith((session) => session.send(request, signal), signal);
  }

  /** For a request that the server passes on. Whoever answers it has no say about the credential. */
  async relay(request: Request, signal: AbortSignal): Promise<Response> {
    return (await this.#acquire(signal)).send({ ...request, isRelayed: true }, signal);
  }

  /** Upgrades a socket of its own, to the server that is in use. `signal` ends only the wait for it. */
  upgrade(request: Request, timeoutMs: number, parent: AbortSignal): Promise<Duplex> {
    const { network, time, system } = this.parts;
    const late = (): Error => new ProblemError("connection-timeout", `no upgrade in ${formatDuration(timeoutMs)}`);
    return withDeadline(system.clock, timeoutMs, parent, late, async (signal) => {
      const { config, address, smallSegments } = (await this.#acquire(signal)).attempt;
      return network.upgrade(config, request, { address, smallSegments, stepTimeoutMs: STEP_TIMEOUT_MS, time }, signal);
    });
  }

  /** Runs `attempt` on the current connection. After a 401 it runs once more, if there is another credential. */
  async sendWith(attempt: (session: Session) => Promise<Response>, signal: AbortSignal): Promise<Response> {
    const { credentials } = this.parts;
    for (let isReplay = false; ; isReplay = true) {
      const session = await this.#acquire(signal);
      const response = await attempt(session);
      if (response.status < 300) credentials.accepted?.(session.config);
      if (response.status !== 401) return response;
      const refusal = await buffered(response);
      // A replay's 401 is told too, or a credential that never worked would pass for one that lasted a while.
      if (!(await credentials.rejected(session.config, signal)) || isReplay) return refusal;
    }
  }

  /** Dials a connection beside the current one, trying last where `failed` leads. The caller owes `install` or `close`. */
  async open(config: ConnectionConfig, signal: AbortSignal, failed?: Session): Promise<Session> {
    const resumes = [...this.#sessions].map(({ connection }) => connection.makeRoom());
    const session = await this.#dialer.open(config, failed, signal).finally(() => {
      for (const resume of resumes) resume();
    });
    this.#sessions.add(session);
    session.connection.onEnd((how) => this.#ended(session, how));
    if (signal.aborted || this.parts.signal.aborted) session.close();
    signal.throwIfAborted();
    return session;
  }

  /** Runs `work` on a new connection, which is closed afterwards unless `work` installed it. */
  tryOut<T>(
    config: ConnectionConfig,
    timeoutMs: number,
    parent: AbortSignal,
    work: (session: Session, signal: AbortSignal) => Promise<T>,
  ): Promise<T> {
    const message = `${config.endpoint.server.host}: no answer in ${formatDuration(timeoutMs)}`;
    const late = (): Error => new ProblemError("connection-timeout", message);
    return withDeadline(this.parts.system.clock, timeoutMs, parent, late, async (signal) => {
      const session = await this.open(config, signal);
      try {
        return await work(session, signal);
      } finally {
        // A credential that passes its test is paced by its own life, which may be shorter than the budget allows.
        if (session === this.current) this.#dialer.refund();
        else session.close();
      }
    });
  }

  /** Makes `session` the connection. Its predecessor is closed once nothing more arrives on it. */
  install(session: Session, cause: ReconnectCause): void {
    if (session.end) {
      session.retire();
      return;
    }
    const replaced = this.current;
    const reason = replaced ? cause : this.#state.lost?.cause;
    const hasFailed = cause === "unresponsive" || cause === "renewals-failing";
    this.#move({ type: "connected", session });
    if (replaced && hasFailed) this.#dialer.markFailed(replaced, cause);
    this.endpoints.use(session.server);
    for (const old of this.#withGoneAway(replaced)) {
      // TCP may pause for a few round trips after a loss, and a dial is a few round trips.
      if (hasFailed) old.giveUp(3 * session.dialMs);
      else old.retire();
    }
    this.connected.publish();
    if (reason) this.reconnected.publish(reason);
  }

  /** Moves the state on, and lets go of a connection that the new state has given up. */
  report(event: LinkEvent): void {
    const before = this.current;
    this.#move(event);
    if (!before || this.current) return;
    const cause = this.#state.lost?.cause;
    if (cause === "credential-changed") before.retire();
    if (cause !== "unresponsive") return;
    this.#dialer.markFailed(before, cause);
    const reason = new ProblemError("connection-timeout", `${before.server.host} stopped answering`);
    for (const old of this.#withGoneAway(before)) old.close(reason);
  }

  /** Ends the pause between dials, because something that could cure the failure has happened. */
  redialNow(): void {
    this.report({ type: "redial-now" });
  }

  /** Grows with what arrives on `session`, and on the replaced connections that are finishing their transfers. */
  receivedBytes(session: Session): number {
    const counted = [...this.#sessions].filter((each) => each === session || each.isRetired);
    return counted.reduce((sum, each) => sum + each.receivedBytes(), 0);
  }

  #move(event: LinkEvent | { type: "connected"; session: Session }): void {
    const { system, maxRedialMs, metered = false } = this.parts;
    const { phase } = this.#state;
    const circumstances = { nowMs: system.clock.monotonicMs(), random: system.random(), maxRedialMs, metered };
    this.#state = next(this.#state, event, circumstances);
    if (this.#state.phase !== phase) this.#stateChanged.ring();
  }

  async #acquire(signal: AbortSignal): Promise<Session> {
    for (;;) {
      const config = await this.parts.credentials.current(signal);
      if (this.current?.config === config) return this.current;
      if (this.#waitMs(config) > MAX_WAIT_MS) throw this.#whyWaiting(config);
      this.#connecting ??= this.#connect().finally(() => {
        this.#connecting = undefined;
      });
      await abortable(this.#connecting, signal);
    }
  }

  /** Waits out the pause and dials. It outlasts any one of the requests that wait for it. */
  async #connect(): Promise<void> {
    const { credentials, signal, system } = this.parts;
    let config = await credentials.current(signal);
    while (this.#waitMs(config) > 0) {
      await this.#stateChanged.wait(system.clock, Math.ceil(this.#waitMs(config)), signal);
      config = await credentials.current(signal);
    }
    const [before, { lost }, startedMs] = [this.current, this.#state, system.clock.monotonicMs()];
    if (before?.config === config) return;
    this.report({ type: "dial" });
    try {
      const session = await this.open(config, signal, lost?.cause === "unresponsive" ? lost.session : undefined);
      if (this.current && this.current !== before) return session.close();
      this.install(session, "credential-changed");
      if (session.end) throw new ProblemError("connection-lost", `${session.server.host} closed a new connection`);
    } catch (error) {
      this.report({ type: "dial-failed", config, startedMs, how: failureOf(error), error });
      throw error;
    }
  }

  #waitMs(config: ConnectionConfig): number {
    const { phase } = this.#state;
    return phase.is === "waiting" && phase.config === config
      ? phase.untilMs - this.parts.system.clock.monotonicMs()
      : 0;
  }

  #whyWaiting({ endpoint }: ConnectionConfig): unknown {
    const { phase, lost } = this.#state;
    if (phase.is === "waiting" && phase.error) return phase.error;
    const { host } = lost?.session.server ?? endpoint.server;
    // This is asked only now, since a 401 may come after its GOAWAY.
    if (lost?.session.lastStatus !== 401) return lostError(host);
    return new ProblemError("credential-rejected", `${host} answered 401: Unauthorized`);
  }

  /** The watches of a connection that got a GOAWAY go on until there is a new one to move to. */
  #withGoneAway(session: Session | undefined): Session[] {
    return [...this.#sessions].filter((each) => each === session || each.end === "goaway");
  }

  #ended(session: Session, how: "goaway" | "closed"): void {
    if (how === "closed") this.#sessions.delete(session);
    if (session !== this.current) return;
    this.report({
      type: "ended",
      how,
      // The server sends GOAWAY with each 401, so a rejected credential costs a handshake for every try.
      wasRejected: session.lastStatus === 401 || (how === "goaway" && session.lastStatus === 0),
    });
  }
}
