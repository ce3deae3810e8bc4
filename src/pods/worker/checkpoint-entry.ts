import type { Checkpointer } from "../checkpoint/checkpointer.ts";
import { newRecord, type PodRecord, storedPod } from "../checkpoint/record.ts";
import type { PodHandle } from "../managed-pod.ts";
import { endingOf, isStored } from "../plan/lifecycle.ts";
import { SHUTDOWN_KILL } from "../plan/runtime-state.ts";
import { StepError } from "../plan/steps.ts";
import type { PodResource } from "../pod-resource.ts";
import type { Prober } from "../prober/prober.ts";
import type { StatusTracker } from "../status/tracker.ts";
import type { ContainersToKill } from "./containers-to-kill.ts";
import type { PodLifecycle } from "./pod-lifecycle.ts";

/** Each has a part of what must outlast the agent. */
interface Sources {
  lifecycle: Pick<PodLifecycle, "current">;
  status: Pick<StatusTracker, "last" | "isFinal">;
  prober: Pick<Prober, "started">;
  containersToKill: ContainersToKill;
  resources: PodResource[];
}

/** Puts one pod's checkpoint entry together, and runs the steps that store something before it happens. */
export class CheckpointEntry {
  #mayHaveRun: boolean;

  constructor(
    private readonly checkpointer: Checkpointer,
    private readonly handle: PodHandle,
    stored: Pick<PodRecord, "mayHaveRun">,
    private readonly sources: Sources,
  ) {
    this.#mayHaveRun = stored.mayHaveRun ?? false;
  }

  /** See `SyncInput`. */
  get mayHaveRun(): boolean {
    return this.#mayHaveRun;
  }

  record(): PodRecord {
    const { pod, manifest, lastHostIps, startTime } = this.handle;
    const { lifecycle, status, prober, containersToKill, resources } = this.sources;
    const own: PodRecord = {
      ...newRecord(storedPod(pod, status.last, startTime), manifest),
      failure: endingOf(lifecycle.current)?.failure,
      started: prober.started,
      killed: containersToKill.cutShort,
      mayHaveRun: this.#mayHaveRun || undefined,
      hostIps: lastHostIps,
    };
    return Object.assign(own, ...resources.map((each) => each.save?.(status.isFinal)));
  }

  /** Has the entry written soon, if the pod is to have one. */
  update(): void {
    const { hasBeenObserved, manifest } = this.handle;
    if (hasBeenObserved && isStored(this.sources.lifecycle.current, Boolean(manifest)))
      this.checkpointer.keep(this.record());
  }

  /** Writes the entry now, and says whether that worked. */
  store(signal: AbortSignal): Promise<boolean> {
    this.checkpointer.keep(this.record());
    return this.checkpointer.flush(signal).catch(() => false);
  }

  remove(signal: AbortSignal): Promise<void> {
    return this.checkpointer.remove(signal);
  }

  async storeStart(signal: AbortSignal): Promise<void> {
    this.#mayHaveRun = true;
    this.#mayHaveRun = await this.store(signal);
    if (!this.#mayHaveRun)
      throw new StepError("CreateContainerError", "it may run only once, and its start cannot be stored");
  }

  async storeShutdown(runIds: string[], signal: AbortSignal): Promise<void> {
    for (const id of runIds) this.sources.containersToKill.add(id, SHUTDOWN_KILL);
    if (!(await this.store(signal)))
      throw new StepError("Killing", "The shutdown cannot be stored, so the pod's containers get no grace period");
  }
}
