/** Shares a slow link among long downloads, so that the API server cuts none of them for the others' sake. */
import { IDLE_MS, Topic } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";

/** A list under way, whose size is known. */
export interface LongList {
  leftBytes(): number;
  /** When it must have ended, so that the API server does not cut it. */
  dueMs: number;
  /** It will end in time though it shares the link, so its own pace need not be judged. */
  hasTime: boolean;
}

/** Lists run side by side if they need no more than this much of the link. The rest is for framing and other calls. */
const LINK_SHARE = 0.8;

/** Nobody knows that a download is long until it has begun. Each that has a turn owes `end`. */
export class LongDownloads {
  readonly #ended = new Topic();
  /** By object. One whose size is not known has the link to itself. */
  readonly #running = new Map<object, LongList | undefined>();

  constructor(private readonly clock: Clock) {}

  /** Says whether the list may go on now. */
  claim(id: object, list: LongList, linkBytesPerMs: number): boolean {
    const others = [...this.#running].filter(([other]) => other !== id).map(([, its]) => its);
    if (others.length > 0) {
      if (!others.every((other) => other !== undefined)) return false;
      const all = [list, ...others];
      const leftBytes = all.reduce((sum, each) => sum + each.leftBytes(), 0);
      const leftMs = Math.min(...all.map(({ dueMs }) => dueMs)) - this.clock.monotonicMs();
      if (leftBytes > LINK_SHARE * linkBytesPerMs * leftMs) return false;
      for (const each of all) each.hasTime = true;
    }
    this.#running.set(id, list);
    return true;
  }

  async awaitTurn(id: object, signal: AbortSignal): Promise<void> {
    this.end(id);
    while (this.#running.size > 0) await this.#ended.next(this.clock, IDLE_MS, signal);
    this.#running.set(id, undefined);
  }

  end(id: object): void {
    if (this.#running.delete(id)) this.#ended.publish();
  }
}
