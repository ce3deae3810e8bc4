/** What a kubelet left of a pod that limpet has taken over. */

import { join } from "node:path";
import { DEFAULT_ROOT, KUBELETS_ROOT } from "../../config/options.ts";
import type { Settings } from "../../config/settings.ts";
import type { Host } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import { isAlive, type KillReason, type Run } from "../plan/runtime-state.ts";
import { StepError } from "../plan/steps.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import { podRestartPolicy } from "../spec/restart-policy.ts";
import { containerNamed, projectionOf } from "../spec/traits.ts";

interface TakeoverParts {
  settings: Pick<Settings, "kubeletDir">;
  host: Pick<Host, "kubelet" | "files">;
  runtimeMonitor: Pick<RuntimeMonitor, "state">;
}

/** Every pod's folder of the kubelet's has this one. It is removed last, so it shows that there is work to do. */
const MARKER = "plugins";

export class Takeover {
  #folder: string | undefined;
  #adoptedFrom: string | undefined;

  constructor(
    private readonly parts: TakeoverParts,
    private readonly handle: PodHandle,
    private readonly kill: (runId: string, reason: KillReason) => void,
  ) {}

  get isDue(): boolean {
    return this.parts.runtimeMonitor.state.kind === "up" && this.#adoptedFrom !== this.#kubeletsFolder();
  }

  /** Makes the kubelet's volumes the pod's own, and says whether there were any. It must come before their set-up. */
  async adoptVolumes(): Promise<boolean> {
    const folder = this.#kubeletsFolder();
    const isLeft = (await this.parts.host.files.list(folder)).includes(MARKER);
    if (isLeft) await this.#adopt(folder).catch((error) => Promise.reject(new StepError("FailedMount", error)));
    this.#adoptedFrom = folder;
    return isLeft;
  }

  /**
   * A volume that a container already has from limpet is not replaced, as after a kubelet has had the node in between.
   * The kubelet's containers that share such a volume are restarted, to get it too.
   */
  async #adopt(folder: string): Promise<void> {
    const { pod, layout, observed } = this.handle;
    const { host } = this.parts;
    const mountedBy = (run: Run): string[] =>
      containerNamed(pod, run.name)?.volumeMounts?.map(({ name }) => name) ?? [];
    const adopted = (await host.files.readTail(layout.adoptedRuns, 64 << 10)).split("\n");
    const kubelets = observed.runs.filter((run) => run.kubelet && !adopted.includes(run.id));
    const own = observed.runs.filter((run) => run.specImage !== undefined || adopted.includes(run.id));
    const inUse = own.flatMap(mountedBy);
    const movable = (pod.spec.volumes ?? [])
      .filter((volume) => (volume.emptyDir || projectionOf(volume)) && !inUse.includes(volume.name))
      .map(({ name, emptyDir, configMap }) => {
        return { name, path: layout.volume(name), inMemory: emptyDir ? emptyDir.medium === "Memory" : !configMap };
      });
    await host.kubelet.adoptVolumes(folder, movable);
    for (const run of podRestartPolicy(pod) === "Never" ? [] : kubelets.filter(isAlive)) {
      if (mountedBy(run).some((name) => inUse.includes(name)))
        this.kill(run.id, { message: `Container ${run.name} has the kubelet's volumes, will be restarted` });
    }
    await host.files.writeFile(layout.adoptedRuns, observed.runs.map(({ id }) => id).join("\n"), 0o600);
    await host.files.remove(join(folder, MARKER));
  }

  async tearDown(): Promise<void> {
    const folder = this.#kubeletsFolder();
    // Where the two share a root folder, it holds limpet's files too.
    if (folder !== this.handle.layout.folder) await this.parts.host.files.remove(folder);
    else for (const name of ["volume-subpaths", "volumes"]) await this.parts.host.files.remove(join(folder, name));
  }

  /** As the kubelet's containers show it, or else where it usually is. */
  #kubeletsFolder(): string {
    const { observed, pod } = this.handle;
    this.#folder ??= observed.runs.find((run) => run.kubelet)?.kubelet?.folder;
    const { kubeletDir } = this.parts.settings;
    return this.#folder ?? join(kubeletDir === DEFAULT_ROOT ? KUBELETS_ROOT : kubeletDir, "pods", pod.metadata.uid);
  }
}
