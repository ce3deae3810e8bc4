import { Slots, Wakeup } from "../../system/async.ts";
import type { Random } from "../../system/backoff.ts";
import { Backoff } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import type { PodRecord } from "./record.ts";
import type { CheckpointStore } from "./store.ts";

const RETRY = { firstMs: 250, capMs: 60_000 };

/** Keeps one pod's checkpoint entry up to date. */
export class Checkpointer {
  readonly #wakeup = new Wakeup();
  readonly #turns = new Slots(1);
  #wanted: PodRecord | undefined;
  #saved: PodRecord | undefined;

  constructor(
    private readonly parts: { clock: Clock; random: Random; checkpoints: CheckpointStore },
    private readonly uid: string,
  ) {}

  /** The entry holds all that is known. */
  get isCurrent(): boolean {
    return this.#saved !== undefined && this.#saved === this.#wanted;
  }

  /** The caller owes that nothing in `record` is changed afterwards. */
  keep(record: PodRecord): void {
    if (Bun.deepEquals(record, this.#wanted)) return;
    this.#wanted = record;
    this.#wakeup.ring();
  }

  /** Says whether all that it has been given is stored. If not, the store has reported the problem. */
  async flush(signal: AbortSignal): Promise<boolean> {
    const endTurn = await this.#turns.take(signal);
    const record = this.#wanted;
    if (record && !this.isCurrent && (await this.parts.checkpoints.save(record, signal))) this.#saved = record;
    endTurn();
    return record !== undefined && record === this.#saved;
  }

  async remove(signal: AbortSignal): Promise<void> {
    this.#wanted = undefined;
    const endTurn = await this.#turns.take(signal);
    await this.parts.checkpoints.remove(this.uid).finally(endTurn);
  }

  async run(signal: AbortSignal): Promise<never> {
    const { clock, random } = this.parts;
    const backoff = new Backoff(random, RETRY.firstMs, RETRY.capMs);
    for (;;) {
      await this.flush(signal);
      if (this.isCurrent) backoff.reset();
      await this.#wakeup.wait(clock, this.isCurrent || !this.#wanted ? Infinity : backoff.nextMs(), signal);
    }
  }
}
