/** Only a list's first bytes tell its size and the link's pace. So it is judged in its first seconds, at a small loss. */
import type { Clock } from "../../system/clock.ts";
import type { Response } from "../../transport/channel.ts";
import type { LongList } from "./long-downloads.ts";
import { expectedSize } from "./object-protobuf.ts";

/** How much of the server's minute a list may be expected to take. */
const LIST_LIMIT_MS = 56_000;
/** An object that gzip does not shrink costs no more by watch, so its list must fit with room to spare. */
export const PLAIN_LIST_LIMIT_MS = 45_000;
/**
 * The first stretch gives the size. The second gives the pace only roughly, since what was held up at the start arrives
 * in it. A verdict that is closer than a stretch's error waits for the steady one, which goes on until there is a verdict.
 */
const STRETCHES = {
  first: { leastMs: 3000, error: 1 },
  rough: { leastMs: 5000, error: 0.25 },
  steady: { leastMs: 3000, error: 0.05 },
};
/** At this age of the list, the verdict is given however close it is. */
const LAST_VERDICT_MS = 20_000;
/** A list is long if this much of it is left after the first stretch. */
const LONG_BYTES = 32 << 10;
/** The rest is framing and heartbeats. */
const PAYLOAD_SHARE = 0.93;

/** The list might be cut before its end, or was. */
export class TooSlowForList extends Error {}
/** The list will take long, and so does another download. Side by side, one might be cut. */
export class NotItsTurn extends Error {}

interface Stretch {
  kind: keyof typeof STRETCHES;
  fromMs: number;
  bytes: number;
  linkBytesBefore: number;
  wasShared: boolean;
}

export class ListPace {
  /** Kept until the list has been judged. */
  #chunks: Uint8Array[] | undefined = [];
  #bytes = 0;
  #stretch: Stretch;
  #list: LongList | undefined;

  constructor(
    private readonly response: Response,
    private readonly clock: Clock,
    private readonly askedMs: number,
    private readonly claimTurn: (list: LongList, linkBytesPerMs: number) => boolean,
  ) {
    this.#stretch = this.#newStretch("first");
  }

  /** The reply's body, which throws as soon as it is clear that the list had better be given up. */
  async *body(): AsyncGenerator<Uint8Array> {
    for await (const chunk of this.response.body) {
      this.#bytes += chunk.length;
      this.#stretch.bytes += chunk.length;
      this.#stretch.wasShared ||= !this.#isAlone();
      this.#chunks?.push(chunk);
      const spanMs = this.clock.monotonicMs() - this.#stretch.fromMs;
      if (this.#chunks && spanMs >= STRETCHES[this.#stretch.kind].leastMs) {
        await this.#judge(Buffer.concat(this.#chunks), spanMs);
      }
      yield chunk;
    }
  }

  async #judge(beginning: Buffer, spanMs: number): Promise<void> {
    const { kind, bytes, linkBytesBefore, wasShared } = this.#stretch;
    const ageMs = this.clock.monotonicMs() - this.askedMs;
    const linkBytesPerMs = (this.#linkBytes() - linkBytesBefore) / spanMs;
    // A pod's other calls slow the list at first. Unless another download goes on, it will have the link to itself.
    const isAlone = this.#isAlone();
    const bytesPerMs = Math.max(bytes / spanMs, isAlone ? PAYLOAD_SHARE * linkBytesPerMs : 0);
    const isGzipped = this.response.header("content-encoding") === "gzip";
    const { wireBytes, plainBytes } = await expectedSize(beginning, isGzipped).catch(() => ({
      wireBytes: 0,
      plainBytes: 0,
    }));
    const leftBytes = (): number => wireBytes - this.#bytes;
    const totalMs = ageMs + leftBytes() / bytesPerMs;
    if (!this.#list) {
      if (isAlone && wireBytes > 0.9 * plainBytes && totalMs > PLAIN_LIST_LIMIT_MS) throw new TooSlowForList();
      this.#list = { leftBytes, dueMs: this.askedMs + LIST_LIMIT_MS, hasTime: false };
      if (leftBytes() > LONG_BYTES && !this.claimTurn(this.#list, linkBytesPerMs)) throw new NotItsTurn();
      this.#stretch = this.#newStretch("rough");
      return;
    }
    const error = ageMs < LAST_VERDICT_MS ? STRETCHES[kind].error : 0;
    if (this.#list.hasTime || totalMs <= LIST_LIMIT_MS * (1 - error)) this.#chunks = undefined;
    else if (wasShared && error > 0) this.#stretch = this.#newStretch("rough");
    else if (totalMs > LIST_LIMIT_MS * (1 + error)) throw new TooSlowForList();
    else if (kind === "rough") this.#stretch = this.#newStretch("steady");
  }

  #newStretch(kind: Stretch["kind"]): Stretch {
    return { kind, fromMs: this.clock.monotonicMs(), bytes: 0, linkBytesBefore: this.#linkBytes(), wasShared: false };
  }

  #linkBytes(): number {
    return this.response.link?.().receivedBytes ?? 0;
  }

  #isAlone(): boolean {
    return (this.response.link?.().transfers ?? 1) === 1;
  }
}
