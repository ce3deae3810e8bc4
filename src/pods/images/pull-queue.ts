/** Lets a few image pulls run at once, one by default, so that on a slow link the first pod need not wait for all. */
import type { Settings } from "../../config/settings.ts";
import { onAbort, Slots, scoped, sleep, Topic } from "../../system/async.ts";
import { parseNetDev } from "../../system/interfaces.ts";
import type { System } from "../../system/system.ts";

/** A pull counts as stuck if the whole device receives less than this, which any runtime lets one see. */
const STUCK = { withinMs: 30_000, bytes: 30_000 };
/** Other traffic can hide that a pull is stuck, so none holds the others back for longer than this. */
const MAX_TURN_MS = 600_000;
const PAUSED = "paused for a pod's pull";

type PullSettings = Pick<Settings, "serializeImagePulls" | "maxParallelImagePulls">;

/** As for the kubelet, a maximum above 1 is enough to turn serialising off. */
export function parallelPulls({ serializeImagePulls, maxParallelImagePulls }: PullSettings): number {
  if (serializeImagePulls) return 1;
  return maxParallelImagePulls || (serializeImagePulls === false ? Number.POSITIVE_INFINITY : 1);
}

export class PullQueue {
  readonly #turns: Slots;
  /** How many pulls keep those in the background waiting. */
  #urgent = 0;
  readonly #urgentChanged = new Topic();

  constructor(
    settings: PullSettings,
    private readonly system: Pick<System, "clock" | "disk">,
  ) {
    this.#turns = new Slots(parallelPulls(settings));
  }

  /** Runs `pull` in its turn. One that is stuck loses its turn, and goes on beside the next. */
  async run<T>(signal: AbortSignal, pull: (signal: AbortSignal) => Promise<T>, isUrgent = true): Promise<T> {
    this.#countUrgent(Number(isUrgent));
    try {
      const endTurn = await this.#turns.take(signal);
      return await scoped(signal, (scope) => {
        this.#untilStuck(scope).then(endTurn, endTurn);
        return pull(scope);
      });
    } finally {
      this.#countUrgent(-Number(isUrgent));
    }
  }

  /** Runs `pull` once no urgent one is left, and takes no turn from any. If it can resume, it pauses for each that comes. */
  async runWhenIdle<T>(signal: AbortSignal, pull: (signal: AbortSignal) => Promise<T>, canResume: boolean): Promise<T> {
    for (;;) {
      while (this.#urgent > 0) await this.#urgentChanged.next(this.system.clock, Infinity, signal);
      try {
        return await scoped(signal, (scope, abort) => {
          const pause = (): void => void (canResume && this.#urgent > 0 && abort(PAUSED));
          onAbort(scope, this.#urgentChanged.subscribe(pause));
          return pull(scope);
        });
      } catch (error) {
        if (error !== PAUSED) throw error;
      }
    }
  }

  #countUrgent(change: number): void {
    this.#urgent += change;
    this.#urgentChanged.publish();
  }

  async #untilStuck(signal: AbortSignal): Promise<void> {
    for (let waitedMs = 0; waitedMs < MAX_TURN_MS; waitedMs += STUCK.withinMs) {
      const before = await this.#receivedBytes();
      await sleep(this.system.clock, STUCK.withinMs, signal);
      if (Math.abs((await this.#receivedBytes()) - before) < STUCK.bytes) return;
    }
  }

  /** On every interface but loopback and those that lead to pods. */
  async #receivedBytes(): Promise<number> {
    const table = await this.system.disk.read("/proc/net/dev", 1 << 20).catch(() => "");
    return parseNetDev(table.toString())
      .filter(({ name }) => !/^(lo$|veth|cali|lxc|cni)/.test(name))
      .reduce((sum, { rxBytes }) => sum + rxBytes, 0);
  }
}
