import type { TrustedTime } from "../pki/trusted-time.ts";
import { hasCode, ProblemError } from "../problems/problem.ts";
import { abortable, onAbort, Topic, Wakeup, withDeadline } from "../system/async.ts";
import { Backoff, handshakeBackoff } from "../system/backoff.ts";
import type { System } from "../system/system.ts";
import { formatDuration } from "../values/duration.ts";
import type { Access, CredentialSource } from "./access.ts";
import { buffered, type Channel, type Request, type Response } from "./channel.ts";
import { connectDespiteClock } from "./clock-diagnosis.ts";
import { lostError } from "./dial-errors.ts";
import type { DialOptions, Network } from "./network.ts";
import { Session } from "./session.ts";

/** Why a connection gave way to another. These appear in `/status` and as a metric's label. */
export type ReconnectCause = "unresponsive" | "renewals-failing" | "closed" | "goaway" | "credential-changed";

export interface LinkParts {
  system: Pick<System, "clock" | "random">;
  network: Network;
  time: TrustedTime;
  credentials: CredentialSource;
  /** The longest pause between dials that cost next to nothing, such as refused ones. */
  maxRedialMs: number;
  metered?: boolean;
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

/** A pause between dials with one credential. */
interface Gate {
  opensMs: number;
  access: Access;
  /** The failure that led to it. */
  cause(): unknown;
}

/** The agent's one connection to the API server: dialled when needed, paced when failing, and replaced as a whole. */
export class Link implements Channel {
  readonly connected = new Topic();
  readonly reconnected = new Topic<ReconnectCause>();
  readonly #sessions = new Set<Session>();
  /** Connections that got a GOAWAY. Their watches go on until there is a new one to move to. */
  readonly #goneAway = new Set<Session>();
  readonly #cheap: Backoff;
  readonly #costly: Backoff;
  readonly #gateOpened = new Wakeup();
  #current: Session | undefined;
  #dialing: Promise<void> | undefined;
  #gate: Gate | undefined;
  #lastEnd: { cause: ReconnectCause; address: string } | undefined;
  #timeouts = 0;

  constructor(private readonly parts: LinkParts) {
    this.#cheap = new Backoff(parts.system.random, 250, parts.maxRedialMs);
    this.#costly = handshakeBackoff(parts.system.random, parts.metered);
    onAbort(parts.signal, () => this.#closeAll(new ProblemError("connection-lost", "the agent is stopping")));
  }

  get current(): Session | undefined {
    return this.#current;
  }

  send(request: Request, signal: AbortSignal): Promise<Response> {
    return this.sendWith((session) => session.send(request, signal), signal);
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

  /** Dials a connection beside the current one. The caller owes `install` or `close`. */
  async open(access: Access, signal: AbortSignal, avoid?: string): Promise<Session> {
    const { network, time, onStep, system } = this.parts;
    const startedMs = system.clock.monotonicMs();
    // Every third try is patient, or a link that is slower than the timeout would never connect.
    const stepTimeoutMs = this.#timeouts % 3 === 2 ? 3 * STEP_TIMEOUT_MS : STEP_TIMEOUT_MS;
    const options = { stepTimeoutMs, avoid, onStep, time };
    const connection = await connectDespiteClock(network, system.clock, access, options, signal).catch(
      (error: unknown) => {
        if (hasCode(error, "connection-timeout")) this.#timeouts++;
        throw error;
      },
    );
    this.#timeouts = 0;
    const session = new Session(connection, access, system.clock.monotonicMs() - startedMs, system.clock, time);
    this.#sessions.add(session);
    connection.onEnd((how) => this.#ended(session, how));
    if (signal.aborted || this.parts.signal.aborted) session.close();
    signal.throwIfAborted();
    return session;
  }

  /** Runs `work` on a new connection, which is closed afterwards unless `work` installed it. */
  tryOut<T>(
    access: Access,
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

  /** Makes `session` the connection. A failed predecessor is force-closed; a sound one may finish its calls. */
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
    for (const old of [...this.#goneAway, ...(replaced ? [replaced] : [])]) {
      if (cause === "unresponsive" || cause === "renewals-failing") old.close();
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
    this.#lastEnd = { cause: "unresponsive", address: session.connection.remoteAddress };
    const reason = new ProblemError("connection-timeout", `${session.access.endpoint.server.host} stopped answering`);
    for (const old of [...this.#goneAway, session]) old.close(reason);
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
      const avoid = this.#lastEnd?.cause === "unresponsive" ? this.#lastEnd.address : undefined;
      const session = await this.open(access, signal, avoid);
      if (this.#current && this.#current !== before) session.close();
      else this.install(session, "credential-changed");
      if (!this.#current)
        throw new ProblemError("connection-lost", `${access.endpoint.server.host} closed a new connection`);
    } catch (error) {
      const costly = hasCode(error, "clock-wrong", "server-untrusted", "server-name-mismatch", "tls-failed");
      // A server that is down has refused its whole fleet, which short pauses would bring back all at once.
      const spreadMs = hasCode(error, "connection-refused") && this.#lastEnd ? this.parts.maxRedialMs : 0;
      this.#closeGate(access, startedMs, costly, () => error, spreadMs && spreadMs * system.random());
      throw error;
    }
  }

  #closeGate(access: Access, fromMs: number, costly: boolean, cause: Gate["cause"], minMs = 0): void {
    this.#gate = { access, cause, opensMs: fromMs + Math.max(minMs, (costly ? this.#costly : this.#cheap).nextMs()) };
  }

  #ended(session: Session, how: "goaway" | "closed"): void {
    if (how === "goaway" && this.#sessions.has(session)) this.#goneAway.add(session);
    if (how === "closed") for (const set of [this.#sessions, this.#goneAway]) set.delete(session);
    if (session !== this.#current) return;
    this.#current = undefined;
    this.#lastEnd = { cause: how, address: session.connection.remoteAddress };
    const { system, maxRedialMs } = this.parts;
    let fromMs = system.clock.monotonicMs();
    if (fromMs - session.openedMs >= STEADY_MS) {
      this.#cheap.reset();
      this.#costly.reset();
      // A waiting call may be a renewal that met a NAT's reset, and a GOAWAY often goes to one node alone.
      const share = how === "closed" && session.idle ? 1 : 0.5;
      fromMs += system.random() * share * Math.min(MAX_SPREAD_MS, maxRedialMs);
    }
    // The API server sends GOAWAY with each 401, so a rejected credential costs a handshake for every try.
    const costly = session.lastStatus === 401 || (how === "goaway" && session.lastStatus === 0);
    const { host } = session.access.endpoint.server;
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
