import type { Settings } from "../../config/settings.ts";
import { isDiskShort } from "../../node/pressure.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import { sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Log } from "../../system/log.ts";
import { orWarn } from "../../system/log.ts";
import type { CgroupManager } from "../cgroups/cgroup-manager.ts";
import type { Host } from "../host/host.ts";
import { endingOf, hasTerminated, isEvicted } from "../plan/lifecycle.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import type { StaticPods } from "../sources/static-pods.ts";
import type { PodWorker } from "../worker/worker.ts";
import type { EvictParts } from "./evict.ts";
import { enforceDiskLimits, evictOne } from "./evict.ts";
import { Reserve } from "./reserve.ts";

type EvictionParts = EvictParts & {
  settings: Pick<Settings, "rootDir">;
  clock: Clock;
  log: Log;
  resources: ResourceMonitor;
  host: Host;
  cgroups: CgroupManager;
  runtimeMonitor: Pick<RuntimeMonitor, "state">;
  statics: Pick<StaticPods, "pods">;
};

const TURN_MS = 10_000;
const COLLECT_EVERY_MS = 60_000;
/** An eviction that takes longer than this holds back no other. */
const EVICTION_WAIT_MS = 30_000;

/** Keeps pods from using up the device. It has garbage collected first, and then evicts one pod a turn. */
export class EvictionManager {
  readonly #reserve: Reserve;
  #collectAtMs = 0;

  constructor(
    private readonly parts: EvictionParts,
    private readonly workers: () => PodWorker[],
    private readonly collectGarbage: (signal: AbortSignal) => Promise<void>,
  ) {
    this.#reserve = new Reserve(parts.host, parts.settings.rootDir);
  }

  async run(signal: AbortSignal): Promise<never> {
    for (;;) {
      await orWarn(this.parts.log, "check memory and disk", this.#turn(signal), signal);
      await sleep(this.parts.clock, TURN_MS, signal);
    }
  }

  async #turn(signal: AbortSignal): Promise<void> {
    const { parts } = this;
    const { clock, log, resources, cgroups, runtimeMonitor, statics } = parts;
    const diskShort = (): boolean => isDiskShort(resources.scarce);
    await resources.measure(await cgroups.podsUsage());
    if (!diskShort()) await orWarn(log, "reserve disk space", this.#reserve.hold(), signal);
    // Until the manifests have been read, nothing can be said to be unused.
    if (runtimeMonitor.state.kind !== "up" || !statics.pods) return;
    const workers = this.workers();
    // What the last eviction frees is not known until it is over.
    const evicting = workers.some((worker) => this.#isBeingEvicted(worker));
    // The pod was killed a turn ago, so it cannot take this room too.
    if (evicting && diskShort()) await orWarn(log, "free disk space", this.#reserve.release(), signal);
    if (resources.scarce[0] === "memory" && !evicting && (await evictOne(parts, workers, "memory", signal))) return;
    if (diskShort() || clock.monotonicMs() >= this.#collectAtMs) {
      this.#collectAtMs = clock.monotonicMs() + COLLECT_EVERY_MS;
      await this.collectGarbage(signal);
      await resources.measure();
    }
    // What finished pods hold goes before any pod that runs.
    const finished = diskShort() ? workers.filter(hasSpaceToReclaim) : [];
    for (const worker of finished) worker.request({ type: "reclaim" });
    const next = resources.scarce.find((name) => name !== "memory");
    if (next && !evicting && finished.length === 0) await evictOne(parts, workers, next, signal);
    await enforceDiskLimits(parts, workers, signal);
  }

  #isBeingEvicted({ lifecycle, handle }: PodWorker): boolean {
    const ending = endingOf(lifecycle);
    if (!ending || !isEvicted(ending) || this.parts.clock.monotonicMs() >= ending.sinceMs + EVICTION_WAIT_MS)
      return false;
    return !hasTerminated(lifecycle) || handle.observed.sandboxes.length > 0;
  }
}

/** Until a pod's end is stored, only its containers show that it must not run again. */
function hasSpaceToReclaim({ lifecycle, handle, admission, isCheckpointed }: PodWorker): boolean {
  const isKept = lifecycle.state === "terminated" && lifecycle.keep === "containers";
  return isKept && handle.observed.sandboxes.length > 0 && (admission !== "admitted" || isCheckpointed);
}
