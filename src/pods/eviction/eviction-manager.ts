import type { Scarce } from "../../node/pressure.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import type { Clock } from "../../system/clock.ts";
import type { CgroupManager } from "../cgroups/cgroup-manager.ts";
import { endingOf, hasStopped, hasTerminated, isEvicted } from "../plan/lifecycle.ts";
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

/** Removing a pod's files from a slow disk may take minutes, and frees no memory. */
function hasFreed({ lifecycle, handle }: PodWorker, scarce: Scarce): boolean {
  if (scarce !== "memory" && scarce !== "pids")
    return hasTerminated(lifecycle) && handle.observed.sandboxes.length === 0;
  const hasFilesInMemory = handle.pod.spec.volumes?.some(({ emptyDir }) => emptyDir?.medium);
  return scarce === "memory" && hasFilesInMemory ? hasTerminated(lifecycle) : hasStopped(lifecycle);
}

/** Evicts pods when the device is short of something, one at a time. */
export class EvictionManager {
  constructor(
    private readonly parts: EvictionParts,
    private readonly workers: () => PodWorker[],
  ) {}

  /** A pod was killed a while ago, and is still there. */
  get hasStalled(): boolean {
    return this.#agesMs("ephemeral-storage").some((ageMs) => ageMs >= STALLED_MS);
  }

  /** Evicts one pod, if one of those resources is short and its going would help. */
  async relieve(kinds: Scarce[], signal: AbortSignal): Promise<void> {
    const { resources } = this.parts;
    for (const scarce of resources.scarce.filter((name) => kinds.includes(name))) {
      if (this.#isEvicting(scarce)) return;
      const victim = await chooseVictim(this.parts, this.workers(), scarce, signal);
      // Measuring the pods may have taken a minute.
      if (victim && resources.scarce.includes(scarce) && !this.#isEvicting(scarce))
        evict(victim.worker, victim.message, true);
    }
  }

  /** What the last eviction frees is not known until it is over. */
  #isEvicting(scarce: Scarce): boolean {
    return this.#agesMs(scarce).length > 0;
  }

  /** How long each eviction has taken that may yet free some of that. */
  #agesMs(scarce: Scarce): number[] {
    return this.workers().flatMap((worker) => {
      const ending = endingOf(worker.lifecycle);
      if (!ending || !isEvicted(ending) || hasFreed(worker, scarce)) return [];
      const ageMs = this.parts.clock.monotonicMs() - ending.sinceMs;
      return ageMs < EVICTION_WAIT_MS ? ageMs : [];
    });
  }
}
