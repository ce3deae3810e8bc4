/** What keeps pods from using up the device. Each chore is a loop of its own, so a slow one holds up no other. */
import { isDiskShort } from "../node/pressure.ts";
import { type Chore, shared } from "./chore.ts";
import { enforceDiskLimits } from "./eviction/evict.ts";
import { EvictionManager, type EvictionParts } from "./eviction/eviction-manager.ts";
import { Reserve } from "./eviction/reserve.ts";
import type { Images } from "./images/images.ts";
import { OrphanSweeper, type SweeperParts } from "./orphans.ts";
import type { RuntimeMonitor } from "./runtime/runtime-monitor.ts";
import type { StaticPods } from "./sources/static-pods.ts";
import type { PodWorker } from "./worker/worker.ts";

type HousekeepingParts = EvictionParts &
  SweeperParts & {
    runtimeMonitor: Pick<RuntimeMonitor, "state">;
    images: Pick<Images, "collect" | "snapshots">;
    statics: Pick<StaticPods, "pods">;
  };

interface KnownPods {
  workers: ReadonlyMap<string, PodWorker>;
  isUnknown(uid: string): boolean;
}

const CHECK_MS = 10_000;
const COLLECT_MS = 60_000;

/** Until a pod's end is stored, only its containers show that it must not run again. */
function hasSpaceToReclaim({ lifecycle, handle, admission, isCheckpointed }: PodWorker): boolean {
  const isKept = lifecycle.state === "terminated" && lifecycle.keep === "containers";
  return isKept && handle.observed.sandboxes.length > 0 && (admission !== "admitted" || isCheckpointed);
}

/** By the name of their loop. */
export function housekeeping(parts: HousekeepingParts, pods: KnownPods): Record<string, Chore> {
  const { settings, host, checkpoints, resources, cgroups, runtimeMonitor, statics, images } = parts;
  const workers = (): PodWorker[] => [...pods.workers.values()];
  const eviction = new EvictionManager(parts, workers);
  const orphans = new OrphanSweeper(parts, (uid) => pods.isUnknown(uid));
  const collectImages = shared((signal) => images.collect(signal));
  const sweepOrphans = shared((signal) => orphans.sweep(signal));
  const reserve = new Reserve(host.files, settings.rootDir);
  // Until the manifests have been read, nothing can be said to be unused.
  const arePodsKnown = (): boolean => runtimeMonitor.state.kind === "up" && statics.pods !== undefined;

  async function guardMemory(signal: AbortSignal): Promise<void> {
    await resources.measure(await cgroups.podsUsage());
    if (arePodsKnown()) await eviction.relieve(["memory", "pids"], signal);
  }

  async function keepReserve(): Promise<void> {
    if (!isDiskShort(resources.scarce)) await reserve.hold();
    // The pod has been killed, so it cannot take this room too.
    else if (eviction.hasStalled) await reserve.release();
  }

  /** What nothing needs goes before any pod that runs. The chores that clear it report their own failures. */
  async function guardDisk(signal: AbortSignal): Promise<void> {
    if (!isDiskShort(resources.scarce)) return;
    await Promise.allSettled([sweepOrphans(signal), collectImages(signal)]);
    await resources.measure();
    const finished = isDiskShort(resources.scarce) ? workers().filter(hasSpaceToReclaim) : [];
    for (const worker of finished) worker.request({ type: "reclaim" });
    if (finished.length === 0) await eviction.relieve(["ephemeral-storage", "inodes"], signal);
  }

  const flushImages = (signal: AbortSignal): Promise<void> => images.snapshots.flush(signal);
  const limitDisk = (signal: AbortSignal): Promise<void> => enforceDiskLimits(parts, workers(), signal);
  return {
    resources: { what: "watch the device's memory", everyMs: CHECK_MS, work: guardMemory },
    "disk-reserve": { what: "keep a little disk space in reserve", everyMs: CHECK_MS, work: keepReserve },
    "stored-objects": { what: "store objects", everyMs: CHECK_MS, work: () => checkpoints.objects.flush() },
    "disk-pressure": { what: "relieve the disk", everyMs: CHECK_MS, canBegin: arePodsKnown, work: guardDisk },
    "disk-limits": { what: "check pods' limits on disk", everyMs: CHECK_MS, canBegin: arePodsKnown, work: limitDisk },
    "image-gc": { what: "remove unused images", everyMs: COLLECT_MS, canBegin: arePodsKnown, work: collectImages },
    "image-flush": {
      what: "flush new images to the disk",
      everyMs: COLLECT_MS,
      canBegin: arePodsKnown,
      work: flushImages,
    },
    orphans: { what: "clear what pods left behind", everyMs: COLLECT_MS, canBegin: arePodsKnown, work: sweepOrphans },
  };
}
