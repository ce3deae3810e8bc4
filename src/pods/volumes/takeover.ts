/** What a kubelet left of a pod that limpet has taken over. */
import { join } from "node:path";
import type { Settings } from "../../config/settings.ts";
import type { Host } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import { isAlive, type KillReason, type Run } from "../plan/runtime-state.ts";
import { StepError } from "../plan/steps.ts";
import { containerNamed, projectionOf } from "../spec/traits.ts";

interface TakeoverParts {
  settings: Pick<Settings, "kubeletDir">;
  host: Pick<Host, "adoptVolumes" | "list" | "remove">;
}

export class Takeover {
  #folder: string | undefined;
  #isDone = false;

  constructor(
    private readonly parts: TakeoverParts,
    private readonly handle: PodHandle,
    private readonly kill: (runId: string, reason: KillReason) => void,
  ) {}

  get isDue(): boolean {
    return !this.#isDone && this.#kubeletsFolder() !== undefined;
  }

  /** Makes the kubelet's volumes the pod's own. It must come before their set-up. */
  async adoptVolumes(): Promise<void> {
    const { pod, layout, observed } = this.handle;
    const { host } = this.parts;
    const folder = this.#kubeletsFolder();
    if (!folder) return;
    const volumes = (pod.spec.volumes ?? []).flatMap((volume) => {
      const { name, emptyDir, configMap } = volume;
      const inMemory = emptyDir ? emptyDir.medium === "Memory" : !configMap;
      return emptyDir || projectionOf(volume) ? [{ name, inMemory, path: layout.volume(name) }] : [];
    });
    // Version 0.1.0 made volumes of its own beside the kubelet's. Once a container uses one, the others must follow.
    const mountedBy = (run: Run): string[] =>
      containerNamed(pod, run.name)?.volumeMounts?.map(({ name }) => name) ?? [];
    const inUse = observed.runs.filter((run) => run.specImage !== undefined).flatMap(mountedBy);
    // It is removed last, so it is there for as long as the work is not done.
    const marker = join(folder, "plugins");
    if ((await host.list(marker)).length > 0) {
      const movable = volumes.filter(({ name }) => !inUse.includes(name));
      await host.adoptVolumes(folder, movable).catch((error) => Promise.reject(new StepError("FailedMount", error)));
      const cutOff = observed.runs.filter(
        (run) => run.kubelet && isAlive(run) && mountedBy(run).some((name) => inUse.includes(name)),
      );
      for (const { id, name } of pod.spec.restartPolicy === "Never" ? [] : cutOff)
        this.kill(id, { message: `Container ${name} has the kubelet's volumes, will be restarted` });
      await host.remove(marker);
    }
    this.#isDone = true;
  }

  /** For a pod that has stopped. The runtime may by now have forgotten the runs that told where the folder is. */
  async tearDown(): Promise<void> {
    const { pod, layout } = this.handle;
    const folder = this.#kubeletsFolder() ?? join(this.parts.settings.kubeletDir, "pods", pod.metadata.uid);
    if (folder !== layout.folder) await this.parts.host.remove(folder);
    else if (this.#folder) await this.parts.host.adoptVolumes(folder, []);
  }

  #kubeletsFolder(): string | undefined {
    this.#folder ??= this.handle.observed.runs.find((run) => run.kubelet)?.kubelet?.folder;
    return this.#folder;
  }
}
