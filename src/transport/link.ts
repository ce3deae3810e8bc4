import type { Duplex } from "node:stream";
import type { TrustedTime } from "../pki/trusted-time.ts";
import { hasCode, ProblemError } from "../problems/problem.ts";
import { abortable, onAbort, Topic, Wakeup, withDeadline } from "../system/async.ts";
import { Backoff, handshakeBackoff } from "../system/backoff.ts";
import { messageOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { formatDuration } from "../values/duration.ts";
import type { ConnectionConfig, CredentialSource } from "./access.ts";
import { buffered, type Channel, type Request, type Response } from "./channel.ts";
import { connectDespiteClock } from "./clock-diagnosis.ts";
import { lostError } from "./dial-errors.ts";
import { Endpoints } from "./endpoints.ts";
import type { DialOptions, Network } from "./network.ts";
import { Session } from "./session.ts";
import { firstToSucceed } from "./staggered.ts";

/** Why a connection gave way to another. These appear in `/status` and as a metric's label. */
export type ReconnectCause = "unresponsive" | "renewals-failing" | "closed" | "goaway" | "credential-changed";

export interface LinkParts {
  system: Pick<System, "clock" | "random" | "env">;
  network: Network;
  time: TrustedTime;
  credentials: CredentialSource;
  /** The longest pause between dials that cost next to nothing, such as refused ones. */
  maxRedialMs: number;
  metered?: boolean;
  /** Further endpoints of the same cluster. */
  apiServers?: URL[];
  /** Closes the link for good. */
  signal: AbortSignal;
  onStep?: DialOptions["onStep"];
}

const STEP_TIMEOUT_MS = 7000;
/** A connection that ends sooner counts as a failed dial, which bounds what a flapping link costs. */
const STEADY_MS = 10_000;
/** A server that stops drops all its nodes in the same instant. Their first dials are spread over up to this long. */
const MAX_SPREAD_MS = 7000;
/** A request that waited longer for the next dial would time out, and the timeout would hide the real cause. */
const MAX_GATE_WAIT_MS = 14_000;
const EARLY_SILENCE_MS = 60_000;

/** A pause between dials with one credential. */
interface Gate {
  opensMs: number;
  access: ConnectionConfig;
  /** The failure that led to it. */
  cause(): unknown;
}

/** The agent's one connection to the API server: dialled when needed, paced when failing, and replaced as a whole. */
export class Link implements Channel {
  readonly connected = new Topic();
  readonly reconnected = new Topic<ReconnectCause>();
  readonly endpoints: Endpoints;
  readonly #sessions = new Set<Session>();
  /** Connections that got a GOAWAY. Their watches go on until there is a new one to move to. */
  readonly #goneAway = new Set<Session>();
  readonly #cheap: Backoff;
  readonly #costly: Backoff;
  readonly #gateOpened = new Wakeup();
  #current: Session | undefined;
  #dialing: Promise<void> | undefined;
  #gate: Gate | undefined;
  #lastEnd: { cause: ReconnectCause; session: Session } | undefined;
  #timeouts = 0;
  /** Connections in a row that fell silent soon after their dial, as they do if only small packets get through. */
  #earlySilences = 0;

  constructor(private readonly parts: LinkParts) {
    this.endpoints = new Endpoints(parts.apiServers ?? [], parts.system.env, parts.system.clock);
    this.#cheap = new Backoff(parts.system.random, 250, parts.maxRedialMs);
    this.#costly = handshakeBackoff(parts.system.random, parts.metered);
    onAbort(parts.signal, () => this.#closeAll(new ProblemError("connection-lost", "the agent is stopping")));
  }

  get current(): Session | undefined {
    return this.#current;
  }

  get isMultiplexed(): boolean {
    return this.#current?.connection.protocol === "h2";
  }

  send(request: Request, signal: AbortSignal): Promise<Response> {
    return this.sendWith((session) => session.send(request, signal), signal);
  }

  /** For a request that the API server passes on. Whoever answers it has no say about the credential. */
  async relay(request: Request, signal: AbortSignal): Promise<Response> {
    return (await this.#acquire(signal)).send({ ...request, isRelayed: true }, signal);
  }

  /** Upgrades a socket of its own, to the API server that is in use. `signal` ends only the wait for it. */
  upgrade(request: Request, timeoutMs: number, parent: AbortSignal): Promise<Duplex> {
    const { network, time, system } = this.parts;
    const late = (): Error => new ProblemError("connection-timeout", `no upgrade in ${formatDuration(timeoutMs)}`);
    return withDeadline(system.clock, timeoutMs, parent, late, async (signal) => {
      const { access, server, connection } = await this.#acquire(signal);
      const to = this.endpoints.each(access).find(({ endpoint }) => endpoint.server.href === server.href) ?? access;
      const options = { stepTimeoutMs: STEP_TIMEOUT_MS, smallSegments: connection.hasSmallSegments ?? false, time };
      if (!network.upgrade) throw new Error("this network has no upgrades");
      return network.upgrade(to, request, options, signal);
    });
  }

  /** Runs `attempt` on the current connection. After a 401 it runs once more, if there is another credential. */
  async sendWith(attempt: (session: Session) => Promise<Response>, signal: AbortSignal): Promise<Response> {
    const { credentials } = this.parts;
    for (let isReplay = false; ; isReplay = true) {
      const session = await this.#acquire(signal);
      const response = await attempt(session);
      if (response.status < 300) credentials.accepted?.(session.access);
      if (response.status !== 401) return response;
      const refusal = await buffered(response);
      // A replay's 401 is told too, or a credential that never worked would pass for one that lasted a while.
      if (!(await credentials.rejected(session.access, signal)) || isReplay) return refusal;
    }
  }

  /** Dials a connection beside the current one, trying last where `suspect` leads. The caller owes `install` or `close`. */
  async open(access: ConnectionConfig, signal: AbortSignal, suspect?: Session): Promise<Session> {
    const { network, time, onStep, system } = this.parts;
    const { clock } = system;
    const options = {
      // Every third try is patient, or a link that is slower than the timeout would never connect.
      stepTimeoutMs: this.#timeouts % 3 === 2 ? 3 * STEP_TIMEOUT_MS : STEP_TIMEOUT_MS,
      avoid: suspect?.connection.remoteAddress,
      smallSegments: this.#earlySilences >= 2,
      time,
    };
    const candidates = this.endpoints.inOrder(access, suspect?.server);
    const unanswered = new Set<ConnectionConfig>();
    const dial = async (to: ConnectionConfig, own: AbortSignal, progressed: () => void): Promise<Session> => {
      const startedMs = clock.monotonicMs();
      const tell: DialOptions["onStep"] = (step, detail) => {
        if (step === "tcp") progressed();
        onStep?.(step, detail);
      };
      unanswered.add(to);
      try {
        const connection = await connectDespiteClock(network, clock, to, { ...options, onStep: tell }, own);
        for (const passed of candidates.slice(0, candidates.indexOf(to))) {
          if (unanswered.has(passed)) this.endpoints.fail(passed.endpoint.server, "it did not answer in time");
        }
        return new Session(connection, access, to.endpoint.server, clock.monotonicMs() - startedMs, clock, time);
      } catch (error) {
        if (!own.aborted) this.endpoints.fail(to.endpoint.server, messageOf(error));
        throw error;
      } finally {
        unanswered.delete(to);
      }
    };
    const session = await firstToSucceed(clock, candidates, dial, (late) => late.close(), signal).catch(
      (error: unknown) => {
        if (hasCode(error, "connection-timeout")) this.#timeouts++;
        throw error;
      },
    );
    const { connection } = session;
    this.#timeouts = 0;
    this.#sessions.add(session);
    connection.onEnd((how) => this.#ended(session, how));
    if (signal.aborted || this.parts.signal.aborted) session.close();
    signal.throwIfAborted();
    return session;
  }

  /** Runs `work` on a new connection, which is closed afterwards unless `work` installed it. */
  tryOut<T>(
    access: ConnectionConfig,
    timeoutMs: number,
    parent: AbortSignal,
    work: (session: Session, signal: AbortSignal) => Promise<T>,
  ): Promise<T> {
    const late = (): Error =>
      new ProblemError(
        "connection-timeout",
        `${access.endpoint.server.host}: no answer in ${formatDuration(timeoutMs)}`,
      );
    return withDeadline(this.parts.system.clock, timeoutMs, parent, late, async (signal) => {
      const session = await this.open(access, signal);
      try {
        return await work(session, signal);
      } finally {
        if (session !== this.#current) session.close();
      }
    });
  }

  /** Makes `session` the connection. Its predecessor is closed once nothing more arrives on it. */
  install(session: Session, cause: ReconnectCause): void {
    if (!this.#sessions.has(session) || this.#goneAway.has(session)) {
      session.retire();
      return;
    }
    const replaced = this.#current;
    const reason = replaced ? cause : this.#lastEnd?.cause;
    this.#current = session;
    this.#gate = undefined;
    this.#lastEnd = undefined;
    const hasFailed = cause === "unresponsive" || cause === "renewals-failing";
    if (replaced && hasFailed) this.#blame(replaced, cause);
    this.endpoints.use(session.server);
    for (const old of [...this.#goneAway, ...(replaced ? [replaced] : [])]) {
      // TCP may pause for a few round trips after a loss, and a dial is a few round trips.
      if (hasFailed) old.giveUp(3 * session.dialMs);
      else old.retire();
    }
    this.#gateOpened.ring();
    this.connected.publish();
    if (reason) this.reconnected.publish(reason);
  }

  /** Gives up on a connection that shows no sign of life, though there is no other yet. */
  abandon(session: Session): void {
    if (session !== this.#current) return;
    this.#current = undefined;
    this.#lastEnd = { cause: "unresponsive", session };
    this.#blame(session, "unresponsive");
    const reason = new ProblemError("connection-timeout", `${session.server.host} stopped answering`);
    for (const old of [...this.#goneAway, session]) old.close(reason);
  }

  /** Grows with what arrives on `session`, and on the replaced connections that are finishing their transfers. */
  receivedBytes(session: Session): number {
    const counted = [...this.#sessions].filter((each) => each === session || each.isRetired);
    return counted.reduce((sum, each) => sum + each.receivedBytes(), 0);
  }

  /** Ends the pause between dials, because something that could cure the failure has happened. */
  redialNow(): void {
    this.#gate = undefined;
    this.#gateOpened.ring();
  }

  async #acquire(signal: AbortSignal): Promise<Session> {
    for (;;) {
      const access = await this.parts.credentials.current(signal);
      if (this.#current?.access === access) return this.#current;
      const gate = this.#gate?.access === access ? this.#gate : undefined;
      if (gate && gate.opensMs - this.parts.system.clock.monotonicMs() > MAX_GATE_WAIT_MS) throw gate.cause();
      this.#dialing ??= this.#dial().finally(() => {
        this.#dialing = undefined;
      });
      await abortable(this.#dialing, signal);
    }
  }

  /** One dial serves every waiting request, and outlasts any one of them. */
  async #dial(): Promise<void> {
    const { credentials, signal, system } = this.parts;
    let access = await credentials.current(signal);
    while (this.#gate?.access === access && this.#gate.opensMs > system.clock.monotonicMs()) {
      await this.#gateOpened.wait(system.clock, Math.ceil(this.#gate.opensMs - system.clock.monotonicMs()), signal);
      access = await credentials.current(signal);
    }
    if (this.#current?.access === access) return;
    const startedMs = system.clock.monotonicMs();
    const before = this.#current;
    try {
      const suspect = this.#lastEnd?.cause === "unresponsive" ? this.#lastEnd.session : undefined;
      const session = await this.open(access, signal, suspect);
      if (this.#current && this.#current !== before) session.close();
      else this.install(session, "credential-changed");
      if (!this.#current) throw new ProblemError("connection-lost", `${session.server.host} closed a new connection`);
    } catch (error) {
      const costly = hasCode(error, "clock-wrong", "server-untrusted", "server-name-mismatch", "tls-failed");
      // A server that is down has refused its whole fleet, which short pauses would bring back all at once.
      const spreadMs = hasCode(error, "connection-refused") && this.#lastEnd ? this.parts.maxRedialMs : 0;
      this.#closeGate(access, startedMs, costly, () => error, spreadMs && spreadMs * system.random());
      throw error;
    }
  }

  #blame(session: Session, cause: ReconnectCause): void {
    const isEarly = this.parts.system.clock.monotonicMs() - session.openedMs < EARLY_SILENCE_MS;
    this.#earlySilences = cause === "unresponsive" && isEarly ? this.#earlySilences + 1 : 0;
    this.endpoints.fail(session.server, cause === "unresponsive" ? "it stopped answering" : "renewals kept failing");
  }

  #closeGate(access: ConnectionConfig, fromMs: number, costly: boolean, cause: Gate["cause"], minMs = 0): void {
    this.#gate = { access, cause, opensMs: fromMs + Math.max(minMs, (costly ? this.#costly : this.#cheap).nextMs()) };
  }

  #ended(session: Session, how: "goaway" | "closed"): void {
    if (how === "goaway" && this.#sessions.has(session)) this.#goneAway.add(session);
    if (how === "closed") for (const set of [this.#sessions, this.#goneAway]) set.delete(session);
    if (session !== this.#current) return;
    this.#current = undefined;
    this.#lastEnd = { cause: how, session };
    const { system, maxRedialMs } = this.parts;
    let fromMs = system.clock.monotonicMs();
    if (fromMs - session.openedMs >= STEADY_MS) {
      this.#cheap.reset();
      this.#costly.reset();
      // A waiting call may be a renewal that met a NAT's reset, and a GOAWAY often goes to one node alone.
      // With another endpoint to go to, the move must not cost the heartbeat much time.
      const share = how === "closed" && session.idle && !this.endpoints.areSeveral ? 1 : 0.5;
      fromMs += system.random() * share * Math.min(MAX_SPREAD_MS, maxRedialMs);
    }
    // The API server sends GOAWAY with each 401, so a rejected credential costs a handshake for every try.
    const costly = session.lastStatus === 401 || (how === "goaway" && session.lastStatus === 0);
    const { host } = session.server;
    // The 401 itself may come after its GOAWAY.
    this.#closeGate(session.access, fromMs, costly, () =>
      session.lastStatus === 401
        ? new ProblemError("credential-rejected", `${host} answered 401: Unauthorized`)
        : lostError(host),
    );
  }

  #closeAll(reason: Error): void {
    for (const session of this.#sessions) session.close(reason);
  }
}
