import { onAbort } from "../../system/async.ts";
import { Checkpointer } from "../checkpoint/checkpointer.ts";
import type { PodRecord } from "../checkpoint/record.ts";
import type { CheckpointStore } from "../checkpoint/store.ts";
import type { Devices } from "../devices/devices.ts";
import type { Grant } from "../devices/grant.ts";
import type { DeviceParts, PodDevices } from "../devices/pod-devices.ts";
import type { PullerParts } from "../images/puller.ts";
import { ImagePuller } from "../images/puller.ts";
import type { ManagedPodParts, PodHandle } from "../managed-pod.ts";
import type { InputsParts } from "../objects/inputs.ts";
import { Inputs } from "../objects/inputs.ts";
import type { KillReason } from "../plan/runtime-state.ts";
import { type Step, startKey } from "../plan/steps.ts";
import type { ProberParts } from "../prober/prober.ts";
import { Prober } from "../prober/prober.ts";
import type { ExecutorParts } from "../runtime/executor.ts";
import { Executor } from "../runtime/executor.ts";
import type { Container } from "../spec/pod.ts";
import { extendedResources } from "../spec/resources.ts";
import { plannedContainers } from "../spec/traits.ts";
import type { Reported, ReporterParts } from "../status/reporter.ts";
import { StatusReporter } from "../status/reporter.ts";
import { Takeover } from "../takeover/takeover.ts";
import type { VolumeParts } from "../volumes/volume-manager.ts";
import { VolumeManager } from "../volumes/volume-manager.ts";
import { Tasks } from "./tasks.ts";

/** What the parts that run a pod ask for. */
export type WorkerParts = ManagedPodParts &
  InputsParts &
  PullerParts &
  VolumeParts &
  Omit<DeviceParts, "devices"> &
  ProberParts &
  ExecutorParts &
  ReporterParts & { checkpoints: CheckpointStore; devices: Pick<Devices, "open"> };

/** An `admitted` pod may run and is checkpointed. A `rejected` one never ran, and an `orphan` is only to be removed. */
export type Admission = "admitted" | "rejected" | "orphan";

/** What the components ask of their worker. */
export interface WorkerHooks extends Reported {
  wake(): void;
  kill(runId: string, reason: KillReason): void;
  /** Says whether all that is known of the pod is now in its checkpoint. */
  store(signal: AbortSignal): Promise<boolean>;
  /** Says whether a container that is about to be stopped may be let exit by itself. */
  beforeStop(signal: AbortSignal): Promise<boolean>;
  beforeStart(signal: AbortSignal): Promise<void>;
}

/** The objects that together run one pod, each the owner of its own state, and which of them does each step. */
export class PodComponents {
  readonly tasks: Tasks;
  readonly inputs: Inputs;
  readonly images: ImagePuller;
  readonly volumes: VolumeManager;
  /** Undefined for a pod that asks for none, and until `start` has resolved. */
  devices: PodDevices | undefined;
  readonly reporter: StatusReporter;
  readonly prober: Prober;
  readonly executor: Executor;
  readonly checkpointer: Checkpointer;
  readonly #takeover: Takeover;
  readonly #devicesLoaded: Promise<void> | undefined;

  constructor(
    private readonly parts: WorkerParts,
    private readonly handle: PodHandle,
    record: PodRecord,
    private readonly admission: Admission,
    private readonly worker: WorkerHooks,
  ) {
    const { wake, kill } = worker;
    const onOutdated = (): void => {
      this.tasks.retryNow("set-up-volumes");
      wake();
    };
    this.tasks = new Tasks(parts.clock, handle, wake);
    this.inputs = new Inputs(parts, handle, record);
    this.images = new ImagePuller(parts, handle, this.inputs, record.images);
    this.volumes = new VolumeManager(parts, handle, this.inputs, record, () => this.images.ran.length > 0, onOutdated);
    if (admission === "admitted" && extendedResources(plannedContainers(handle.pod)).length > 0)
      this.#devicesLoaded = this.#loadDevices(record.devices);
    this.reporter = new StatusReporter(parts, handle, worker);
    this.prober = new Prober(parts, handle, record.started, {
      reported: () => this.reporter.reported,
      kill,
      changed: wake,
    });
    this.#takeover = new Takeover(parts, handle, kill);
    this.executor = new Executor(parts, handle, this.inputs, this.images, this.volumes, {
      ...worker,
      grantsFor: (...args) => this.#grantsFor(...args),
    });
    this.checkpointer = new Checkpointer(parts, handle.pod.metadata.uid);
  }

  launch(step: Step): void {
    this.tasks.launch(step, (signal) => this.#perform(step, signal));
  }

  /** Runs what has a loop of its own, and stops everything when the signal aborts. */
  async start(signal: AbortSignal): Promise<void> {
    await this.#devicesLoaded;
    // They end only by being stopped.
    for (const each of [this.reporter, this.checkpointer]) each.run(signal).catch(() => {});
    onAbort(signal, () => {
      for (const key of this.tasks.busy.keys()) this.tasks.cancel(key);
      this.prober.stop();
      this.volumes.unfollow();
      this.devices?.release();
    });
  }

  /** This does not wait for `start`: what a pod holds must be known before another pod chooses. */
  async #loadDevices(assignments: PodRecord["devices"]): Promise<void> {
    const { parts, handle } = this;
    const [devices, { PodDevices }] = await Promise.all([parts.devices.open(), import("../devices/pod-devices.ts")]);
    this.devices = new PodDevices({ ...parts, devices }, handle, assignments, () => {
      for (const { name } of plannedContainers(handle.pod)) this.tasks.retryNow(startKey(name));
      this.worker.wake();
    });
  }

  async #grantsFor(container: Container, signal: AbortSignal): Promise<Grant[]> {
    if (!this.devices) return [];
    const grants = await this.devices.grantsFor(container, signal);
    // On a full disk it starts all the same, and the container's own annotation is the record.
    await this.worker.store(signal);
    return grants;
  }

  async #perform(step: Step, signal: AbortSignal): Promise<void> {
    const { host, cgroups } = this.parts;
    const { pod, layout, observed } = this.handle;
    switch (step.kind) {
      case "set-up-volumes":
        if (this.#takeover.isDue && (await this.#takeover.adoptVolumes())) this.volumes.unfollow();
        return void (await Promise.all([
          this.volumes.setUp(signal).finally(this.worker.wake),
          this.inputs.prefetch(signal),
        ]));
      case "tear-down-volumes":
        await this.volumes.tearDown();
        return this.#takeover.tearDown();
      case "remove-cgroup":
        if (this.admission === "rejected" && observed.sandboxes.length === 0) return;
        return cgroups.release(pod.metadata.uid, this.admission === "orphan" ? undefined : pod);
      case "remove-logs":
        return host.files.remove(layout.logs);
      case "remove-files":
        return host.files.remove(layout.folder);
      case "remove-checkpoint":
        return this.checkpointer.remove(signal);
      default:
        return this.executor.run(step, signal);
    }
  }
}
