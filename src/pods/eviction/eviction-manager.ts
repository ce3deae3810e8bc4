import type { Scarce } from "../../node/pressure.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import type { Clock } from "../../system/clock.ts";
import type { CgroupManager } from "../cgroups/cgroup-manager.ts";
import { endingOf, hasTerminated, isEvicted } from "../plan/lifecycle.ts";
import type { PodWorker } from "../worker/worker.ts";
import { chooseVictim, type EvictParts, evict } from "./evict.ts";

export type EvictionParts = EvictParts & {
  clock: Clock;
  resources: ResourceMonitor;
  cgroups: Pick<CgroupManager, "podsUsage">;
};

/** An eviction that takes longer than this holds back no other. */
const EVICTION_WAIT_MS = 30_000;
const STALLED_MS = 5000;

/** Evicts pods when the device is short of something, one at a time. */
export class EvictionManager {
  constructor(
    private readonly parts: EvictionParts,
    private readonly workers: () => PodWorker[],
  ) {}

  /** What the last eviction frees is not known until it is over. */
  get isEvicting(): boolean {
    return this.#agesMs().length > 0;
  }

  /** A pod was killed a while ago, and is still there. */
  get hasStalled(): boolean {
    return this.#agesMs().some((ageMs) => ageMs >= STALLED_MS);
  }

  /** Evicts one pod, if one of those resources is short and its going would help. */
  async relieve(kinds: Scarce[], signal: AbortSignal): Promise<void> {
    const { resources } = this.parts;
    for (const scarce of resources.scarce.filter((name) => kinds.includes(name))) {
      if (this.isEvicting) return;
      const victim = await chooseVictim(this.parts, this.workers(), scarce, signal);
      // Measuring the pods may have taken a minute.
      if (victim && resources.scarce.includes(scarce) && !this.isEvicting) evict(victim.worker, victim.message, true);
    }
  }

  /** How long each eviction that is under way has taken. */
  #agesMs(): number[] {
    return this.workers().flatMap(({ lifecycle, handle }) => {
      const ending = endingOf(lifecycle);
      if (!ending || !isEvicted(ending) || (hasTerminated(lifecycle) && handle.observed.sandboxes.length === 0))
        return [];
      const ageMs = this.parts.clock.monotonicMs() - ending.sinceMs;
      return ageMs < EVICTION_WAIT_MS ? ageMs : [];
    });
  }
}
