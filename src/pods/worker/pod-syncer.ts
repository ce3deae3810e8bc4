import type { Settings } from "../../config/settings.ts";
import type { Reachability } from "../../kube/reachability.ts";
import type { Problem } from "../../problems/problem.ts";
import type { Clock } from "../../system/clock.ts";
import { refusal } from "../admission/predicates.ts";
import type { Executor } from "../executor/executor.ts";
import type { Host } from "../host/host.ts";
import type { ManagedPod } from "../managed-pod.ts";
import type { Failure } from "../plan/lifecycle.ts";
import { plan } from "../plan/planner.ts";
import { isRuntimeStep, type Step } from "../plan/steps.ts";
import type { SyncInput } from "../plan/sync-input.ts";
import type { Prober } from "../prober/prober.ts";
import type { Observer } from "../runtime/observer.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import type { PodStatus } from "../spec/pod-status.ts";
import type { PodStatusReporter } from "../status/reporter.ts";
import type { StatusTracker } from "../status/tracker.ts";
import type { CheckpointEntry } from "./checkpoint-entry.ts";
import type { ContainersToKill } from "./containers-to-kill.ts";
import { recordExits } from "./events.ts";
import { Outage } from "./outage.ts";
import type { PodLifecycle } from "./pod-lifecycle.ts";
import { podProblem } from "./problems.ts";
import type { PodResources } from "./resources.ts";
import type { Tasks } from "./tasks.ts";

interface NodeParts {
  settings: Pick<Settings, "allowedUnsafeSysctls">;
  clock: Clock;
  host: Pick<Host, "files">;
  runtimeMonitor: Pick<RuntimeMonitor, "state">;
  reachability: Pick<Reachability, "isReachable">;
}

interface PodParts {
  lifecycle: PodLifecycle;
  containersToKill: ContainersToKill;
  tasks: Tasks;
  resources: Pick<PodResources, "all" | "podImages">;
  observer: Observer;
  executor: Executor;
  prober: Prober;
  status: StatusTracker;
  reporter: Pick<PodStatusReporter, "reported" | "wakeup">;
  entry: CheckpointEntry;
}

interface SyncHooks {
  report(found: Problem | undefined): void;
  /** The pod's predecessor may wait for what was being set up. */
  setUpEnded(): void;
}

/** One pod's sync: it observes, asks the planner, and runs the steps that it is given. */
export class PodSyncer {
  readonly #refusal: Failure | undefined;
  readonly #outage = new Outage();

  constructor(
    private readonly node: NodeParts,
    private readonly pod: ManagedPod,
    private readonly parts: PodParts,
    private readonly hooks: SyncHooks,
  ) {
    // Another version may have stored it. A container for debugging is judged when it is made.
    const planned = { ...pod.pod, spec: { ...pod.pod.spec, ephemeralContainers: undefined } };
    this.#refusal = refusal(planned, node.settings.allowedUnsafeSysctls);
  }

  input(): SyncInput {
    const { lifecycle, containersToKill, tasks, resources, observer, executor, prober, entry } = this.parts;
    return {
      pod: this.pod.pod,
      lifecycle: lifecycle.current,
      observed: this.pod.observed,
      isFresh: observer.isFresh,
      resources: resources.all,
      containersToKill: containersToKill.reasons,
      progress: tasks,
      pulls: resources.podImages.notes(tasks),
      mayHaveRun: entry.mayHaveRun,
      refusal: this.#refusal ?? resources.all.find((each) => each.refusal)?.refusal,
      ageMs: this.pod.ageMs,
      hasStarted: (run) => !executor.inPostStart.has(run.id) && prober.hasStarted(run),
    };
  }

  /** Undefined until the runtime has been asked. */
  status(): PodStatus | undefined {
    const { status, reporter, prober } = this.parts;
    if (!this.pod.hasBeenObserved && !status.isFinal) return undefined;
    return status.compute(this.input(), reporter.reported, (run) => prober.isReady(run));
  }

  /** Says when it is next needed, unless something changes. */
  async sync(signal: AbortSignal): Promise<number> {
    const { lifecycle, tasks, resources, observer } = this.parts;
    if (lifecycle.current.state === "restored") return Infinity;
    try {
      const ended = tasks.reap();
      if (ended.some(isRuntimeStep)) observer.invalidate();
      if (ended.length > 0 && !resources.podImages.ready) this.hooks.setUpEnded();
      if (!observer.isFresh && this.node.runtimeMonitor.state.kind === "up") await this.#observe(signal);
      return this.#act();
    } catch (error) {
      observer.invalidate();
      throw error;
    }
  }

  async #observe(signal: AbortSignal): Promise<void> {
    const { pod } = this;
    const { containersToKill, tasks, resources, observer, reporter } = this.parts;
    const before = pod.hasBeenObserved && pod.observed;
    pod.setObserved(await observer.observe(reporter.reported, signal));
    if (before) recordExits(pod, before, this.input());
    else containersToKill.addEndedWithDevice();
    tasks.prune(pod.observed);
    containersToKill.prune();
    for (const each of resources.all) await each.observe?.();
  }

  #act(): number {
    const { pod } = this;
    const { clock, reachability } = this.node;
    const { tasks, resources, observer, executor, prober, reporter, entry } = this.parts;
    const isLacking = !reachability.isReachable || resources.all.some((each) => each.isIncomplete);
    if (pod.hasBeenObserved) pod.observed = this.#outage.resetCrashCounts(pod.observed, isLacking, clock.monotonicMs());
    const { lifecycle, steps, cancel, stuck, wakeAtMs } = plan(this.input(), clock.monotonicMs());
    this.parts.lifecycle.advance(lifecycle);
    if (lifecycle.state === "removed") return 0;
    pod.fixStartTime();
    // A final status is fixed here, before any step removes what it is made from.
    const status = this.status();
    if (status) this.parts.status.commit(status);
    if (status) for (const each of resources.all) each.noteStatus?.(status, prober.hasVerdicts);
    entry.update();
    for (const key of cancel) tasks.cancel(key);
    for (const step of steps) tasks.launch(step, (own) => this.#perform(step, own));
    prober.sync(this.input(), executor.inPostStart);
    const failing = stuck.filter((retry) => !resources.podImages.isRecovering(retry));
    // The API server gives a pod that has been deleted no token, and nobody can mend that.
    const isServed = reachability.isReachable && !pod.pod.metadata.deletionTimestamp;
    if (observer.isFresh) this.hooks.report(podProblem(pod, failing, resources.all, isServed));
    reporter.wakeup.ring();
    return wakeAtMs;
  }

  async #perform(step: Step, signal: AbortSignal): Promise<void> {
    const { resources, executor, entry } = this.parts;
    const resource = resources.all.find(({ name }) => "resource" in step && name === step.resource);
    switch (step.kind) {
      case "set-up":
        return resource?.setUp?.(signal);
      case "tear-down":
        return resource?.tearDown?.();
      case "store-start":
        return entry.storeStart(signal);
      case "store-shutdown":
        return entry.storeShutdown(step.runIds, signal);
      case "remove-checkpoint":
        return entry.remove(signal);
      case "remove-logs":
        return this.node.host.files.remove(this.pod.layout.logs);
      case "remove-files":
        return this.node.host.files.remove(this.pod.layout.folder);
      default:
        return executor.run(step, signal);
    }
  }
}
