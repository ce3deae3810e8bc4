import type { Clock } from "../../system/clock.ts";

/**
 * One read of the API server that many pods share. Reads never overlap, so their answers come in the cluster's order,
 * and all who ask while one is under way share the next.
 */
export class SharedRead<T> {
  /** When the last read that succeeded began. */
  confirmedAtMs = -Infinity;
  /** It begins at Infinity while it waits for the one before. */
  #last: { begunAtMs: number; answer: Promise<T> } | undefined;
  #unfinished = 0;

  constructor(
    private readonly clock: Clock,
    private readonly read: () => Promise<T>,
  ) {}

  get isIdle(): boolean {
    return this.#unfinished === 0;
  }

  /** The answer of a read that began no earlier than `sinceMs`. */
  since(sinceMs: number): Promise<T> {
    const earlier = this.#last;
    if (earlier && earlier.begunAtMs >= sinceMs) return earlier.answer;
    const begin = async (): Promise<T> => {
      next.begunAtMs = this.clock.monotonicMs();
      try {
        const answer = await this.read();
        this.confirmedAtMs = next.begunAtMs;
        return answer;
      } catch (error) {
        if (this.#last === next) this.#last = undefined;
        throw error;
      } finally {
        this.#unfinished--;
      }
    };
    const next = { begunAtMs: Infinity, answer: (earlier?.answer ?? Promise.resolve()).then(begin, begin) };
    this.#last = next;
    this.#unfinished++;
    return next.answer;
  }

  /** Has the next caller read afresh, unless a read is under way. */
  forget(): void {
    if (this.isIdle) this.#last = undefined;
  }
}
