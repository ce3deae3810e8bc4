import type { TrustedTime } from "../pki/trusted-time.ts";
import type { Cancel, Clock } from "../system/clock.ts";
import type { ConnectionConfig } from "./access.ts";
import { type Channel, ConnectionReplaced, type Request, type Response } from "./channel.ts";
import type { Dialled } from "./dial/dial.ts";
import type { Connection } from "./network.ts";
import { OpenRequests } from "./open-requests.ts";

/** How long a retired connection may be silent while requests are still open on it. */
const DRAIN_SILENCE_MS = 10_000;

/** A connection, with what the link must know of it: what is open on it, and whether anything arrives. */
export class Session implements Channel {
  readonly connection: Connection;
  /** The attempt that made it. */
  readonly attempt: Dialled["attempt"];
  readonly dialMs: number;
  readonly openedMs: number;
  lastStatus = 0;
  /** Set once it takes no new requests. */
  end: "goaway" | "closed" | undefined;
  readonly #requests: OpenRequests;
  #cancelDrain: Cancel | undefined;

  constructor(
    { connection, attempt, tookMs }: Dialled,
    readonly config: ConnectionConfig,
    private readonly clock: Clock,
    private readonly time: TrustedTime,
  ) {
    this.connection = connection;
    this.attempt = attempt;
    this.dialMs = tookMs;
    this.openedMs = clock.monotonicMs();
    this.#requests = new OpenRequests(connection);
    this.#requests.finished.subscribe(() => this.#closeIfDrained());
    connection.onEnd((how) => {
      if (this.end !== "closed") this.end = how;
      if (how === "closed") this.#cancelDrain?.();
    });
  }

  /** Which of the cluster's endpoints it leads to. */
  get server(): URL {
    return this.attempt.config.endpoint.server;
  }

  get isRetired(): boolean {
    return this.#cancelDrain !== undefined;
  }

  /** Grows whenever anything arrives. Where the kernel cannot be asked, only what has been read counts. */
  receivedBytes(): number {
    return Math.max(this.connection.receivedBytes(), this.#requests.readBytes);
  }

  async send(request: Request, signal: AbortSignal): Promise<Response> {
    const sentMs = this.clock.monotonicMs();
    const response = await this.#requests.send(request, signal);
    if (!request.isRelayed) {
      this.lastStatus = response.status;
      this.time.observe(response.header("date"), this.clock.monotonicMs() - sentMs, this.connection.validity);
    }
    return { ...response, link: () => ({ receivedBytes: this.receivedBytes(), transfers: this.#requests.transfers }) };
  }

  /** Ends the watches, so that they resume elsewhere, and closes once the rest has finished or fallen silent. */
  retire(silenceMs: number = DRAIN_SILENCE_MS): void {
    this.#closeAfterSilence(Math.min(silenceMs, DRAIN_SILENCE_MS));
    this.#requests.endWatches();
    this.#closeIfDrained();
  }

  /** Like `retire`, for a connection that has failed: only what has begun to arrive is given time. */
  giveUp(silenceMs: number): void {
    for (const open of this.#requests.all()) {
      if (!open.isArriving || open.request.kind === "heartbeat") this.#requests.end(open);
    }
    this.retire(silenceMs);
  }

  close(reason: Error = new ConnectionReplaced()): void {
    this.#cancelDrain?.();
    this.connection.forceClose(reason);
  }

  #closeIfDrained(): void {
    if (this.isRetired && this.#requests.all().length === 0) this.close();
  }

  #closeAfterSilence(silenceMs: number): void {
    const before = this.receivedBytes();
    this.#cancelDrain?.();
    this.#cancelDrain = this.clock.after(silenceMs, () =>
      this.receivedBytes() === before ? this.close() : this.#closeAfterSilence(DRAIN_SILENCE_MS),
    );
  }
}
