import { join } from "node:path";
import { KUBELETS_ROOT } from "../config/options.ts";
import type { Settings } from "../config/settings.ts";
import type { Clock } from "../system/clock.ts";
import type { CgroupManager } from "./cgroups/cgroup-manager.ts";
import type { CheckpointStore } from "./checkpoint/store.ts";
import type { Host } from "./host/host.ts";
import { podsFolder } from "./layout.ts";

interface SweeperParts {
  settings: Pick<Settings, "rootDir" | "kubeletDir" | "podLogsDir">;
  clock: Clock;
  host: Pick<Host, "files" | "kubelet">;
  checkpoints: CheckpointStore;
  cgroups: Pick<CgroupManager, "emptyPodUids" | "release">;
}

/** Listing them takes dozens of reads, and one is left behind only by a crash or a fault. */
const LIST_CGROUPS_MS = 3_600_000;

/** Removes the folders, cgroups and checkpoint entries of pods that nothing knows of any more. */
export class OrphanSweeper {
  #cgroups = { uids: new Set<string>(), listAtMs: 0 };

  constructor(
    private readonly parts: SweeperParts,
    private readonly isUnknown: (uid: string) => boolean,
  ) {}

  async sweep(signal: AbortSignal): Promise<void> {
    const { isUnknown } = this;
    const { settings, clock, host, checkpoints, cgroups } = this.parts;
    for (const uid of checkpoints.damaged) if (isUnknown(uid)) await checkpoints.remove(uid, signal);
    if (clock.monotonicMs() >= this.#cgroups.listAtMs)
      this.#cgroups = { uids: new Set(await cgroups.emptyPodUids()), listAtMs: clock.monotonicMs() + LIST_CGROUPS_MS };
    for (const uid of this.#cgroups.uids)
      if (isUnknown(uid) && this.#cgroups.uids.delete(uid)) await cgroups.release(uid, undefined);
    // A kubelet mounts a pod's Secrets before the runtime hears of the pod, so only its folder may be left.
    for (const folder of new Set([podsFolder(settings), join(settings.kubeletDir, "pods")])) {
      for (const uid of await host.files.list(folder)) {
        if (!isUnknown(uid)) continue;
        // Only the logs of a pod that had a folder here are ours to remove.
        const logs = (await host.files.list(settings.podLogsDir)).filter((name) => name.endsWith(`_${uid}`));
        for (const name of logs) await host.files.remove(join(settings.podLogsDir, name));
        if (isUnknown(uid)) await host.files.remove(join(folder, uid));
      }
    }
    // Under its own name limpet does not own the kubelet's folder, so the files there stay.
    if ((await host.files.list(join(KUBELETS_ROOT, "pods"))).some(isUnknown))
      await host.kubelet.unmountLeftovers(KUBELETS_ROOT, isUnknown);
  }
}
