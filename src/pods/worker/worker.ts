import type { EventSink } from "../../kube/events.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { onAbort, scoped } from "../../system/async.ts";
import type { Machine } from "../../system/machine.ts";
import { formatTime } from "../../values/time.ts";
import { Checkpointer } from "../checkpoint/checkpointer.ts";
import type { PodRecord } from "../checkpoint/record.ts";
import { Executor } from "../executor/executor.ts";
import type { PodImages } from "../images/pod-images.ts";
import { ManagedPod, type PendingResize, type PodHandle } from "../managed-pod.ts";
import { type Admission, admissionOf, type Lifecycle, type LifecycleRequest } from "../plan/lifecycle.ts";
import type { KillReason } from "../plan/runtime-state.ts";
import { setUpKey, startKey } from "../plan/steps.ts";
import type { SyncInput } from "../plan/sync-input.ts";
import { type ProbeCount, Prober } from "../prober/prober.ts";
import { Observer } from "../runtime/observer.ts";
import type { Pleg } from "../runtime/pleg.ts";
import type { ApiPods } from "../sources/api-pods.ts";
import type { Pod } from "../spec/pod.ts";
import type { PodStatus } from "../spec/pod-status.ts";
import { allContainers, containerNamed } from "../spec/traits.ts";
import { PodStatusReporter } from "../status/reporter.ts";
import { StatusTracker } from "../status/tracker.ts";
import { CheckpointEntry } from "./checkpoint-entry.ts";
import { ContainersToKill } from "./containers-to-kill.ts";
import { PodLifecycle } from "./pod-lifecycle.ts";
import { PodSyncer } from "./pod-syncer.ts";
import { attachResources, type PodResources, type ResourceParts } from "./resources.ts";
import { SyncLoop } from "./sync-loop.ts";
import { Tasks } from "./tasks.ts";

export interface WorkerParts extends ResourceParts {
  machine: Machine;
  problems: ProblemBoard;
  events: EventSink;
  apiPods: ApiPods;
  pleg: Pleg;
  nodeIps(): string[];
  nowMs(): number;
  isDateKnown(): boolean;
}

/** Looks after one pod until nothing of it is left. It builds the parts that do so, and passes news of the pod to them. */
export class PodWorker {
  readonly #pod: ManagedPod;
  readonly #loop: SyncLoop;
  readonly #lifecycle: PodLifecycle;
  readonly #tasks: Tasks;
  readonly #resources: PodResources;
  readonly #observer: Observer;
  readonly #prober: Prober;
  readonly #status: StatusTracker;
  readonly #reporter: PodStatusReporter;
  readonly #checkpointer: Checkpointer;
  readonly #entry: CheckpointEntry;
  readonly #syncer: PodSyncer;

  constructor(
    private readonly parts: WorkerParts,
    record: PodRecord,
    lifecycle: Lifecycle,
    onLifecycle: () => void,
  ) {
    const { settings, clock, random, machine, log, problems, events, resources, view, host, cgroups } = parts;
    const { api, apiPods, runtime, runtimeMonitor, pleg, checkpoints, nodeIps, nowMs, isDateKnown } = parts;
    const pod = new ManagedPod({ settings, clock, log, events, resources, nodeIps, nowMs, isDateKnown }, record);
    this.#pod = pod;
    this.#loop = new SyncLoop({ clock, problems }, pod);
    const { ring } = this.#loop.wakeup;
    const kill = (id: string, reason: KillReason): void => {
      containersToKill.add(id, reason);
      ring();
    };
    const retryNow = (...keys: string[]): void => {
      for (const key of keys) this.#tasks.retryNow(key);
      ring();
    };

    this.#lifecycle = new PodLifecycle(clock, pod, lifecycle, {
      hasRun: () => this.images.hasRun,
      replan: ring,
      stateChanged: onLifecycle,
    });
    const wasBeingDeleted = lifecycle.state === "restored" && Boolean(record.pod.metadata.deletionTimestamp);
    const containersToKill = new ContainersToKill(pod, record.killed, wasBeingDeleted);
    this.#tasks = new Tasks(clock, pod, ring);
    this.#resources = attachResources(
      parts,
      pod,
      record,
      this.admission,
      { retryNow, kill, store: (signal) => this.#entry.store(signal) },
      {
        changed: ring,
        cancelPull: () => this.#tasks.cancel(setUpKey("images")),
        pulled: () => this.#want(this.images.latest),
      },
    );
    this.#observer = new Observer({ clock, runtime, host }, pod);
    const executor = new Executor(
      { settings, clock, machine, problems, resources, host, cgroups, runtime, runtimeMonitor, pleg },
      pod,
      this.#resources,
      this.#observer,
      kill,
    );
    this.#prober = new Prober({ settings, clock, random, machine, runtime, runtimeMonitor }, pod, record.started, {
      reported: () => this.#reporter.reported,
      kill,
      changed: ring,
    });
    this.#status = new StatusTracker(
      { settings, clock, runtimeMonitor, nowMs, isDateKnown },
      pod,
      this.#resources.resize,
    );
    this.#reporter = new PodStatusReporter({ settings, clock, random, log, problems, view, api, apiPods }, pod, this);
    this.#checkpointer = new Checkpointer({ clock, random, checkpoints }, record.pod.metadata.uid);
    this.#entry = new CheckpointEntry(this.#checkpointer, pod, record, {
      lifecycle: this.#lifecycle,
      status: this.#status,
      prober: this.#prober,
      containersToKill,
      resources: this.#resources.all,
    });
    this.#syncer = new PodSyncer(
      { settings, clock, host, runtimeMonitor, reachability: parts.reachability },
      pod,
      {
        lifecycle: this.#lifecycle,
        containersToKill,
        tasks: this.#tasks,
        resources: this.#resources,
        observer: this.#observer,
        executor,
        prober: this.#prober,
        status: this.#status,
        reporter: this.#reporter,
        entry: this.#entry,
      },
      { report: (found) => this.#loop.report(found), setUpEnded: onLifecycle },
    );

    this.#status.adoptIfFinal(record.pod.status);
    if (record.failure) this.#lifecycle.resumeEnding(record.failure);
    this.#lifecycle.endIfOver(this.#status.isFinal);
  }

  get handle(): PodHandle {
    return this.#pod;
  }

  get lifecycle(): Lifecycle {
    return this.#lifecycle.current;
  }

  get admission(): Admission {
    return admissionOf(this.lifecycle);
  }

  get images(): PodImages {
    return this.#resources.podImages;
  }

  /** It has been deleted, and runs on until its successor can start. */
  get isLingering(): boolean {
    return this.#lifecycle.isLingering;
  }

  /** Whether a reboot now would find all that is known of the pod. */
  get isCheckpointed(): boolean {
    return this.#checkpointer.isCurrent;
  }

  get probeCounts(): ProbeCount[] {
    return this.#prober.counts;
  }

  request(asked: LifecycleRequest): void {
    this.#lifecycle.request(asked);
  }

  /** For a shutdown of the device. */
  suspend(maxSeconds: number): void {
    this.#lifecycle.suspend(this.#entry.mayHaveRun, maxSeconds);
  }

  /** Takes the API server's latest copy of the pod, or of a static pod's mirror. Undefined if it has none in view. */
  update(object: Pod | undefined): void {
    const { pod, manifest } = this.#pod;
    if (!this.#reporter.setTarget(object) || !object) return;
    this.#loop.wakeup.ring();
    if (manifest) return;
    this.#want(object.unreadable ? { ...pod, metadata: object.metadata } : object);
    const [before, after] = [pod, object].map(({ metadata }) => [metadata.labels, metadata.annotations]);
    if (!Bun.deepEquals(before, after)) for (const each of this.#resources.all) each.invalidate?.();
    this.#status.adoptIfFinal(object.status);
    this.#lifecycle.endIfOver(this.#status.isFinal);
  }

  /** The API server no longer has the pod. One that may linger does so as if its deletion had been seen. */
  noteGone(): void {
    const { latest } = this.images;
    const deletionTimestamp = latest.metadata.deletionTimestamp ?? formatTime(this.parts.nowMs());
    if (this.#lifecycle.mayLinger) this.#want({ ...latest, metadata: { ...latest.metadata, deletionTimestamp } });
    else this.request({ type: "remove" });
  }

  /** Gives the pod the resources that its spec now asks for, unless there is a reason why it must wait. */
  resize(pending: PendingResize | undefined): void {
    if (pending && Bun.deepEquals(pending, this.#pod.pendingResize)) return;
    if (pending) this.#pod.pendingResize = pending;
    else {
      this.#pod.allocate();
      this.retryNow();
    }
    this.#loop.wakeup.ring();
  }

  /** Something of the pod has changed in the runtime. */
  observeAgain(): void {
    this.#observer.invalidate();
    this.#loop.wakeup.ring();
  }

  /** The network or the runtime has come or gone, so what failed may work now. */
  retryNow(): void {
    this.#tasks.retryNow();
    for (const each of this.#resources.all) {
      // What failed during an outage is no sign of a fault now.
      if (each.usesApiServer && each.ready) this.#tasks.forgetFailures(setUpKey(each.name));
      each.invalidate?.();
    }
    this.#loop.wakeup.ring();
  }

  status(): PodStatus | undefined {
    return this.#syncer.status();
  }

  syncInput(): SyncInput {
    return this.#syncer.input();
  }

  /** All that must outlast the agent. */
  record(): PodRecord {
    return this.#entry.record();
  }

  /** Resolves once the pod has been removed. Stopping the agent leaves the pod as it is. */
  run(stopping: AbortSignal): Promise<void> {
    const isOver = (): boolean => this.lifecycle.state === "removed";
    return scoped(stopping, (signal) => {
      // They end only by being stopped.
      for (const each of [this.#reporter, this.#checkpointer]) each.run(signal).catch(() => {});
      onAbort(signal, () => this.#close());
      return this.#loop.run({ isOver, sync: (own) => this.#syncer.sync(own) }, signal);
    });
  }

  #close(): void {
    for (const key of this.#tasks.busy.keys()) this.#tasks.cancel(key);
    this.#prober.stop();
    for (const each of this.#resources.all) each.close?.();
    this.#loop.report(undefined);
  }

  #want(latest: Pod): void {
    const held = this.images.hold(latest);
    // A mended image name waits neither for the old one's pull nor for its back-off.
    for (const { name, image } of allContainers(held))
      if (containerNamed(this.#pod.pod, name)?.image !== image) this.#tasks.cancel(startKey(name));
    this.#pod.want(held);
    this.#loop.wakeup.ring();
  }
}
