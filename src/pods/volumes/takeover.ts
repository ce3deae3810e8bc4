/** What a kubelet left of a pod that limpet has taken over. */
import { join } from "node:path";
import type { Settings } from "../../config/settings.ts";
import type { Host } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import { isAlive, type KillReason, type Run } from "../plan/runtime-state.ts";
import { StepError } from "../plan/steps.ts";
import type { Pleg } from "../pleg.ts";
import { containerNamed, projectionOf } from "../spec/traits.ts";

interface TakeoverParts {
  settings: Pick<Settings, "kubeletDir">;
  host: Pick<Host, "adoptVolumes" | "list" | "remove">;
  pleg: Pick<Pleg, "state">;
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
    return this.parts.pleg.state.kind === "up" && this.#adoptedFrom !== this.#kubeletsFolder();
  }

  /** Makes the kubelet's volumes the pod's own, and says whether there were any. It must come before their set-up. */
  async adoptVolumes(): Promise<boolean> {
    const { pod, layout, observed } = this.handle;
    const { host } = this.parts;
    const folder = this.#kubeletsFolder();
    const volumes = (pod.spec.volumes ?? []).flatMap((volume) => {
      const { name, emptyDir, configMap } = volume;
      const inMemory = emptyDir ? emptyDir.medium === "Memory" : !configMap;
      return emptyDir || projectionOf(volume) ? [{ name, inMemory, path: layout.volume(name) }] : [];
    });
    // Version 0.1.0 made volumes of its own beside the kubelet's. Once a container uses one, the others must follow.
    const mountedBy = (run: Run): string[] =>
      containerNamed(pod, run.name)?.volumeMounts?.map(({ name }) => name) ?? [];
    const inUse = observed.runs.filter((run) => run.specImage !== undefined).flatMap(mountedBy);
    const isLeft = (await host.list(folder)).includes(MARKER);
    if (isLeft) {
      const movable = volumes.filter(({ name }) => !inUse.includes(name));
      await host.adoptVolumes(folder, movable).catch((error) => Promise.reject(new StepError("FailedMount", error)));
      const cutOff = observed.runs.filter(
        (run) => run.kubelet && isAlive(run) && mountedBy(run).some((name) => inUse.includes(name)),
      );
      for (const { id, name } of pod.spec.restartPolicy === "Never" ? [] : cutOff)
        this.kill(id, { message: `Container ${name} has the kubelet's volumes, will be restarted` });
      await host.remove(join(folder, MARKER));
    }
    this.#adoptedFrom = folder;
    return isLeft;
  }

  async tearDown(): Promise<void> {
    const folder = this.#kubeletsFolder();
    // Where the two share a root folder, it holds limpet's files too.
    if (folder !== this.handle.layout.folder) await this.parts.host.remove(folder);
    else for (const name of ["volume-subpaths", "volumes"]) await this.parts.host.remove(join(folder, name));
  }

  /** As the kubelet's containers show it, or else where it usually is. */
  #kubeletsFolder(): string {
    const { observed, pod } = this.handle;
    this.#folder ??= observed.runs.find((run) => run.kubelet)?.kubelet?.folder;
    return this.#folder ?? join(this.parts.settings.kubeletDir, "pods", pod.metadata.uid);
  }
}
