import { noPodNetwork } from "../cri/client.ts";
import type { RuntimeReport } from "../node/runtime.ts";
import { Topic } from "../system/async.ts";
import type { Loops } from "../system/loops.ts";
import { Allotment } from "./cgroups/cgroup-manager.ts";
import { Checkpoint } from "./checkpoint/store.ts";
import { ApiPods } from "./config/api-pods.ts";
import { ClusterObjects } from "./config/cluster-objects.ts";
import { keepMirrors } from "./config/mirrors.ts";
import { ObjectCache } from "./config/object-cache.ts";
import { StaticPods } from "./config/static-pods.ts";
import type { Context, Outside } from "./context.ts";
import { Steward } from "./eviction/eviction-manager.ts";
import { PullQueue } from "./images/pull-queue.ts";
import type { PodLookup, PodView } from "./lookup.ts";
import { PodManager } from "./manager.ts";
import { RuntimeMonitor } from "./pleg.ts";
import { reportNodeProblems, runtimeCondition } from "./runtime-condition.ts";
import { CONFIG_MIRROR, fullName } from "./spec/traits.ts";
import { redactedPod, type Summary, summaryOf, viewOf, waitingSummary } from "./views.ts";
import type { Worker } from "./worker/worker.ts";

/** Everything that runs pods, put together. */
export class Pods implements PodLookup {
  /** Published when `report` would give something new. */
  readonly changed = new Topic();
  readonly #context: Context;
  readonly #statics: StaticPods;
  readonly #manager: PodManager;
  readonly #steward: Steward;
  #report: Omit<RuntimeReport, "servingPort"> = {
    condition: { state: "unknown" },
    version: undefined,
    imageDiskFull: false,
  };

  constructor(outside: Outside, stopping: AbortSignal) {
    const monitor = new RuntimeMonitor(outside);
    this.#context = {
      ...outside,
      monitor,
      apiPods: new ApiPods(outside),
      objects: new ClusterObjects(outside, stopping),
      objectCache: new ObjectCache(outside.api, outside.system, stopping),
      pulls: new PullQueue(outside.settings, outside.system),
      checkpoint: new Checkpoint(outside),
      allotment: new Allotment(outside, monitor),
    };
    this.#statics = new StaticPods(outside);
    this.#manager = new PodManager(this.#context, this.#statics, stopping);
    this.#steward = new Steward(this.#context, this.#manager, this.#statics);
    for (const topic of [monitor.changed, this.#steward.changed]) topic.subscribe(() => this.#reviseReport());
  }

  /** Returns at once. */
  start(loops: Loops): void {
    const context = this.#context;
    const restored = this.#restore();
    const afterRestore = (name: string, body: Parameters<Loops["start"]>[1]): void =>
      loops.start(name, (signal, pulse) => restored.then(() => body(signal, pulse)));
    loops.start("runtime", (signal, pulse) => context.monitor.run(signal, pulse));
    loops.start("pod-watch", (signal) => context.apiPods.run(signal));
    loops.start("pod-node", (signal) => reportNodeProblems(context, signal));
    afterRestore("syncloop", (signal, pulse) => this.#manager.run(signal, pulse));
    afterRestore("manifests", async (signal) => this.#statics.run(await restored, signal));
    afterRestore("mirrors", (signal) => keepMirrors(context, this.#statics, signal));
    afterRestore("resources", (signal) => this.#steward.guardResources(signal));
    afterRestore("log-rotation", (signal) => this.#steward.rotateLogs(signal));
  }

  report(): Omit<RuntimeReport, "servingPort"> {
    return this.#report;
  }

  summaries(): Summary[] {
    const waiting = [...(this.#context.apiPods.pods?.values() ?? [])].filter(
      ({ metadata }) => !this.#manager.workers.has(metadata.uid) && !metadata.annotations[CONFIG_MIRROR],
    );
    const key = ({ namespace, name }: Summary): string => `${namespace}/${name}`;
    return [...this.#workers().map(summaryOf), ...waiting.map(waitingSummary)].sort((a, b) =>
      key(a) < key(b) ? -1 : 1,
    );
  }

  podList(): unknown {
    return { kind: "PodList", apiVersion: "v1", metadata: {}, items: this.#workers().map(redactedPod) };
  }

  find(namespace: string, name: string): PodView | undefined {
    // A pod that is still leaving may share its name with the one that replaces it.
    const worker = this.#workers().findLast(({ state }) => fullName(state.pod) === `${namespace}/${name}`);
    return worker && viewOf(worker);
  }

  all(): PodView[] {
    return this.#workers().map(viewOf);
  }

  #workers(): Worker[] {
    return [...this.#manager.workers.values()].filter(({ standing }) => standing !== "stray");
  }

  /** Gives the static pods that the checkpoint has, by file. */
  async #restore(): Promise<NonNullable<StaticPods["pods"]>> {
    const { checkpoint, allotment, system, settings } = this.#context;
    const [records, usage] = await Promise.all([checkpoint.load(), system.machine.usage(settings.rootDir)]);
    allotment.measure(usage);
    this.#manager.restore(records);
    return new Map(records.flatMap(({ manifest, pod }) => (manifest ? [[manifest, { ...pod, status: {} }]] : [])));
  }

  #reviseReport(): void {
    const { monitor, system, problems } = this.#context;
    const { facts, state } = monitor;
    const trouble = state.kind === "up" && state.networkTrouble;
    problems.report("pod network", trouble ? noPodNetwork(trouble).problem : undefined);
    const report = {
      condition: runtimeCondition(monitor, this.#report.condition.state === "ready", system.clock.monotonicMs()),
      version: facts && `${facts.name}://${facts.version}`,
      imageDiskFull: this.#steward.imageDiskFull,
    };
    if (Bun.deepEquals(report, this.#report)) return;
    this.#report = report;
    this.changed.publish();
  }
}
