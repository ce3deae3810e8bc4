import { scoped, Wakeup } from "../../system/async.ts";
import { messageOf } from "../../system/errors.ts";
import { Recorder } from "../checkpoint/checkpointer.ts";
import type { PodRecord } from "../checkpoint/store.ts";
import { Inputs } from "../config/inputs.ts";
import type { Context } from "../context.ts";
import { Executor } from "../kuberuntime/executor.ts";
import { observe } from "../kuberuntime/observer.ts";
import { PodState, StepError } from "../managed-pod.ts";
import { hasStopped, isStartKey, keyOf, plan, startKey } from "../plan/planner.ts";
import { currentSandbox, hasRunItsCourse, type Observed } from "../plan/sync-input.ts";
import { isTerminal } from "../pod-api.ts";
import { Probes } from "../prober/prober.ts";
import type { Pod } from "../spec/pod.ts";
import type { PodStatus } from "../spec/pod-status.ts";
import { allContainers, fullName } from "../spec/traits.ts";
import { type Failure, statusOf, waitingOf } from "../status/generate.ts";
import { Reporter } from "../status/reporter.ts";
import { Volumes } from "../volumes/volume-manager.ts";
import { Tasks } from "./tasks.ts";

/** A look at the runtime though nothing has been heard, in case something was missed. */
const RESYNC_MS = 600_000;
const RETRY_MS = 2000;
/** The date may be stepped, so a deadline by it is checked at least this often. */
const DATE_CHECK_MS = 30_000;
/** An evicted pod that has not stopped by now gives up its files all the same. */
const EVICTION_OVERDUE_MS = 10_000;
const DEADLINE = {
  reason: "DeadlineExceeded",
  message: "Pod was active on the node longer than the specified deadline",
};

/** `admitted` pods may run and are checkpointed. A `turned-away` one never ran, and a `stray` is only to be removed. */
export type Standing = "admitted" | "turned-away" | "stray";

/** Looks after one pod, from its admission until nothing of it is left: look, plan, act, and look again. */
export class Worker {
  readonly state: PodState;
  readonly recorder: Recorder;
  /** Nothing of it runs or is mounted, and nothing will again. */
  vacated = false;
  /** The pod is gone from its source, and all trace of it is to go too. */
  dismissed = false;

  readonly #wakeup = new Wakeup();
  readonly #tasks: Tasks;
  readonly #inputs: Inputs;
  readonly #volumes: Volumes;
  readonly #probes: Probes;
  readonly #reporter: Reporter;
  #stale = true;
  #hasLooked = false;
  #erased = false;
  #shedding = false;
  #emptied = false;
  #lastStatus: PodStatus = {};

  constructor(
    private readonly context: Context,
    record: PodRecord,
    readonly standing: Standing,
    /** Called when the pod gives up its resources. */
    private readonly onVacated: () => void,
  ) {
    const state = new PodState(context, record, this.#wakeup.ring);
    this.state = state;
    this.recorder = new Recorder(state);
    this.#tasks = new Tasks(state);
    this.#inputs = new Inputs(state);
    this.#volumes = new Volumes(state, this.#inputs);
    this.#probes = new Probes(state);
    this.#reporter = new Reporter(state, this);
    state.ending = standing !== "admitted" || state.finalStatus !== undefined || record.failure !== undefined;
    if (record.failure?.reason === "Evicted") this.#end(0);
    this.#heedDeletion();
  }

  /** When it was evicted, or when this agent found it so. */
  get evictedAtMs(): number | undefined {
    return this.state.record.failure?.reason === "Evicted" ? this.state.killAtMs : undefined;
  }

  /** Takes the API server's latest copy of the pod, or of a static pod's mirror. Undefined if it has none in view. */
  update(object: Pod | undefined): void {
    const { state } = this;
    if (!this.#reporter.aim(object) || !object) return;
    if (!state.record.manifest) {
      const [before, after] = [state.pod.metadata, object.metadata];
      const relabelled = !Bun.deepEquals([before.labels, before.annotations], [after.labels, after.annotations]);
      // A mended image name waits neither for the old one's pull nor for its back-off.
      for (const { name, image } of allContainers(object)) {
        if (state.containerNamed(name)?.image === image) continue;
        state.setbacks.delete(startKey(name));
        this.#tasks.cancel((key) => key === startKey(name));
      }
      state.record.pod = object.unreadable ? { ...state.pod, metadata: after } : object;
      if (relabelled) this.#volumes.invalidate();
      if (isTerminal(object.status)) state.finalStatus ??= object.status;
      if (state.finalStatus) this.#end();
      this.#heedDeletion();
    }
    state.touch();
  }

  /** Something of the pod has changed in the runtime. */
  readonly lookAgain = (): void => {
    this.#stale = true;
    this.state.touch();
  };

  /** The network or the runtime has come or gone, so what failed may work now. */
  retryNow(): void {
    for (const setback of this.state.setbacks.values()) setback.retryAtMs = 0;
    this.#reporter.wakeup.ring();
    this.#volumes.invalidate();
  }

  /** Ends the pod for good, with the status Failed. */
  fail(failure: Failure, graceSeconds?: number): void {
    if (this.state.ending) return;
    this.state.record.failure = failure;
    this.state.tell(failure === DEADLINE ? "Normal" : "Warning", failure.reason, failure.message);
    this.#end(graceSeconds ?? this.state.pod.spec.terminationGracePeriodSeconds);
  }

  dismiss(): void {
    this.dismissed = true;
    this.#end();
  }

  /** Has a finished pod give up its containers and logs. Says whether that is news, and so will free some space. */
  shed(): boolean {
    // Until its end is stored, only its containers show that it must not run again.
    const remembered = this.standing !== "admitted" || this.recorder.isCurrent;
    if (this.#shedding || !this.vacated || !remembered || this.state.observed.sandboxes.length === 0) return false;
    this.#shedding = true;
    this.state.touch();
    return true;
  }

  status(): PodStatus | undefined {
    const { state, context } = this;
    if (state.finalStatus || !this.#hasLooked) return state.finalStatus;
    this.#lastStatus = statusOf(state, {
      runtimeName: context.monitor.facts?.name ?? "",
      hostIps: state.hostIps(),
      startTime: state.startTime,
      nowMs: context.nowMs(),
      failure: state.record.failure,
      stopped: this.#hasStopped(),
      earlier: [state.serverStatus, this.#lastStatus],
      isReady: (run) => state.isReady(run),
    });
    return this.#lastStatus;
  }

  /** Resolves once the pod has been dismissed and erased. Stopping the agent leaves the pod as it is. */
  run(stopping: AbortSignal): Promise<void> {
    const { clock } = this.context.system;
    const executor = new Executor(this.state, this.#inputs, this.#volumes, stopping);
    const loop = async (signal: AbortSignal): Promise<void> => {
      // It ends only by being stopped.
      this.#reporter.run(signal).catch(() => {});
      while (!this.#erased) {
        const waitMs = await this.#turn(executor, signal).catch((error) => {
          signal.throwIfAborted();
          this.context.log.debug("cannot look at a pod", { pod: fullName(this.state.pod), cause: messageOf(error) });
          this.#stale = true;
          return RETRY_MS;
        });
        const rang = await this.#wakeup.wait(clock, Math.ceil(Math.min(waitMs, RESYNC_MS)), signal);
        if (!rang && waitMs >= RESYNC_MS) this.#stale = true;
      }
    };
    return scoped(stopping, loop).finally(() => {
      this.#tasks.cancel(() => true);
      this.#probes.stop();
      this.#volumes.unfollow();
    });
  }

  /** Says how long to wait if there is no news. */
  async #turn(executor: Executor, signal: AbortSignal): Promise<number> {
    const { state, context } = this;
    const tasks = this.#tasks;
    if (tasks.reap().some((key) => key !== "record" && key !== "volumes")) this.#stale = true;
    if (this.#stale && context.monitor.state.kind === "up") {
      this.#stale = false;
      this.#take(await observe(state, signal));
    }
    const nowMs = context.system.clock.monotonicMs();
    const wakeTimes: number[] = [];
    const attempt = (key: string, atMs: number, work: (signal: AbortSignal) => Promise<void>): void => {
      const dueMs = Math.max(atMs, tasks.dueAtMs(key));
      if (dueMs <= nowMs) tasks.launch(key, work);
      else wakeTimes.push(dueMs);
    };
    // While the runtime is away, volumes are kept fresh and nothing else is decided.
    const sighted = this.#hasLooked && !this.#stale;
    if (sighted && !state.ending) wakeTimes.push(nowMs + this.#checkForEnd());
    if (!state.ending) {
      // News that came while the last try was failing is not kept waiting.
      const setback = state.setbacks.get("volumes");
      if (setback && this.#volumes.dueAtMs === 0) setback.retryAtMs = 0;
      attempt("volumes", setback ? 0 : this.#volumes.dueAtMs, (scope) => this.#provide(scope));
    }
    if (sighted) {
      const { steps, wakeAtMs } = plan(state, tasks.busy, nowMs);
      wakeTimes.push(wakeAtMs);
      for (const step of steps) {
        tasks.launch(
          keyOf(step),
          (scope) => executor.run(step, scope),
          step.kind === "start" ? step.container.name : undefined,
        );
      }
      const sandbox = currentSandbox(state.observed);
      if (sandbox && !state.ending) void executor.limit(sandbox.id);
      if (this.#hasStopped()) {
        state.finalStatus ??= this.status();
        if (!this.vacated && !tasks.busy.has("volumes")) attempt("vacate", 0, (scope) => this.#vacate(executor, scope));
        else if (this.dismissed && tasks.busy.size === 0) attempt("erase", 0, (scope) => this.#erase(executor, scope));
        else if (this.#shedding && state.observed.sandboxes.length > 0)
          attempt("shed", 0, (scope) => executor.purge(scope));
      } else if (this.evictedAtMs !== undefined && !tasks.busy.has("volumes")) {
        // The network plugin may be failing, and on a full disk the runtime cannot even record a container's exit.
        if (!this.#emptied || state.observed.runs.some((run) => run.state === "exited" && !run.lost))
          attempt("vacate", this.evictedAtMs + EVICTION_OVERDUE_MS, (scope) => this.#empty(executor, scope));
      }
    }
    // A static pod whose manifest is put back must not be remembered as one that has finished.
    const forgotten = this.dismissed && (this.vacated || state.record.manifest);
    if (this.standing === "admitted" && this.#hasLooked && !forgotten) {
      const write = this.recorder.pending(this.status());
      // The problem board tells of a failure, and the pod runs on without its entry.
      if (write) attempt("record", 0, write);
    }
    this.#probes.sync();
    this.#reporter.wakeup.ring();
    return Math.min(...wakeTimes) - nowMs;
  }

  #take(observed: Observed): void {
    const { state } = this;
    const known = new Map(
      state.observed.runs.filter((run) => run.state === "exited").map((run) => [run.id, run.reason]),
    );
    state.observed = observed;
    for (const run of observed.runs) {
      const container = state.containerNamed(run.name);
      if (!this.#hasLooked || run.state !== "exited" || known.get(run.id) === run.reason || !container) continue;
      if (run.reason === "OOMKilled")
        state.tell("Warning", "OOMKilled", `Container ${run.name} ran out of memory`, run.name);
      if (waitingOf(state, container)?.reason !== "CrashLoopBackOff") continue;
      state.tell("Warning", "BackOff", `Back-off restarting failed container ${run.name}`, run.name);
    }
    // A start whose answer was lost may have worked after all.
    for (const run of observed.runs) if (run.state === "running") state.setbacks.delete(startKey(run.name));
    for (const byRun of [state.condemned, state.readiness]) {
      for (const id of byRun.keys()) if (!observed.runs.some((run) => run.id === id)) byRun.delete(id);
    }
    this.#hasLooked = true;
    this.recorder.absorb();
  }

  /** Ends the pod if its time has come. Otherwise says how long that may take. */
  #checkForEnd(): number {
    const { state } = this;
    if (hasRunItsCourse(state)) this.#end();
    const seconds = state.pod.spec.activeDeadlineSeconds;
    if (seconds === undefined) return Number.POSITIVE_INFINITY;
    const leftMs = Date.parse(state.startTime) + 1000 * seconds - this.context.nowMs();
    if (leftMs <= 0) this.fail(DEADLINE);
    return Math.min(DATE_CHECK_MS, Math.max(0, leftMs));
  }

  #heedDeletion(): void {
    const { metadata, spec } = this.state.pod;
    if (metadata.deletionTimestamp)
      this.#end(metadata.deletionGracePeriodSeconds ?? spec.terminationGracePeriodSeconds);
  }

  /** Without a grace, each container gets the one that it was made with. */
  #end(graceSeconds?: number): void {
    const { state } = this;
    const killAtMs = this.context.system.clock.monotonicMs() + 1000 * (graceSeconds ?? Number.POSITIVE_INFINITY);
    if (killAtMs < (state.killAtMs ?? Number.POSITIVE_INFINITY)) {
      state.killAtMs = killAtMs;
      this.#tasks.cancel((key) => key.startsWith("stop "));
    }
    state.ending = true;
    this.#tasks.cancel((key) => isStartKey(key) || key === "volumes");
    state.touch();
  }

  #hasStopped(): boolean {
    return hasStopped(this.state) && ![...this.#tasks.busy].some((key) => isStartKey(key) || key.startsWith("stop"));
  }

  async #provide(signal: AbortSignal): Promise<void> {
    const stocked = this.#inputs.stockUp(signal);
    await this.#volumes.sync(signal).catch((error) => {
      throw new StepError("FailedMount", error);
    });
    this.state.touch();
    await stocked;
  }

  /** Frees what can be freed of a pod that has not stopped. */
  async #empty(executor: Executor, signal: AbortSignal): Promise<void> {
    const { layout, observed } = this.state;
    this.#volumes.unfollow();
    for (const folder of [layout.mounts, layout.logs]) await this.context.host.remove(folder);
    for (const run of observed.runs) if (run.state === "exited") await executor.run({ kind: "remove", run }, signal);
    this.#emptied = true;
  }

  async #vacate(executor: Executor, signal: AbortSignal): Promise<void> {
    const { state, context } = this;
    this.#volumes.unfollow();
    await context.host.remove(state.layout.mounts);
    if (state.observed.sandboxes.length > 0) await context.allotment.release(state.pod, this.standing !== "stray");
    // It was evicted for what it took up, its logs and its containers' own files included.
    if (this.evictedAtMs !== undefined) await executor.purge(signal);
    this.vacated = true;
    this.onVacated();
  }

  async #erase(executor: Executor, signal: AbortSignal): Promise<void> {
    const { state, context } = this;
    await executor.purge(signal);
    await context.host.remove(state.layout.folder);
    await context.checkpoint.remove(state.pod.metadata.uid);
    this.#erased = true;
  }
}
