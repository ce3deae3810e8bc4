import type { Settings } from "../config/settings.ts";
import type { Runtime } from "../cri/runtime.ts";
import type { Api } from "../kube/api.ts";
import type { EventSink } from "../kube/events.ts";
import type { NodeView } from "../node/node-view.ts";
import type { ResourceMonitor } from "../node/resource-monitor.ts";
import type { RuntimeReport } from "../node/runtime.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { settlesWithin, Topic } from "../system/async.ts";
import type { Log } from "../system/log.ts";
import { orWarn } from "../system/log.ts";
import type { Loops } from "../system/loops.ts";
import type { MachineFacts } from "../system/machine.ts";
import type { System } from "../system/system.ts";
import { dnsProblem, reportNodeProblems } from "./admission/node-problems.ts";
import { Rejections } from "./admission/rejections.ts";
import { CgroupManager } from "./cgroups/cgroup-manager.ts";
import { CheckpointStore } from "./checkpoint/store.ts";
import { repeatChore } from "./chore.ts";
import { Devices } from "./devices/devices.ts";
import { cgroupPath, type Host } from "./host/host.ts";
import { housekeeping } from "./housekeeping.ts";
import { NodeImages } from "./images/node-images.ts";
import { NodeLogins } from "./images/node-logins.ts";
import { PullQueue } from "./images/pull-queue.ts";
import type { PodLookup, PodView } from "./lookup.ts";
import type { ManagerParts } from "./manager.ts";
import { PodManager } from "./manager.ts";
import { ClusterObjects } from "./objects/cluster-objects.ts";
import { ObjectCache } from "./objects/object-cache.ts";
import { rotateLogs } from "./runtime/log-rotation.ts";
import { Pleg } from "./runtime/pleg.ts";
import { sendPodCidr } from "./runtime/pod-cidr.ts";
import { RuntimeMonitor } from "./runtime/runtime-monitor.ts";
import { ApiPods } from "./sources/api-pods.ts";
import { keepMirrors } from "./sources/mirrors.ts";
import { StaticPods } from "./sources/static-pods.ts";
import type { Pod } from "./spec/pod.ts";
import { CONFIG_MIRROR, fullName } from "./spec/traits.ts";
import type { StatsSource, StatsSources } from "./stats/source.ts";
import type { Summary } from "./views.ts";
import { redactedPod, summaryOf, viewOf, waitingSummary } from "./views.ts";
import type { PodWorker } from "./worker/worker.ts";

/** All that the code which runs pods is given. Each of its parts declares the few of these that it takes. */
export interface PodsParts extends Pick<System, "clock" | "random" | "disk" | "machine" | "run" | "env"> {
  settings: Settings;
  facts: MachineFacts;
  log: Log;
  problems: ProblemBoard;
  api: Api;
  events: EventSink;
  view: NodeView;
  resources: ResourceMonitor;
  runtime: Runtime;
  host: Host;
  /** Aborts when the agent stops. */
  stopping: AbortSignal;
  nowMs(): number;
  isDateKnown(): boolean;
  nodeIps(): string[];
}

const SHUTTING_DOWN = { state: "not-ready", message: "node is shutting down" } as const;
/** How long a shutdown that comes as the agent starts waits to learn its pods from the checkpoint. */
const RESTORE_MS = 10_000;

/** Adds the parts that all pods share. */
function wire(given: PodsParts): PodsParts & ManagerParts & { devices: Devices } {
  const { settings, api, clock, stopping } = given;
  const runtimeMonitor = new RuntimeMonitor(given);
  const pleg = new Pleg({ clock, runtime: given.runtime, runtimeMonitor });
  return {
    ...given,
    pleg,
    runtimeMonitor,
    reachability: api.reachability,
    apiPods: new ApiPods(given),
    statics: new StaticPods(given),
    objects: new ClusterObjects(api, clock, stopping),
    objectCache: new ObjectCache(api, given, stopping),
    checkpoints: new CheckpointStore(given),
    rejections: new Rejections(given.events),
    devices: new Devices({ ...given, runtimeMonitor }),
    claimedPaths: new Map(),
    pulls: new PullQueue(settings, given),
    nodeLogins: new NodeLogins(given),
    cgroups: new CgroupManager({ ...given, runtimeMonitor }),
  };
}

/** Everything that runs pods, put together. */
export class Pods implements PodLookup {
  /** Published when `report` would give something new. */
  readonly changed = new Topic();
  readonly #parts: ReturnType<typeof wire>;
  readonly #manager: PodManager;
  readonly #images: NodeImages;
  #restored: Promise<unknown> = Promise.resolve();
  #report: Omit<RuntimeReport, "servingPort"> = { condition: { state: "unknown" }, version: undefined };

  constructor(given: PodsParts) {
    this.#parts = wire(given);
    this.#manager = new PodManager(this.#parts);
    this.#images = new NodeImages(this.#parts);
    this.#images.changed.subscribe(() => this.changed.publish());
    const { runtimeMonitor, settings, host, log, stopping, problems } = this.#parts;
    for (const topic of [runtimeMonitor.changed, this.#parts.devices.countsChanged])
      topic.subscribe(() => this.#reviseReport());
    const unsubscribe = runtimeMonitor.changed.subscribe(() => {
      if (runtimeMonitor.state.kind !== "up") return;
      unsubscribe();
      if (settings.makeIPTablesUtilChains)
        orWarn(log, "make the chain KUBE-IPTABLES-HINT", host.hintIptables(), stopping).catch(() => {});
    });
    if (settings.clusterDNS.length === 0)
      this.#manager.changed.subscribe(() => problems.report("cluster DNS", dnsProblem(this.#manager.wantedPods())));
  }

  /** Returns at once. */
  start(loops: Loops): void {
    const parts = this.#parts;
    const manager = this.#manager;
    const workers = (): PodWorker[] => [...manager.workers.values()];
    const restored = this.#restore();
    this.#restored = restored;
    const afterRestore = (name: string, body: Parameters<Loops["start"]>[1]): void =>
      loops.start(name, (signal, pulse) => restored.then(() => body(signal, pulse)));
    loops.start("runtime", (signal, pulse) => parts.runtimeMonitor.run(parts.pleg, signal, pulse));
    loops.start("pleg", (signal, pulse) => parts.pleg.run(signal, pulse));
    loops.start("pod-cidr", (signal) => sendPodCidr(parts, signal));
    loops.start("runtime-exits", (signal) => parts.pleg.watchExits(signal));
    loops.start("pod-watch", (signal) => parts.apiPods.run(signal));
    loops.start("node-images", (signal) => this.#images.run(signal));
    loops.start("pod-node", (signal) => reportNodeProblems(parts, signal));
    afterRestore("syncloop", (signal, pulse) => manager.run(signal, pulse));
    afterRestore("manifests", async (signal) => parts.statics.run(await restored, signal));
    afterRestore("devices", (signal) => parts.devices.run(signal));
    afterRestore("device-plugins", (signal) => parts.devices.listen(signal));
    afterRestore("mirrors", (signal) => keepMirrors(parts, manager, signal));
    for (const [name, chore] of Object.entries(housekeeping(parts, manager)))
      afterRestore(name, (signal) => repeatChore(parts, chore, signal));
    afterRestore("log-rotation", (signal) =>
      rotateLogs(parts, () => workers().flatMap(({ handle }) => handle.observed.runs), signal),
    );
  }

  async shutDown(): Promise<void> {
    this.#manager.isClosed = true;
    this.#reviseReport();
    await settlesWithin(this.#parts.clock, RESTORE_MS, this.#restored);
    await (await import("./shutdown.ts")).stopPods(this.#parts, [...this.#manager.workers.values()]);
  }

  report(): Omit<RuntimeReport, "servingPort"> {
    return { ...this.#report, images: this.#images.list };
  }

  summaries(): Summary[] {
    const waiting = [...(this.#parts.apiPods.pods?.values() ?? [])].filter(
      ({ metadata }) => !this.#manager.workers.has(metadata.uid) && !metadata.annotations[CONFIG_MIRROR],
    );
    const key = ({ namespace, name }: Summary): string => `${namespace}/${name}`;
    return [...this.#workers().map((worker) => summaryOf(worker, this.#parts)), ...waiting.map(waitingSummary)].sort(
      (a, b) => (key(a) < key(b) ? -1 : 1),
    );
  }

  podList(): unknown {
    return { kind: "PodList", apiVersion: "v1", metadata: {}, items: this.#workers().map(redactedPod) };
  }

  find(namespace: string, name: string): PodView | undefined {
    // A pod that is still leaving may share its name with the one that replaces it.
    const worker = this.#workers().findLast(({ handle }) => fullName(handle.pod) === `${namespace}/${name}`);
    return worker && viewOf(worker);
  }

  all(): PodView[] {
    return this.#workers().map(viewOf);
  }

  statsSources(): StatsSources {
    const { cgroups, claimedPaths, runtimeMonitor, host } = this.#parts;
    const sourceOf = ({ handle, probeCounts }: PodWorker): StatsSource => ({
      handle,
      host,
      probeCounts,
      cgroup: cgroupPath(cgroups.cgroupOf(handle.pod)),
      claimedPath: (volume) => claimedPaths.get(handle.layout.volume(volume)),
    });
    const pods = this.#workers().map(sourceOf);
    return { cgroup: cgroupPath(cgroups.top), sandboxImage: runtimeMonitor.facts?.sandboxImage, pods };
  }

  #workers(): PodWorker[] {
    return [...this.#manager.workers.values()].filter(
      ({ admission, isRemnant }) => admission !== "orphan" && !isRemnant,
    );
  }

  /** Gives the static pods that the checkpoint has, by file. */
  async #restore(): Promise<Map<string, Pod>> {
    const [records] = await Promise.all([
      this.#parts.checkpoints.load(),
      this.#parts.resources.measure(),
      this.#parts.devices.load(),
    ]);
    this.#manager.restore(records);
    return new Map(records.flatMap(({ manifest, pod }) => (manifest ? [[manifest, { ...pod, status: {} }]] : [])));
  }

  #reviseReport(): void {
    const { runtimeMonitor } = this.#parts;
    const { facts } = runtimeMonitor;
    const report = {
      condition: this.#manager.isClosed
        ? SHUTTING_DOWN
        : runtimeMonitor.condition(this.#report.condition.state === "ready"),
      version: facts && `${facts.name}://${facts.version}`,
      devices: this.#parts.devices.counts,
    };
    if (Bun.deepEquals(report, this.#report)) return;
    this.#report = report;
    this.changed.publish();
  }
}
