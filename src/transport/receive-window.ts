/**
 * Sizes a window to the link: that of HTTP/2's streams, or on HTTP/1.1 TCP's own. It bounds what a download can queue
 * ahead of a heartbeat's reply: about a second's worth, whatever the rate. It starts small, and grows fourfold with each
 * round trip on a fast link.
 */
import type { Cancel, Clock } from "../system/clock.ts";
import type { Request } from "./channel.ts";

export const FIRST_WINDOW_BYTES = 8 << 10;
const MIN_WINDOW_BYTES = 2 << 10;
const MAX_WINDOW_BYTES = 1 << 20;
const QUEUE_MS = 1000;
const MAX_ROUND_TRIP_MS = 4000;
/** What waited behind a lost packet comes all at once. Split between two rounds, it would falsify the rate of both. */
const BURST_MS = 20;
/** After this long without a download, the link's rate is no longer known. */
const IDLE_MS = 10_000;

export interface Reply {
  /** Its headers have come. */
  began(): void;
  arrived(bytes: number): void;
  close(): void;
}

export class ReceiveWindow {
  #bytes = FIRST_WINDOW_BYTES;
  #roundTripMs: number;
  #bytesPerMs = 0;
  /** What downloads have brought since the window was last judged. */
  #round: { fromMs: number; bytes: number } | undefined;
  #isRoundEnding = false;
  /** The streams that have brought data lately. */
  readonly #streams = new Map<Reply, { bytes: number; lastMs: number }>();
  #isMakingRoom = false;
  /** Counts the headers and the pieces of data of all replies. */
  #arrivals = 0;

  constructor(
    private readonly clock: Clock,
    roundTripMs: number,
    private readonly resize: (bytes: number) => void,
  ) {
    this.#roundTripMs = Math.min(MAX_ROUND_TRIP_MS, roundTripMs);
  }

  get bytes(): number {
    return this.#bytes;
  }

  /** Slows the downloads to a trickle until the result is called, so that a new connection's handshake meets no queue. */
  makeRoom(): Cancel {
    this.#forgetIdle();
    if (![...this.#streams.values()].some(({ bytes }) => bytes >= MIN_WINDOW_BYTES) || this.#isMakingRoom)
      return (): void => {};
    const before = this.#bytes;
    this.#isMakingRoom = true;
    this.#set(MIN_WINDOW_BYTES);
    return (): void => {
      this.#isMakingRoom = false;
      this.#round = undefined;
      this.#set(before);
    };
  }

  /** Follows one request from its start. The caller owes `close`. */
  follow(request: Request): Reply {
    const sentMs = this.clock.monotonicMs();
    const arrivalsBefore = this.#arrivals;
    const reply: Reply = {
      began: () => this.#began(this.clock.monotonicMs() - sentMs, this.#arrivals++ > arrivalsBefore),
      arrived: (bytes) => request.kind === "heartbeat" || this.#arrived(reply, bytes, sentMs),
      close: () => void this.#streams.delete(reply),
    };
    return reply;
  }

  /** A reply counts as a download once it has filled half of a first window. */
  #arrived(reply: Reply, bytes: number, sentMs: number): void {
    const nowMs = this.clock.monotonicMs();
    this.#arrivals++;
    this.#forgetIdle();
    const total = bytes + (this.#streams.get(reply)?.bytes ?? 0);
    this.#streams.set(reply, { bytes: total, lastMs: nowMs });
    if (total < FIRST_WINDOW_BYTES / 2) return;
    this.#round ??= { fromMs: Math.max(sentMs, nowMs - IDLE_MS), bytes: total - bytes };
    this.#round.bytes += bytes;
    if (this.#isRoundEnding || this.#round.bytes < this.#bytes) return;
    this.#isRoundEnding = true;
    this.clock.after(BURST_MS, () => this.#endRound(reply));
  }

  #endRound(reply: Reply): void {
    this.#isRoundEnding = false;
    const [round, stream] = [this.#round, this.#streams.get(reply)];
    if (!round || !stream) return;
    this.#round = { fromMs: stream.lastMs, bytes: 0 };
    this.#bytesPerMs = round.bytes / Math.max(1, stream.lastMs - round.fromMs);
    // A few events in a row are no measure of the link, and no reason to narrow the window.
    const least = stream.bytes > 3 * FIRST_WINDOW_BYTES ? FIRST_WINDOW_BYTES / 2 : FIRST_WINDOW_BYTES;
    const forAll = Math.max(least, this.#bytesPerMs * (QUEUE_MS + 1.5 * this.#roundTripMs));
    const wanted = forAll / Math.max(1, this.#downloads());
    const isFar = wanted > 1.3 * this.#bytes || wanted < this.#bytes / 1.5;
    if (isFar && !this.#isMakingRoom) this.#set(Math.min(wanted, 4 * this.#bytes));
  }

  /**
   * A reply that met no download shows the round trip, and that the rate may have changed since the last one.
   * If it came after others, its time includes its wait behind them, and is only an upper bound.
   */
  #began(tookMs: number, wasQueued: boolean): void {
    this.#forgetIdle();
    if (this.#downloads() > 0 || this.#isMakingRoom) return;
    this.#roundTripMs = Math.min(wasQueued ? this.#roundTripMs : MAX_ROUND_TRIP_MS, tookMs);
    this.#round = undefined;
    this.#set(FIRST_WINDOW_BYTES);
  }

  #downloads(): number {
    return [...this.#streams.values()].filter(({ bytes }) => bytes > FIRST_WINDOW_BYTES).length;
  }

  #forgetIdle(): void {
    const idleFromMs = this.clock.monotonicMs() - IDLE_MS;
    for (const [stream, { lastMs }] of this.#streams) if (lastMs < idleFromMs) this.#streams.delete(stream);
    if (this.#round && this.#round.fromMs < idleFromMs - IDLE_MS) this.#round = undefined;
    if (this.#streams.size === 0) this.#round = undefined;
  }

  #set(wanted: number): void {
    const bytes = Math.round(Math.min(MAX_WINDOW_BYTES, Math.max(MIN_WINDOW_BYTES, wanted)));
    if (bytes !== this.#bytes) this.resize(bytes);
    this.#bytes = bytes;
  }
}
