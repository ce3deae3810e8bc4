import type { RuntimeReport } from "../node/runtime.ts";
import { problem } from "../problems/problem.ts";
import { settlesWithin, Topic } from "../system/async.ts";
import { Backoff, retry } from "../system/backoff.ts";
import { messageOf } from "../system/errors.ts";
import type { Loops } from "../system/loops.ts";
import { dnsProblem, reportNodeProblems } from "./admission/node-problems.ts";
import type { PodRecord } from "./checkpoint/record.ts";
import { repeatChore } from "./chore.ts";
import { cgroupPath } from "./host/host.ts";
import { housekeeping } from "./housekeeping.ts";
import type { ImageChange } from "./images/image-use.ts";
import { PrePuller } from "./images/pre-pull.ts";
import type { PullReport } from "./images/pull-board.ts";
import type { Login } from "./images/pull-records.ts";
import type { PodLookup, PodView } from "./lookup.ts";
import { endingOf, hasTerminated } from "./plan/lifecycle.ts";
import type { Run } from "./plan/runtime-state.ts";
import { rotateLogs } from "./runtime/log-rotation.ts";
import { sendPodCidr } from "./runtime/pod-cidr.ts";
import { keepMirrors } from "./sources/mirrors.ts";
import type { ImageName } from "./spec/image-name.ts";
import type { Pod } from "./spec/pod.ts";
import { CONFIG_MIRROR, fullName } from "./spec/traits.ts";
import type { StatsSource, StatsSources } from "./stats/source.ts";
import type { Summary } from "./views.ts";
import { redactedPod, runningPod, summariesOf, viewOf, waitingSummary } from "./views.ts";
import { type PodsParts, type SharedParts, wire } from "./wiring.ts";
import type { PodWorker } from "./worker/worker.ts";

const SHUTTING_DOWN = { state: "not-ready", message: "node is shutting down" } as const;
/** How long a shutdown that comes as the agent starts waits to learn its pods from the checkpoint. */
const RESTORE_MS = 10_000;

/** Everything that runs pods: its loops, and what the rest of the agent may ask of it. */
export class Pods implements PodLookup {
  /** Published when `report` would give something new. */
  readonly changed = new Topic();
  readonly imageChanged: Topic<ImageChange>;
  readonly #shared: SharedParts;
  #restored: Promise<unknown> = Promise.resolve();
  #report: Omit<RuntimeReport, "servingPort"> = { condition: { state: "unknown" }, version: undefined };

  constructor(private readonly parts: PodsParts) {
    this.#shared = wire(parts);
    const { runtimeMonitor, devices, images, nodeImages, manager } = this.#shared;
    this.imageChanged = images.use.changed;
    manager.changed.subscribe(() => images.awaited.update(manager.wantedPods(), manager.turnedOutPods()));
    // A predecessor's status tells of its successor's pull.
    images.board.changed.subscribe(() => manager.wake());
    nodeImages.changed.subscribe(() => this.changed.publish());
    for (const topic of [runtimeMonitor.changed, devices.countsChanged]) topic.subscribe(() => this.#reviseReport());
    if (parts.settings.clusterDNS.length === 0)
      manager.changed.subscribe(() => parts.problems.report("cluster DNS", dnsProblem(manager.wantedPods())));
  }

  /** Returns at once. */
  start(loops: Loops): void {
    const { settings, clock, random, log, problems, api, view, resources, runtime, host, nowMs } = this.parts;
    const { runtimeMonitor, pleg, apiPods, statics, checkpoints, devices, cgroups, nodeImages, manager } = this.#shared;
    const { reachability } = api;
    const restored = this.#restore();
    this.#restored = restored;
    const afterRestore = (name: string, body: Parameters<Loops["start"]>[1]): void =>
      loops.start(name, (signal, pulse) => restored.then(() => body(signal, pulse)));
    loops.start("runtime", (signal, pulse) => runtimeMonitor.run(pleg, signal, pulse));
    loops.start("pleg", (signal, pulse) => pleg.run(signal, pulse));
    loops.start("runtime-exits", (signal) => pleg.watchExits(signal));
    loops.start("pod-cidr", (signal) =>
      sendPodCidr({ clock, random, problems, view, runtime, runtimeMonitor }, signal),
    );
    loops.start("pod-watch", (signal) => apiPods.run(signal));
    loops.start("node-images", (signal) => nodeImages.run(signal));
    loops.start("pod-node", (signal) =>
      reportNodeProblems({ settings, clock, problems, view, apiPods, statics }, signal),
    );
    if (settings.makeIPTablesUtilChains) loops.start("iptables-hint", (signal) => this.#hintIptables(signal));
    afterRestore("syncloop", (signal, pulse) => manager.run(signal, pulse));
    afterRestore("manifests", async (signal) => statics.run(await restored, signal));
    afterRestore("devices", (signal) => devices.run(signal));
    afterRestore("device-plugins", (signal) => devices.listen(signal));
    afterRestore("pod-resources", (signal) => devices.servePodResources(() => this.#activeRecords(), signal));
    afterRestore("mirrors", (signal) =>
      keepMirrors({ clock, random, problems, api, reachability, view, apiPods, statics, nowMs }, manager, signal),
    );
    const { images, nodeLogins } = this.#shared;
    // biome-ignore format: the agent's parts, then those for images
    const prePuller = new PrePuller({
      clock, random, log, problems, view, reachability, resources, runtimeMonitor,
      nodeLogins, imageFile: images.file, downloads: images.downloads,
      podLogins: (name, signal) => this.#podLogins(name, signal),
    });
    afterRestore("pre-pull", (signal) => prePuller.run(signal));
    const chores = housekeeping(
      { settings, clock, resources, runtime, host, runtimeMonitor, statics, checkpoints, cgroups, images },
      manager,
    );
    for (const [name, chore] of Object.entries(chores))
      afterRestore(name, (signal) => repeatChore({ clock, problems }, chore, signal));
    const runs = (): Run[] => [...manager.workers.values()].flatMap(({ handle }) => handle.observed.runs);
    afterRestore("log-rotation", (signal) =>
      rotateLogs({ settings, clock, problems, runtime, host, runtimeMonitor, nowMs }, runs, signal),
    );
  }

  async shutDown(): Promise<void> {
    const { settings, clock, view, api, stopping } = this.parts;
    const { runtimeMonitor, manager } = this.#shared;
    manager.isClosed = true;
    this.#reviseReport();
    await settlesWithin(clock, RESTORE_MS, this.#restored);
    const { stopPods } = await import("./shutdown.ts");
    const { reachability } = api;
    await stopPods({ settings, clock, view, reachability, runtimeMonitor, stopping }, [...manager.workers.values()]);
  }

  report(): Omit<RuntimeReport, "servingPort"> {
    return { ...this.#report, images: this.#shared.nodeImages.list };
  }

  summaries(): Summary[] {
    const { settings, podNetwork } = this.parts;
    const { apiPods, manager, checkpoints, runtimeMonitor } = this.#shared;
    const waiting = [...(apiPods.pods?.values() ?? [])].filter(
      ({ metadata }) => !manager.workers.has(metadata.uid) && !metadata.annotations[CONFIG_MIRROR],
    );
    const known = summariesOf(this.#workers(), { settings, checkpoints, runtimeMonitor, podNetwork });
    const key = ({ namespace, name }: Summary): string => `${namespace}/${name}`;
    return [...known, ...waiting.map(waitingSummary)].sort((a, b) => (key(a) < key(b) ? -1 : 1));
  }

  pulls(): PullReport[] {
    return this.#shared.images.board.list();
  }

  podList(): unknown {
    return { kind: "PodList", apiVersion: "v1", metadata: {}, items: this.#workers().map(redactedPod) };
  }

  runningPodList(): unknown {
    return {
      kind: "PodList",
      apiVersion: "v1",
      metadata: {},
      items: [...this.#shared.manager.workers.values()].flatMap(runningPod),
    };
  }

  find(namespace: string, name: string): PodView | undefined {
    // A pod that is still leaving may share its name with the one that replaces it.
    const named = this.#workers().filter(({ handle }) => fullName(handle.pod) === `${namespace}/${name}`);
    const worker = named.findLast(({ images }) => images.ready) ?? named[0];
    return worker && viewOf(worker);
  }

  all(): PodView[] {
    return this.#workers().map(viewOf);
  }

  statsSources(): StatsSources {
    const { cgroups, claimedPaths, runtimeMonitor } = this.#shared;
    const { host } = this.parts;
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
    return [...this.#shared.manager.workers.values()].filter(
      ({ admission, lifecycle: { state } }) => admission !== "orphan" && state !== "leftover" && state !== "removed",
    );
  }

  async #podLogins(name: ImageName, signal: AbortSignal): Promise<Login[]> {
    const present = this.#workers().filter(({ lifecycle, isLingering }) => !endingOf(lifecycle) && !isLingering);
    const logins = (await Promise.all(present.map(({ images }) => images.puller.loginsFor(name, signal)))).flat();
    return logins.filter((login, at) => logins.findIndex((other) => Bun.deepEquals(other, login)) === at);
  }

  #activeRecords(): PodRecord[] {
    const active = this.#workers().filter(
      ({ admission, lifecycle }) => admission === "admitted" && !hasTerminated(lifecycle),
    );
    return active.map((worker) => worker.record());
  }

  /** Gives the static pods that the checkpoint has, by file. */
  async #restore(): Promise<Map<string, Pod>> {
    const [records] = await Promise.all([
      this.#shared.checkpoints.load(),
      this.parts.resources.measure(),
      this.#shared.devices.load(),
      this.#shared.images.file.load(),
    ]);
    this.#shared.manager.restore(records);
    return new Map(records.flatMap(({ manifest, pod }) => (manifest ? [[manifest, { ...pod, status: {} }]] : [])));
  }

  /** It waits for a runtime, so that an agent which can run no pod leaves the firewall alone. */
  async #hintIptables(signal: AbortSignal): Promise<void> {
    const { clock, random, problems, host } = this.parts;
    const report = (error: unknown): void => {
      const message = `cannot make the chain KUBE-IPTABLES-HINT: ${messageOf(error)}`;
      problems.report("iptables hint", problem("pod-support-failing", message));
    };
    await this.#shared.runtimeMonitor.untilUp(signal);
    await retry(clock, new Backoff(random, 5000, 600_000), signal, () => host.hintIptables(), report);
    problems.report("iptables hint", undefined);
  }

  #reviseReport(): void {
    const { runtimeMonitor } = this.#shared;
    const { facts } = runtimeMonitor;
    const report = {
      condition: this.#shared.manager.isClosed
        ? SHUTTING_DOWN
        : runtimeMonitor.condition(this.#report.condition.state === "ready"),
      version: facts && `${facts.name}://${facts.version}`,
      devices: this.#shared.devices.counts,
      features: facts && { handlers: facts.handlers, supplementalGroupsPolicy: facts.strictGroups },
    };
    if (Bun.deepEquals(report, this.#report)) return;
    this.#report = report;
    this.changed.publish();
  }
}
