import type { TrustedTime } from "../pki/trusted-time.ts";
import { onAbort } from "../system/async.ts";
import type { Cancel, Clock } from "../system/clock.ts";
import type { Access } from "./access.ts";
import { type Channel, ConnectionReplaced, type Request, type Response } from "./channel.ts";
import type { Connection } from "./network.ts";

/** How long a retired connection's calls may take to finish. */
const DRAIN_MS = 10_000;

/** A connection, with what the link must know of it: what is open on it, and when the peer was last heard. */
export class Session implements Channel {
  readonly openedMs: number;
  lastHeardMs: number;
  lastStatus = 0;
  readonly #open = new Map<AbortController, Request["kind"]>();
  /** Calls whose reply has not begun. */
  readonly #unanswered = new Set<AbortController>();
  #spareCalls = false;
  /** On HTTP/1.1 its socket went with it, so the next one's answer says nothing of the watches' sockets. */
  #lostHeartbeat = false;
  #cancelDrain: Cancel | undefined;

  constructor(
    readonly connection: Connection,
    readonly access: Access,
    /** How long the dial took. */
    readonly dialMs: number,
    private readonly clock: Clock,
    private readonly time: TrustedTime,
  ) {
    this.openedMs = clock.monotonicMs();
    this.lastHeardMs = this.openedMs;
    connection.onEnd((how) => {
      if (how === "closed") this.#cancelDrain?.();
    });
  }

  /** Whether nothing but watches is open. */
  get idle(): boolean {
    return [...this.#open.values()].every((kind) => kind === "watch");
  }

  async send(request: Request, signal: AbortSignal): Promise<Response> {
    const own = new AbortController();
    this.#open.set(own, request.kind);
    let detach: Cancel = () => {};
    const finish = (): void => {
      detach();
      this.#open.delete(own);
      this.#unanswered.delete(own);
      if (this.#cancelDrain && this.#open.size === 0) this.close();
    };
    detach = onAbort(signal, () => {
      own.abort(signal.reason);
      finish();
    });
    const sentMs = this.clock.monotonicMs();
    const isPooledHeartbeat = request.kind === "heartbeat" && !this.connection.ping;
    const earlier = isPooledHeartbeat ? [...this.#unanswered] : [];
    if (request.kind === "call") this.#unanswered.add(own);
    try {
      const response = await this.connection.send(request, own.signal);
      this.#unanswered.delete(own);
      if (request.kind === "call") this.#spareCalls = false;
      this.#overtook(earlier.filter((call) => this.#unanswered.delete(call)));
      if (isPooledHeartbeat && this.#lostHeartbeat) this.#endWatches();
      if (isPooledHeartbeat) this.#lostHeartbeat = false;
      this.lastHeardMs = this.clock.monotonicMs();
      this.lastStatus = response.status;
      this.time.observe(response.header("date"), this.lastHeardMs - sentMs, this.connection.validity);
      return { ...response, body: this.#heard(response.body, finish) };
    } catch (error) {
      this.#lostHeartbeat ||= isPooledHeartbeat;
      finish();
      throw error;
    }
  }

  /** Ends the watches now, so that they resume elsewhere, and closes once the calls have finished. */
  retire(): void {
    this.#cancelDrain ??= this.clock.after(DRAIN_MS, () => this.close());
    this.#endWatches();
    if (this.#open.size === 0) this.close();
  }

  close(reason: Error = new ConnectionReplaced()): void {
    this.#cancelDrain?.();
    this.connection.forceClose(reason);
  }

  /**
   * On HTTP/1.1, a heartbeat that overtakes a call has dialled a socket of its own, and so vouches for no other. The
   * call is likely stuck on a dead one, and the watches with it. It may only be slow, so its retry is let finish.
   */
  #overtook(calls: AbortController[]): void {
    if (calls.length === 0) return;
    this.#endWatches();
    if (this.#spareCalls) return;
    this.#spareCalls = true;
    for (const call of calls) call.abort(new ConnectionReplaced());
  }

  #endWatches(): void {
    for (const [request, kind] of this.#open) {
      if (kind !== "watch") continue;
      this.#open.delete(request);
      request.abort(new ConnectionReplaced());
    }
  }

  async *#heard(body: AsyncIterable<Uint8Array>, finish: () => void): AsyncGenerator<Uint8Array> {
    try {
      for await (const chunk of body) {
        this.lastHeardMs = this.clock.monotonicMs();
        yield chunk;
      }
    } finally {
      finish();
    }
  }
}
