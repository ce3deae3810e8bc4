import { join } from "node:path";
import { KUBELETS_ROOT } from "../config/options.ts";
import type { Settings } from "../config/settings.ts";
import type { Clock } from "../system/clock.ts";
import type { CgroupManager } from "./cgroups/cgroup-manager.ts";
import type { CheckpointStore } from "./checkpoint/store.ts";
import { forEachDespiteFailures } from "./chore.ts";
import { freeBlankLeases } from "./executor/cni-leases.ts";
import type { Host } from "./host/host.ts";
import { isPathSafe, podsFolder } from "./layout.ts";

export interface SweeperParts {
  settings: Pick<Settings, "rootDir" | "kubeletDir" | "podLogsDir">;
  clock: Clock;
  host: Pick<Host, "files" | "kubelet">;
  checkpoints: CheckpointStore;
  cgroups: Pick<CgroupManager, "emptyPodUids" | "release">;
}

/** Listing them takes dozens of reads, and one is left behind only by a crash or a fault. */
const LIST_CGROUPS_MS = 3_600_000;

/** An API server's, or a static pod's. */
const UID = /^[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12}$/;
/** All that limpet or a kubelet puts in a pod's folder. */
const POD_FILES = new Set(["adopted", "containers", "etc-hosts", "mounts", "plugins", "volume-subpaths", "volumes"]);

/** Removes the folders, cgroups, addresses and checkpoint entries of pods that nothing knows of any more. */
export class OrphanSweeper {
  #cgroups = { uids: new Set<string>(), listAtMs: 0 };
  #hasFreedLeases = false;

  constructor(
    private readonly parts: SweeperParts,
    private readonly isUnknown: (uid: string) => boolean,
  ) {}

  sweep(signal: AbortSignal): Promise<void> {
    const { settings, checkpoints } = this.parts;
    // A kubelet mounts a pod's Secrets before the runtime hears of the pod, so only its folder may be left.
    const folders = new Set([podsFolder(settings), join(settings.kubeletDir, "pods")]);
    const sweeps = [
      (): Promise<void> => checkpoints.sweep(this.isUnknown),
      (): Promise<void> => this.#sweepCgroups(),
      ...[...folders].map((folder) => (): Promise<void> => this.#sweepFolder(folder)),
      (): Promise<void> => this.#unmountKubelets(),
      (): Promise<void> => this.#freeLeases(signal),
    ];
    return forEachDespiteFailures(sweeps, (sweep) => sweep());
  }

  /** Only a power cut damages them, so once in the agent's life is enough. */
  async #freeLeases(signal: AbortSignal): Promise<void> {
    if (!this.#hasFreedLeases) await freeBlankLeases(this.parts.host.files, this.parts.clock, signal);
    this.#hasFreedLeases = true;
  }

  async #sweepCgroups(): Promise<void> {
    const { clock, cgroups } = this.parts;
    if (clock.monotonicMs() >= this.#cgroups.listAtMs)
      this.#cgroups = { uids: new Set(await cgroups.emptyPodUids()), listAtMs: clock.monotonicMs() + LIST_CGROUPS_MS };
    const { uids } = this.#cgroups;
    if (![...uids].some(this.isUnknown)) return;
    // One that was empty an hour ago may have been filled since.
    this.#cgroups.uids = uids.intersection(new Set(await cgroups.emptyPodUids()));
    await forEachDespiteFailures(this.#cgroups.uids, async (uid) => {
      if (!this.isUnknown(uid)) return;
      await cgroups.release(uid, undefined);
      this.#cgroups.uids.delete(uid);
    });
  }

  async #sweepFolder(folder: string): Promise<void> {
    const { files } = this.parts.host;
    const { podLogsDir } = this.parts.settings;
    await forEachDespiteFailures((await files.list(folder)).filter(this.isUnknown), async (uid) => {
      if (!(await this.#isPodFolder(folder, uid))) return;
      // Only the logs of a pod that had a folder here are ours to remove.
      const logs = (await files.list(podLogsDir)).filter((name) => name.endsWith(`_${uid}`));
      for (const name of logs) await files.remove(join(podLogsDir, name));
      if (this.isUnknown(uid)) await files.remove(join(folder, uid));
    });
  }

  /** The folder of pods may be a disk of its own, or may have been in use before limpet was given it. */
  async #isPodFolder(folder: string, name: string): Promise<boolean> {
    if (UID.test(name)) return true;
    const inside = isPathSafe(name) && (await this.parts.host.files.list(join(folder, name)).catch(() => undefined));
    return Array.isArray(inside) && inside.every((each) => POD_FILES.has(each));
  }

  /** Under its own name limpet does not own the kubelet's folder, so the files there stay. */
  async #unmountKubelets(): Promise<void> {
    const { files, kubelet } = this.parts.host;
    if ((await files.list(join(KUBELETS_ROOT, "pods"))).some(this.isUnknown))
      await kubelet.unmountLeftovers(KUBELETS_ROOT, this.isUnknown);
  }
}
