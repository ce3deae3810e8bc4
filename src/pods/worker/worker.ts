import type { EventSink } from "../../kube/events.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { type Problem, problem } from "../../problems/problem.ts";
import { onAbort, scoped, Wakeup } from "../../system/async.ts";
import { messageOf } from "../../system/errors.ts";
import type { Machine } from "../../system/machine.ts";
import { formatTime } from "../../values/time.ts";
import { refusal } from "../admission/predicates.ts";
import { Checkpointer } from "../checkpoint/checkpointer.ts";
import { newRecord, type PodRecord, storedPod } from "../checkpoint/record.ts";
import { Executor } from "../executor/executor.ts";
import type { PodImages } from "../images/pod-images.ts";
import { ManagedPod, type PendingResize, type PodHandle } from "../managed-pod.ts";
import { asksForHandover } from "../plan/handover.ts";
import type { Admission, Failure, Lifecycle, LifecycleRequest } from "../plan/lifecycle.ts";
import * as life from "../plan/lifecycle.ts";
import { plan } from "../plan/planner.ts";
import { type KillReason, neverRan, SHUTDOWN_KILL } from "../plan/runtime-state.ts";
import { isRuntimeStep, type Step, StepError, setUpKey, startKey } from "../plan/steps.ts";
import { endedWithDevice, isCutShort, type SyncInput } from "../plan/sync-input.ts";
import { type ProbeCount, Prober } from "../prober/prober.ts";
import { Observer, RESYNC_MS } from "../runtime/observer.ts";
import type { Pleg } from "../runtime/pleg.ts";
import type { ApiPods } from "../sources/api-pods.ts";
import type { Pod } from "../spec/pod.ts";
import type { PodStatus } from "../spec/pod-status.ts";
import { allContainers, containerNamed, fullName } from "../spec/traits.ts";
import { PodStatusReporter } from "../status/reporter.ts";
import { StatusTracker } from "../status/tracker.ts";
import { recordEnding, recordExits } from "./events.ts";
import { Outage } from "./outage.ts";
import { podProblem } from "./problems.ts";
import { attachResources, type PodResources, type ResourceParts } from "./resources.ts";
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

const RETRY_MS = 2000;
/** This many in a row are a problem. Fewer may only mean that the runtime has just gone down. */
const FAILED_SYNCS = 3;

/** Looks after one pod until nothing of it is left. It observes, asks the planner, and runs the steps that it is given. */
export class PodWorker {
  #lifecycle: Lifecycle;
  #mayHaveRun: boolean;
  readonly #containersToKill = new Map<string, KillReason>();
  readonly #refusal: Failure | undefined;
  /** An earlier agent stored that the pod is being deleted, so that agent may have stopped its containers. */
  readonly #wasBeingDeleted: boolean;

  readonly #wakeup = new Wakeup();
  readonly #outage = new Outage();
  readonly #pod: ManagedPod;
  readonly #tasks: Tasks;
  readonly #resources: PodResources;
  readonly #observer: Observer;
  readonly #executor: Executor;
  readonly #prober: Prober;
  readonly #status: StatusTracker;
  readonly #reporter: PodStatusReporter;
  readonly #checkpointer: Checkpointer;

  constructor(
    private readonly parts: WorkerParts,
    record: PodRecord,
    lifecycle: Lifecycle,
    private readonly onLifecycle: () => void,
  ) {
    const { settings, clock, random, machine, log, problems, events, resources, view, host, cgroups } = parts;
    const { api, apiPods, runtime, runtimeMonitor, pleg, checkpoints, nodeIps, nowMs, isDateKnown } = parts;
    const { ring } = this.#wakeup;
    const kill = (id: string, reason: KillReason): void => {
      this.#containersToKill.set(id, reason);
      ring();
    };
    const retryNow = (...keys: string[]): void => {
      for (const key of keys) this.#tasks.retryNow(key);
      ring();
    };
    this.#lifecycle = lifecycle;
    this.#mayHaveRun = record.mayHaveRun ?? false;
    for (const id of record.killed) kill(id, SHUTDOWN_KILL);
    // Another version may have stored it. A container for debugging is judged when it is made.
    const planned = { ...record.pod, spec: { ...record.pod.spec, ephemeralContainers: undefined } };
    this.#refusal = refusal(planned, settings.allowedUnsafeSysctls);
    this.#wasBeingDeleted = lifecycle.state === "restored" && Boolean(record.pod.metadata.deletionTimestamp);

    const pod = new ManagedPod({ settings, clock, log, events, resources, nodeIps, nowMs, isDateKnown }, record);
    this.#pod = pod;
    this.#tasks = new Tasks(clock, pod, ring);
    this.#resources = attachResources(
      parts,
      pod,
      record,
      this.admission,
      { retryNow, kill, store: (signal) => this.#store(signal) },
      {
        changed: ring,
        cancelPull: () => this.#tasks.cancel(setUpKey("images")),
        pulled: () => this.#want(this.images.latest),
      },
    );
    this.#observer = new Observer({ clock, runtime, host }, pod);
    this.#executor = new Executor(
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

    this.#status.adoptIfFinal(record.pod.status);
    const { failure } = record;
    if (failure) this.#move({ type: "terminate", failure, graceSeconds: life.isEvicted({ failure }) ? 0 : undefined });
    this.#endIfOver();
  }

  get handle(): PodHandle {
    return this.#pod;
  }

  get lifecycle(): Lifecycle {
    return this.#lifecycle;
  }

  get admission(): Admission {
    return life.admissionOf(this.#lifecycle);
  }

  get images(): PodImages {
    return this.#resources.podImages;
  }

  /** It has been deleted, and runs on until its successor can start. */
  get isLingering(): boolean {
    return Boolean(this.#pod.pod.metadata.deletionTimestamp) && this.#mayLinger();
  }

  /** Whether a reboot now would find all that is known of the pod. */
  get isCheckpointed(): boolean {
    return this.#checkpointer.isCurrent;
  }

  get probeCounts(): ProbeCount[] {
    return this.#prober.counts;
  }

  request(asked: LifecycleRequest): void {
    const before = this.#lifecycle;
    this.#move(asked);
    this.#reportMove(before);
  }

  /** For a shutdown of the device. */
  suspend(maxSeconds: number): void {
    const { pod, observed } = this.#pod;
    const hasBegun = this.#mayHaveRun || observed.runs.some((run) => !neverRan(run));
    this.request(life.shutdownRequest(pod, this.#lifecycle, hasBegun, maxSeconds));
  }

  /** Takes the API server's latest copy of the pod, or of a static pod's mirror. Undefined if it has none in view. */
  update(object: Pod | undefined): void {
    const { pod, manifest } = this.#pod;
    if (!this.#reporter.setTarget(object) || !object) return;
    this.#wakeup.ring();
    if (manifest) return;
    this.#want(object.unreadable ? { ...pod, metadata: object.metadata } : object);
    const [before, after] = [pod, object].map(({ metadata }) => [metadata.labels, metadata.annotations]);
    if (!Bun.deepEquals(before, after)) for (const each of this.#resources.all) each.invalidate?.();
    this.#status.adoptIfFinal(object.status);
    this.#endIfOver();
  }

  /** The API server no longer has the pod. One that may linger does so as if its deletion had been seen. */
  noteGone(): void {
    const { latest } = this.images;
    const deletionTimestamp = latest.metadata.deletionTimestamp ?? formatTime(this.parts.nowMs());
    if (this.#mayLinger()) this.#want({ ...latest, metadata: { ...latest.metadata, deletionTimestamp } });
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
    this.#wakeup.ring();
  }

  /** Something of the pod has changed in the runtime. */
  observeAgain(): void {
    this.#observer.invalidate();
    this.#wakeup.ring();
  }

  /** The network or the runtime has come or gone, so what failed may work now. */
  retryNow(): void {
    this.#tasks.retryNow();
    for (const each of this.#resources.all) {
      // What failed during an outage is no sign of a fault now.
      if (each.usesApiServer && each.ready) this.#tasks.forgetFailures(setUpKey(each.name));
      each.invalidate?.();
    }
    this.#wakeup.ring();
  }

  /** Undefined until the runtime has been asked. */
  status(): PodStatus | undefined {
    if (!this.#pod.hasBeenObserved && !this.#status.isFinal) return undefined;
    return this.#status.compute(this.syncInput(), this.#reporter.reported, (run) => this.#prober.isReady(run));
  }

  syncInput(): SyncInput {
    const { all } = this.#resources;
    return {
      pod: this.#pod.pod,
      lifecycle: this.#lifecycle,
      observed: this.#pod.observed,
      isFresh: this.#observer.isFresh,
      resources: all,
      containersToKill: this.#containersToKill,
      progress: this.#tasks,
      pulls: this.images.notes(this.#tasks),
      mayHaveRun: this.#mayHaveRun,
      refusal: this.#refusal ?? all.find((each) => each.refusal)?.refusal,
      ageMs: this.#pod.ageMs,
      hasStarted: (run) => !this.#executor.inPostStart.has(run.id) && this.#prober.hasStarted(run),
    };
  }

  /** All that must outlast the agent. */
  record(): PodRecord {
    const { pod, manifest, lastHostIps, startTime } = this.#pod;
    const containersToKill = this.#containersToKill;
    const own: PodRecord = {
      ...newRecord(storedPod(pod, this.#status.last, startTime), manifest),
      failure: life.endingOf(this.#lifecycle)?.failure,
      started: this.#prober.started,
      killed: [...containersToKill.keys()].filter((id) => isCutShort({ pod, containersToKill }, id)),
      mayHaveRun: this.#mayHaveRun || undefined,
      hostIps: lastHostIps,
    };
    return Object.assign(own, ...this.#resources.all.map((each) => each.save?.(this.#status.isFinal)));
  }

  /** Resolves once the pod has been removed. Stopping the agent leaves the pod as it is. */
  run(stopping: AbortSignal): Promise<void> {
    const { clock } = this.parts;
    return scoped(stopping, async (signal) => {
      // They end only by being stopped.
      for (const each of [this.#reporter, this.#checkpointer]) each.run(signal).catch(() => {});
      onAbort(signal, () => this.#close());
      for (let failures = 0; this.#lifecycle.state !== "removed"; ) {
        let wakeAtMs = clock.monotonicMs() + RETRY_MS;
        try {
          wakeAtMs = this.#lifecycle.state === "restored" ? Infinity : await this.#sync(signal);
          failures = 0;
        } catch (error) {
          signal.throwIfAborted();
          if (++failures === FAILED_SYNCS) this.#reportFailedSync(error);
          this.#observer.invalidate();
        }
        await this.#wakeup.wait(clock, Math.ceil(Math.min(wakeAtMs - clock.monotonicMs(), RESYNC_MS)), signal);
      }
    });
  }

  /** Says when it is next needed, unless something changes. */
  async #sync(signal: AbortSignal): Promise<number> {
    const { clock, runtimeMonitor, reachability } = this.parts;
    const [pod, tasks, observer] = [this.#pod, this.#tasks, this.#observer];
    const ended = tasks.reap();
    if (ended.some(isRuntimeStep)) observer.invalidate();
    // Its predecessor may wait for what was being set up.
    if (ended.length > 0 && !this.images.ready) this.onLifecycle();
    if (!observer.isFresh && runtimeMonitor.state.kind === "up") await this.#observe(signal);
    const isLacking = !reachability.isReachable || this.#resources.all.some((each) => each.isIncomplete);
    if (pod.hasBeenObserved) pod.observed = this.#outage.resetCrashCounts(pod.observed, isLacking, clock.monotonicMs());
    const before = this.#lifecycle;
    const { lifecycle, steps, cancel, stuck, wakeAtMs } = plan(this.syncInput(), clock.monotonicMs());
    this.#lifecycle = lifecycle;
    this.#reportMove(before);
    if (lifecycle.state === "removed") return 0;
    pod.fixStartTime();
    // A final status is fixed here, before any step removes what it is made from.
    const status = this.status();
    if (status) this.#status.commit(status);
    if (status) for (const each of this.#resources.all) each.noteStatus?.(status, this.#prober.hasVerdicts);
    if (pod.hasBeenObserved && life.isStored(lifecycle, Boolean(pod.manifest))) this.#checkpointer.keep(this.record());
    for (const key of cancel) tasks.cancel(key);
    for (const step of steps) tasks.launch(step, (own) => this.#perform(step, own));
    this.#prober.sync(this.syncInput(), this.#executor.inPostStart);
    const failing = stuck.filter((retry) => !this.images.isRecovering(retry));
    // The API server gives a pod that has been deleted no token, and nobody can mend that.
    const isServed = reachability.isReachable && !pod.pod.metadata.deletionTimestamp;
    if (observer.isFresh) this.#report(podProblem(pod, failing, this.#resources.all, isServed));
    this.#reporter.wakeup.ring();
    return wakeAtMs;
  }

  async #observe(signal: AbortSignal): Promise<void> {
    const pod = this.#pod;
    const before = pod.hasBeenObserved && pod.observed;
    const observed = await this.#observer.observe(this.#reporter.reported, signal);
    pod.setObserved(observed);
    if (before) recordExits(pod, before, this.syncInput());
    else if (!this.#wasBeingDeleted)
      for (const { id } of endedWithDevice(pod.pod, observed)) this.#containersToKill.set(id, SHUTDOWN_KILL);
    this.#tasks.prune(observed);
    for (const id of this.#containersToKill.keys())
      if (!observed.runs.some((run) => run.id === id)) this.#containersToKill.delete(id);
    for (const each of this.#resources.all) await each.observe?.();
  }

  async #perform(step: Step, signal: AbortSignal): Promise<void> {
    const { files } = this.parts.host;
    const resource = this.#resources.all.find(({ name }) => "resource" in step && name === step.resource);
    switch (step.kind) {
      case "set-up":
        return resource?.setUp?.(signal);
      case "tear-down":
        return resource?.tearDown?.();
      case "store-start":
        this.#mayHaveRun = true;
        this.#mayHaveRun = await this.#store(signal);
        if (this.#mayHaveRun) return;
        throw new StepError("CreateContainerError", "it may run only once, and its start cannot be stored");
      case "store-shutdown":
        for (const id of step.runIds) this.#containersToKill.set(id, SHUTDOWN_KILL);
        if (await this.#store(signal)) return;
        throw new StepError("Killing", "The shutdown cannot be stored, so the pod's containers get no grace period");
      case "remove-checkpoint":
        return this.#checkpointer.remove(signal);
      case "remove-logs":
        return files.remove(this.#pod.layout.logs);
      case "remove-files":
        return files.remove(this.#pod.layout.folder);
      default:
        return this.#executor.run(step, signal);
    }
  }

  #store(signal: AbortSignal): Promise<boolean> {
    this.#checkpointer.keep(this.record());
    return this.#checkpointer.flush(signal).catch(() => false);
  }

  #close(): void {
    for (const key of this.#tasks.busy.keys()) this.#tasks.cancel(key);
    this.#prober.stop();
    for (const each of this.#resources.all) each.close?.();
    this.#report(undefined);
  }

  /** A pod that is deleted, or that has a final status, ends. */
  #endIfOver(): void {
    const { pod } = this.#pod;
    if (this.#status.isFinal) this.#move({ type: "terminate" });
    if (!pod.metadata.deletionTimestamp || this.isLingering) return;
    // Confirming the deletion of a pod that lingers sets its grace period to 0.
    const hasLingered = asksForHandover(pod) && pod.metadata.deletionGracePeriodSeconds === 0;
    const graceSeconds = hasLingered ? pod.spec.terminationGracePeriodSeconds : life.graceSecondsOf(pod);
    this.#move({ type: "terminate", graceSeconds });
  }

  #mayLinger(): boolean {
    const { pod, manifest } = this.#pod;
    return !manifest && asksForHandover(pod) && this.images.hasRun && !life.endingOf(this.#lifecycle);
  }

  #want(latest: Pod): void {
    const held = this.images.hold(latest);
    // A mended image name waits neither for the old one's pull nor for its back-off.
    for (const { name, image } of allContainers(held))
      if (containerNamed(this.#pod.pod, name)?.image !== image) this.#tasks.cancel(startKey(name));
    this.#pod.want(held);
    this.#wakeup.ring();
  }

  #move(asked: LifecycleRequest): void {
    this.#lifecycle = life.request(this.#lifecycle, asked, this.parts.clock.monotonicMs());
    this.#wakeup.ring();
  }

  #reportMove(before: Lifecycle): void {
    recordEnding(this.#pod, before, this.#lifecycle);
    if (before.state !== this.#lifecycle.state) this.onLifecycle();
  }

  #reportFailedSync(error: unknown): void {
    const message = `cannot look after the pod ${fullName(this.#pod.pod)}: ${messageOf(error)}`;
    this.#report(problem("pod-sync-failing", message));
    this.#pod.recordEvent("Warning", "FailedSync", message);
  }

  #report(found: Problem | undefined): void {
    this.parts.problems.report(`pod ${this.#pod.pod.metadata.uid}`, found);
  }
}
