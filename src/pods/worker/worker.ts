import { problem } from "../../problems/problem.ts";
import { scoped, settlesWithin, Wakeup } from "../../system/async.ts";
import { messageOf } from "../../system/errors.ts";
import { refusal } from "../admission/predicates.ts";
import type { PodRecord } from "../checkpoint/record.ts";
import { storedPod } from "../checkpoint/record.ts";
import type { PodHandle } from "../managed-pod.ts";
import { ManagedPod } from "../managed-pod.ts";
import type { Failure, Lifecycle, LifecycleRequest } from "../plan/lifecycle.ts";
import {
  endingOf,
  hasStopped,
  hasTerminated,
  isBeingRemoved,
  isEvicted,
  request,
  SHUTDOWN,
} from "../plan/lifecycle.ts";
import { plan } from "../plan/planner.ts";
import { type KillReason, neverRan } from "../plan/runtime-state.ts";
import { isRuntimeStep, StepError, startKey } from "../plan/steps.ts";
import { isCutShort, type SyncInput } from "../plan/sync-input.ts";
import { isTerminal } from "../pod-api.ts";
import type { ProbeCount } from "../prober/prober.ts";
import { observe } from "../runtime/observer.ts";
import type { Pod } from "../spec/pod.ts";
import type { PodStatus } from "../spec/pod-status.ts";
import { allStatuses } from "../spec/pod-status.ts";
import { allContainers, containerNamed, fullName } from "../spec/traits.ts";
import { statusOf } from "../status/generate.ts";
import type { Admission, WorkerParts } from "./components.ts";
import { PodComponents } from "./components.ts";
import { recordExits } from "./exit-events.ts";
import { Outage } from "./outage.ts";
import { stuckProblem } from "./problems.ts";

/** A look at the runtime though nothing has been heard, in case something was missed. */
const RESYNC_MS = 600_000;
const RETRY_MS = 2000;
/** This many in a row are a problem. Fewer may only mean that the runtime has just gone down. */
const FAILED_SYNCS = 3;
/** How long a shutdown waits for the checkpoint of a pod that always restarts. */
const STORE_MS = 1000;

/** Looks after one pod until nothing of it is left. It observes, asks the planner, and runs the steps that it is given. */
export class PodWorker {
  readonly #pod: ManagedPod;
  readonly #containersToKill: Map<string, KillReason>;
  readonly #refusal: Failure | undefined;
  #mayHaveRun: boolean;
  #lifecycle: Lifecycle = { state: "running" };
  #hasLooked = false;
  /** When the runtime was last asked. News from it since then sets this back to never. */
  #lookedAtMs = Number.NEGATIVE_INFINITY;
  #status: PodStatus;

  readonly #wakeup = new Wakeup();
  readonly #outage = new Outage();
  readonly #own: PodComponents;

  constructor(
    private readonly parts: WorkerParts,
    record: PodRecord,
    readonly admission: Admission,
    private readonly onLifecycle: () => void,
  ) {
    const { ring } = this.#wakeup;
    const { status } = record.pod;
    const pod = new ManagedPod(parts, record.pod, record.manifest, record.hostIps);
    const kill = (id: string, reason: KillReason): void => {
      this.#containersToKill.set(id, reason);
      ring();
    };
    this.#containersToKill = new Map(
      record.killed.map((id) => [id, { message: "It was being stopped", neverSucceeds: true }]),
    );
    this.#mayHaveRun = record.mayHaveRun ?? false;
    // Another version may have stored it. A container for debugging is judged when it is made.
    const planned = { ...record.pod, spec: { ...record.pod.spec, ephemeralContainers: undefined } };
    this.#refusal = refusal(planned, parts.settings.allowedUnsafeSysctls);
    this.#pod = pod;
    this.#status = isTerminal(status) ? status : {};
    this.#own = new PodComponents(parts, pod, record, admission, {
      wake: ring,
      kill,
      store: (signal) => this.#store(signal),
      beforeStop: (signal) => this.#beforeStop(signal),
      beforeStart: (signal) => this.#beforeStart(signal),
      status: () => this.status(),
      lifecycle: () => this.#lifecycle,
    });
    if (record.failure || admission !== "admitted") {
      const { failure } = record;
      this.#move({ type: "terminate", failure, graceSeconds: isEvicted({ failure }) ? 0 : undefined });
    }
    this.#heedSpec();
  }

  get handle(): PodHandle {
    return this.#pod;
  }

  get lifecycle(): Lifecycle {
    return this.#lifecycle;
  }

  /** Whether a reboot now would find all that is known of the pod. */
  get isCheckpointed(): boolean {
    return this.#own.checkpointer.isCurrent;
  }

  /** It is gone but for what the runtime refuses to remove. */
  get isRemnant(): boolean {
    return this.#own.tasks.done.has("remove-files");
  }

  get probeCounts(): ProbeCount[] {
    return this.#own.prober.counts;
  }

  request(asked: LifecycleRequest): void {
    const before = this.#lifecycle;
    this.#move(asked);
    this.#tellOfMove(before);
  }

  /** Stops its containers until the next boot. A pod that may not restart, and has begun, fails instead. */
  suspend(maxSeconds: number): void {
    const { pod, observed } = this.#pod;
    const graceSeconds = Math.min(
      maxSeconds,
      pod.metadata.deletionGracePeriodSeconds ?? pod.spec.terminationGracePeriodSeconds,
    );
    const hasBegun = this.#mayHaveRun || observed.runs.some((run) => !neverRan(run));
    const fails = pod.spec.restartPolicy === "Never" && hasBegun && this.#lifecycle.state === "running";
    this.request(fails ? { type: "terminate", failure: SHUTDOWN, graceSeconds } : { type: "suspend", graceSeconds });
  }

  /** Takes the API server's latest copy of the pod, or of a static pod's mirror. Undefined if it has none in view. */
  update(object: Pod | undefined): void {
    const held = this.#pod;
    if (!this.#own.reporter.aim(object) || !object) return;
    this.#wakeup.ring();
    if (held.manifest) return;
    const [before, after] = [held.pod.metadata, object.metadata];
    // A mended image name waits neither for the old one's pull nor for its back-off.
    for (const { name, image } of allContainers(object))
      if (containerNamed(held.pod, name)?.image !== image) this.#own.tasks.cancel(startKey(name));
    held.pod = object.unreadable ? { ...held.pod, metadata: after } : object;
    if (!Bun.deepEquals([before.labels, before.annotations], [after.labels, after.annotations]))
      this.#own.volumes.invalidate();
    if (isTerminal(object.status) && !isTerminal(this.#status)) this.#status = object.status;
    this.#heedSpec();
  }

  /** Something of the pod has changed in the runtime. */
  lookAgain(): void {
    this.#lookedAtMs = Number.NEGATIVE_INFINITY;
    this.#wakeup.ring();
  }

  /** The network or the runtime has come or gone, so what failed may work now. */
  retryNow(): void {
    this.#own.tasks.retryNow();
    this.#own.volumes.invalidate();
  }

  /** Undefined until the runtime has been asked. Once it is Succeeded or Failed, it never changes. */
  status(): PodStatus | undefined {
    if (isTerminal(this.#status)) return this.#status;
    if (!this.#hasLooked) return undefined;
    this.#status = statusOf(this.syncInput(), {
      runtimeName: this.parts.runtimeMonitor.facts?.name ?? "",
      hostIps: this.#pod.surroundings().hostIps,
      startTime: this.#pod.shownStartTime,
      nowMs: this.parts.nowMs(),
      earlier: [this.#own.reporter.reported, this.#status],
      isReady: (run) => this.#own.prober.isReady(run),
    });
    return this.#status;
  }

  syncInput(): SyncInput {
    return {
      pod: this.#pod.pod,
      lifecycle: this.#lifecycle,
      observed: this.#pod.observed,
      isFresh: this.#hasLooked && this.#isFresh(),
      volumes: this.#own.volumes,
      containersToKill: this.#containersToKill,
      progress: this.#own.tasks,
      mayHaveRun: this.#mayHaveRun,
      refusal: this.#refusal ?? this.#own.volumes.claims.refusal,
      ageMs: this.#pod.ageMs,
      hasStarted: (run) => !this.#own.executor.inPostStart.has(run.id) && this.#own.prober.hasStarted(run),
    };
  }

  /** All that must outlast the agent. */
  record(): PodRecord {
    const { pod, manifest, lastHostIps } = this.#pod;
    const containersToKill = this.#containersToKill;
    return {
      pod: storedPod(pod, this.status() ?? {}, this.#pod.startTime),
      manifest,
      failure: endingOf(this.#lifecycle)?.failure,
      images: this.#own.images.ran,
      started: this.#own.prober.started,
      killed: [...containersToKill.keys()].filter((id) => isCutShort({ pod, containersToKill }, id)),
      mayHaveRun: this.#mayHaveRun || undefined,
      hostIps: lastHostIps,
      claims: this.#own.volumes.claims.stored,
      hostFiles: this.#own.volumes.storedHostFiles,
      devices: this.#own.devices?.assignments,
      tokens: isTerminal(this.#status) ? undefined : this.#own.volumes.storedTokens,
      ...this.#own.inputs.stored(isTerminal(this.#status)),
    };
  }

  /** Resolves once the pod has been removed. Stopping the agent leaves the pod as it is. */
  run(stopping: AbortSignal): Promise<void> {
    const { clock, problems } = this.parts;
    const loop = async (signal: AbortSignal): Promise<void> => {
      await this.#own.start(signal);
      for (let failures = 0; ; ) {
        let wakeAtMs: number;
        try {
          wakeAtMs = await this.#sync(signal);
          failures = 0;
        } catch (error) {
          signal.throwIfAborted();
          this.#tellOfFailedSync(error, ++failures);
          this.#lookedAtMs = Number.NEGATIVE_INFINITY;
          wakeAtMs = clock.monotonicMs() + RETRY_MS;
        }
        if (this.#lifecycle.state === "removed") return;
        await this.#wakeup.wait(clock, Math.ceil(Math.min(wakeAtMs - clock.monotonicMs(), RESYNC_MS)), signal);
      }
    };
    return scoped(stopping, loop).finally(() => problems.report(`pod ${this.#pod.pod.metadata.uid}`, undefined));
  }

  /** Says when it is next needed, if there is no news. */
  async #sync(signal: AbortSignal): Promise<number> {
    const { clock, runtimeMonitor, problems } = this.parts;
    const tasks = this.#own.tasks;
    if (tasks.reap().some(isRuntimeStep)) this.#lookedAtMs = Number.NEGATIVE_INFINITY;
    if (!this.#isFresh() && runtimeMonitor.state.kind === "up") await this.#observe(signal);
    const isLacking = !this.parts.reachability.isReachable || this.#own.volumes.lacksToken;
    if (this.#hasLooked) this.#pod.observed = this.#outage.forgive(this.#pod.observed, isLacking, clock.monotonicMs());
    const before = this.#lifecycle;
    const { lifecycle, steps, cancel, stuck, wakeAtMs } = plan(this.syncInput(), clock.monotonicMs());
    this.#lifecycle = lifecycle;
    this.#tellOfMove(before);
    // A static pod whose manifest is put back must not be remembered as one that has finished.
    const isForgotten = isBeingRemoved(lifecycle) && (hasTerminated(lifecycle) || this.#pod.manifest);
    // This also fixes the final status, before any step removes what it is made from.
    const record = this.#hasLooked && this.record();
    if (record && this.admission === "admitted" && !isForgotten) this.#own.checkpointer.keep(record);
    if (hasStopped(lifecycle)) this.#own.devices?.release();
    for (const key of cancel) tasks.cancel(key);
    for (const step of steps) this.#own.launch(step);
    if (lifecycle.state === "running") void this.#own.executor.applyLimits();
    this.#own.prober.sync(this.syncInput(), this.#own.executor.inPostStart);
    if (this.#isFresh())
      problems.report(`pod ${this.#pod.pod.metadata.uid}`, stuck && stuckProblem(this.#pod.pod, stuck));
    this.#own.reporter.wakeup.ring();
    return wakeAtMs;
  }

  #isFresh(): boolean {
    return this.parts.clock.monotonicMs() - this.#lookedAtMs < RESYNC_MS;
  }

  async #observe(signal: AbortSignal): Promise<void> {
    const held = this.#pod;
    const before = held.observed;
    this.#lookedAtMs = this.parts.clock.monotonicMs();
    const shown = [held.pod.status, this.#own.reporter.reported].flatMap(allStatuses);
    const isAnswered = (id: string): boolean =>
      this.#own.executor.ownStarts.has(id) || shown.some(({ containerID }) => containerID?.endsWith(`://${id}`));
    const observed = await observe(this.parts, held, isAnswered, signal);
    held.observed = observed;
    if (this.parts.nodeIps().length > 0) held.lastHostIps = this.parts.nodeIps();
    if (this.#hasLooked) recordExits(held, before, this.syncInput());
    this.#hasLooked = true;
    this.#own.tasks.prune(observed);
    this.#own.images.noteRuns();
    await this.#own.devices?.noteRuns();
    for (const id of this.#containersToKill.keys())
      if (!observed.runs.some((run) => run.id === id)) this.#containersToKill.delete(id);
  }

  #store(signal: AbortSignal): Promise<boolean> {
    this.#own.checkpointer.keep(this.record());
    return this.#own.checkpointer.flush(signal).catch(() => false);
  }

  /** After a power cut the runtime may have no record of a start, so a pod that may not restart keeps its own. */
  async #beforeStart(signal: AbortSignal): Promise<void> {
    if (this.#mayHaveRun || this.#pod.pod.spec.restartPolicy !== "Never") return;
    this.#mayHaveRun = true;
    const isStored = await this.#store(signal);
    this.#mayHaveRun = isStored;
    if (!isStored) throw new StepError("CreateContainerError", "it may run only once, and its start cannot be stored");
  }

  /** An exit with 0 would pass for success at the next boot, unless it is stored that a shutdown caused it. */
  async #beforeStop(signal: AbortSignal): Promise<boolean> {
    const isShutdown = this.#lifecycle.state === "suspended" || endingOf(this.#lifecycle)?.failure === SHUTDOWN;
    if (!isShutdown) return true;
    if (this.#pod.pod.spec.restartPolicy !== "Always") return this.#store(signal);
    // It runs again however it exits, so a full or hung disk must not cost it its clean stop.
    await settlesWithin(this.parts.clock, STORE_MS, this.#store(signal));
    return true;
  }

  #tellOfFailedSync(error: unknown, count: number): void {
    const { pod } = this.#pod;
    if (count !== FAILED_SYNCS) return;
    const message = `cannot look after the pod ${fullName(pod)}: ${messageOf(error)}`;
    this.parts.problems.report(`pod ${pod.metadata.uid}`, problem("pod-sync-failing", message));
    this.#pod.recordEvent("Warning", "FailedSync", message);
  }

  /** A pod that is deleted, or that has a final status, ends. */
  #heedSpec(): void {
    const { metadata, spec } = this.#pod.pod;
    if (isTerminal(this.#status)) this.#move({ type: "terminate" });
    const graceSeconds = metadata.deletionGracePeriodSeconds ?? spec.terminationGracePeriodSeconds;
    if (metadata.deletionTimestamp) this.#move({ type: "terminate", graceSeconds });
  }

  #move(asked: LifecycleRequest): void {
    this.#lifecycle = request(this.#lifecycle, asked, this.parts.clock.monotonicMs());
    this.#wakeup.ring();
  }

  #tellOfMove(before: Lifecycle): void {
    const failure = !endingOf(before) && endingOf(this.#lifecycle)?.failure;
    if (failure)
      this.#pod.recordEvent(
        failure.reason === "DeadlineExceeded" ? "Normal" : "Warning",
        failure.reason,
        failure.message,
      );
    if (before.state !== this.#lifecycle.state || this.isRemnant) this.onLifecycle();
  }
}
