import type { TrustedTime } from "../pki/trusted-time.ts";
import { onAbort } from "../system/async.ts";
import type { Cancel, Clock } from "../system/clock.ts";
import type { ConnectionConfig } from "./access.ts";
import { type Channel, ConnectionReplaced, isWatch, type Request, type Response } from "./channel.ts";
import type { Connection } from "./network.ts";

/** How long a retired connection may be silent while requests are still open on it. */
const DRAIN_SILENCE_MS = 10_000;
const NEWLINE = 10;

interface OpenRequest {
  request: Request;
  stop: AbortController;
  /** A call's reply has begun, or a watch is in the middle of an event. */
  isArriving: boolean;
  /** A watch that is to end after this event. */
  isUnwanted: boolean;
}

/** A connection, with what the link must know of it: what is open on it, and whether anything arrives. */
export class Session implements Channel {
  readonly openedMs: number;
  lastStatus = 0;
  readonly #open = new Set<OpenRequest>();
  #replyBytes = 0;
  #spareCalls = false;
  /** On HTTP/1.1 its socket went with it, so the next one's answer says nothing of the watches' sockets. */
  #lostHeartbeat = false;
  #cancelDrain: Cancel | undefined;

  constructor(
    readonly connection: Connection,
    readonly access: ConnectionConfig,
    /** Which of the cluster's endpoints it leads to. */
    readonly server: URL,
    /** How long the dial took. */
    readonly dialMs: number,
    private readonly clock: Clock,
    private readonly time: TrustedTime,
  ) {
    this.openedMs = clock.monotonicMs();
    connection.onEnd((how) => {
      if (how === "closed") this.#cancelDrain?.();
    });
  }

  /** Whether nothing but watches is open. */
  get idle(): boolean {
    return [...this.#open].every(({ request }) => isWatch(request));
  }

  get isRetired(): boolean {
    return this.#cancelDrain !== undefined;
  }

  /** Grows whenever anything arrives. Where the kernel cannot be asked, only what has been read counts. */
  receivedBytes(): number {
    return Math.max(this.connection.receivedBytes(), this.#replyBytes);
  }

  async send(request: Request, signal: AbortSignal): Promise<Response> {
    const isPooledHeartbeat = request.kind === "heartbeat" && !this.connection.ping;
    const isUnanswered = (other: OpenRequest): boolean =>
      other.request.kind === "call" && !other.isArriving && this.#open.has(other);
    const earlier = isPooledHeartbeat ? [...this.#open].filter(isUnanswered) : [];
    const open: OpenRequest = {
      request,
      stop: new AbortController(),
      isArriving: false,
      isUnwanted: false,
    };
    this.#open.add(open);
    let detach: Cancel = () => {};
    const finish = (): void => {
      detach();
      this.#open.delete(open);
      if (this.isRetired && this.#open.size === 0) this.close();
    };
    detach = onAbort(signal, () => {
      open.stop.abort(signal.reason);
      finish();
    });
    const sentMs = this.clock.monotonicMs();
    try {
      const response = await this.connection.send(request, open.stop.signal);
      open.isArriving = !isWatch(request);
      this.#replyBytes++;
      if (request.kind === "call") this.#spareCalls = false;
      // A transfer is reason enough for other requests to be late, and has a deadline of its own.
      if (isPooledHeartbeat && this.#transfers() === 0) {
        this.#overtook(earlier.filter(isUnanswered));
        if (this.#lostHeartbeat) this.#endWatches();
      }
      if (isPooledHeartbeat) this.#lostHeartbeat = false;
      if (!request.isRelayed) {
        this.lastStatus = response.status;
        this.time.observe(response.header("date"), this.clock.monotonicMs() - sentMs, this.connection.validity);
      }
      const link: Response["link"] = () => ({ receivedBytes: this.receivedBytes(), transfers: this.#transfers() });
      return { ...response, link, body: this.#follow(open, response.body, finish) };
    } catch (error) {
      this.#lostHeartbeat ||= isPooledHeartbeat;
      finish();
      throw error;
    }
  }

  /** Ends the watches, so that they resume elsewhere, and closes once the rest has finished or fallen silent. */
  retire(silenceMs: number = DRAIN_SILENCE_MS): void {
    this.#closeAfterSilence(Math.min(silenceMs, DRAIN_SILENCE_MS));
    this.#endWatches();
    if (this.#open.size === 0) this.close();
  }

  /** Like `retire`, for a connection that has failed: only what has begun to arrive is given time. */
  giveUp(silenceMs: number): void {
    for (const open of this.#open) if (!open.isArriving || open.request.kind === "heartbeat") this.#end(open);
    this.retire(silenceMs);
  }

  close(reason: Error = new ConnectionReplaced()): void {
    this.#cancelDrain?.();
    this.connection.forceClose(reason);
  }

  #transfers(): number {
    return [...this.#open].filter((open) => open.isArriving && open.request.kind !== "heartbeat").length;
  }

  #closeAfterSilence(silenceMs: number): void {
    const before = this.receivedBytes();
    this.#cancelDrain?.();
    this.#cancelDrain = this.clock.after(silenceMs, () =>
      this.receivedBytes() === before ? this.close() : this.#closeAfterSilence(DRAIN_SILENCE_MS),
    );
  }

  /**
   * On HTTP/1.1, a heartbeat that overtakes a call has dialled a socket of its own, and so vouches for no other. The
   * call is likely stuck on a dead one, and the watches with it. It may only be slow, so its retry is let finish.
   */
  #overtook(calls: OpenRequest[]): void {
    if (calls.length === 0) return;
    this.#endWatches();
    if (this.#spareCalls) return;
    this.#spareCalls = true;
    for (const call of calls) this.#end(call);
  }

  #endWatches(): void {
    for (const open of this.#open) {
      open.isUnwanted = isWatch(open.request);
      if (open.isUnwanted && !open.isArriving) this.#end(open);
    }
  }

  #end(open: OpenRequest): void {
    this.#open.delete(open);
    open.stop.abort(new ConnectionReplaced());
  }

  async *#follow(open: OpenRequest, body: AsyncIterable<Uint8Array>, finish: () => void): AsyncGenerator<Uint8Array> {
    let isWhole = false;
    try {
      for await (const chunk of body) {
        this.#replyBytes += chunk.length;
        if (isWatch(open.request)) open.isArriving = chunk.at(-1) !== NEWLINE;
        yield chunk;
        if (open.isUnwanted && !open.isArriving) this.#end(open);
      }
      isWhole = true;
    } finally {
      // A reader that stops early wants no more of it sent.
      if (!isWhole) open.stop.abort("unread");
      finish();
    }
  }
}
