/** Lets a few image pulls run at once, one by default, so that on a slow link the first pod need not wait for all. */
import type { Settings } from "../../config/settings.ts";
import { Slots, scoped, sleep } from "../../system/async.ts";
import { parseNetDev } from "../../system/interfaces.ts";
import type { System } from "../../system/system.ts";

/** A pull counts as stuck if the whole device receives less than this, as the runtime tells nothing of its progress. */
const STUCK = { withinMs: 30_000, bytes: 30_000 };
/** Other traffic can hide that a pull is stuck, so none holds the others back for longer than this. */
const MAX_TURN_MS = 600_000;

type PullSettings = Pick<Settings, "serializeImagePulls" | "maxParallelImagePulls">;

/** As for the kubelet, a maximum above 1 is enough to turn serialising off. */
export function parallelPulls({ serializeImagePulls, maxParallelImagePulls }: PullSettings): number {
  if (serializeImagePulls) return 1;
  return maxParallelImagePulls || (serializeImagePulls === false ? Number.POSITIVE_INFINITY : 1);
}

export class PullQueue {
  readonly #turns: Slots;

  constructor(
    settings: PullSettings,
    private readonly system: Pick<System, "clock" | "disk">,
  ) {
    this.#turns = new Slots(parallelPulls(settings));
  }

  /** Runs `pull` in its turn. One that is stuck loses its turn, and goes on beside the next. */
  async run<T>(signal: AbortSignal, pull: () => Promise<T>): Promise<T> {
    const endTurn = await this.#turns.take(signal);
    return scoped(signal, (scope) => {
      this.#untilStuck(scope).then(endTurn, endTurn);
      return pull();
    });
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
