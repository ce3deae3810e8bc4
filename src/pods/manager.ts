import * as v from "valibot";
import type { Settings } from "../config/settings.ts";
import type { Api } from "../kube/api.ts";
import type { Reachability } from "../kube/reachability.ts";
import type { NodeView } from "../node/node-view.ts";
import type { ResourceMonitor } from "../node/resource-monitor.ts";
import { Topic, Wakeup } from "../system/async.ts";
import type { Random } from "../system/backoff.ts";
import type { Clock } from "../system/clock.ts";
import type { Pulse } from "../system/loops.ts";
import type { MachineFacts } from "../system/machine.ts";
import { formatTime } from "../values/time.ts";
import { Admitter } from "./admission/admitter.ts";
import { refusal } from "./admission/predicates.ts";
import type { Rejections } from "./admission/rejections.ts";
import { admitResize } from "./admission/resize.ts";
import { newRecord, type PodRecord } from "./checkpoint/record.ts";
import type { Devices } from "./devices/devices.ts";
import { Handovers } from "./handovers.ts";
import type { Admission, Lifecycle } from "./plan/lifecycle.ts";
import { endingOf, firstState, hasStopped, hasTerminated, isBeingRemoved, isEvicted } from "./plan/lifecycle.ts";
import { isTerminal, type PodId } from "./pod-api.ts";
import type { Pleg, RuntimePod } from "./runtime/pleg.ts";
import type { RuntimeMonitor } from "./runtime/runtime-monitor.ts";
import { AbsenceChecks } from "./sources/absence.ts";
import type { ApiPods } from "./sources/api-pods.ts";
import type { StaticPods } from "./sources/static-pods.ts";
import { type Pod, PodSchema } from "./spec/pod.ts";
import { asAllocated } from "./spec/resources.ts";
import { CONFIG_MIRROR, fullName } from "./spec/traits.ts";
import type { PodWorker } from "./worker/worker.ts";

interface ManagerParts {
  settings: Pick<Settings, "nodeName" | "allowedUnsafeSysctls">;
  clock: Clock;
  random: Random;
  facts: MachineFacts;
  view: NodeView;
  resources: ResourceMonitor;
  api: Api;
  reachability: Reachability;
  apiPods: ApiPods;
  statics: StaticPods;
  runtimeMonitor: RuntimeMonitor;
  pleg: Pleg;
  rejections: Rejections;
  devices: Devices;
  stopping: AbortSignal;
  nowMs(): number;
  newWorker(record: PodRecord, lifecycle: Lifecycle, onLifecycle: () => void): PodWorker;
}

const RECONCILE_MS = 60_000;
/** How long checkpointed pods wait for word from the API server, so that one deleted meanwhile is not started. */
const BOOT_HOLD_MS = 2000;

/** Decides which pods belong on this device, and gives each a worker. It waits for none of them. */
export class PodManager {
  readonly workers = new Map<string, PodWorker>();
  /** Published when a pod may have come, gone or stopped. */
  readonly changed = new Topic();
  /** Set when the device is going down. A pod that comes then is left for the next boot. */
  isClosed = false;

  readonly #wakeup = new Wakeup();
  readonly #admitter: Admitter;
  readonly #absences: AbsenceChecks;
  readonly #handovers: Handovers;
  /** The UIDs of pods that are gone, and that the runtime's last list may still show. */
  readonly #staleInList = new Set<string>();
  readonly #holdUntilMs: number;

  constructor(private readonly parts: ManagerParts) {
    const { settings, clock, random, facts, view, resources, rejections, devices, stopping } = parts;
    const { api, apiPods, reachability, statics, runtimeMonitor, pleg } = parts;
    const { ring } = this.#wakeup;
    this.#admitter = new Admitter(
      { settings, clock, random, facts, view, resources, rejections, devices, runtimeMonitor },
      ring,
    );
    this.#absences = new AbsenceChecks({ clock, random, apiPods, stopping }, (pod, isGone) => {
      if (isGone) this.#remove(pod);
      ring();
    });
    this.#handovers = new Handovers({ settings, clock, api, apiPods, statics, pleg, stopping }, this.workers, ring);
    this.#holdUntilMs = clock.monotonicMs() + BOOT_HOLD_MS;
    for (const { changed } of [apiPods, reachability, statics, runtimeMonitor, pleg, view]) changed.subscribe(ring);
    pleg.podChanged.subscribe((uid) => this.workers.get(uid)?.observeAgain());
    reachability.changed.subscribe(() => {
      for (const worker of this.workers.values()) worker.retryNow();
    });
    let runtimeState = runtimeMonitor.state;
    runtimeMonitor.changed.subscribe(() => {
      if (Bun.deepEquals(runtimeState, runtimeMonitor.state)) return;
      runtimeState = runtimeMonitor.state;
      for (const worker of this.workers.values()) {
        worker.observeAgain();
        if (runtimeState.kind === "up") worker.retryNow();
      }
    });
    apiPods.deleted.subscribe((pod) => {
      const worker = this.workers.get(pod.metadata.uid);
      worker?.update(pod);
      // There is nothing left to stop by mistake, so the watch's word is enough.
      if (worker && hasTerminated(worker.lifecycle)) worker.request({ type: "remove" });
    });
  }

  /** Has it look at all pods again. */
  wake(): void {
    this.#wakeup.ring();
  }

  restore(records: PodRecord[]): void {
    for (const record of records) this.#startWorker(record, { state: "restored" });
  }

  /** Whether it is certain that no pod with this UID belongs here or runs here. */
  isUnknown(uid: string): boolean {
    const { apiPods, statics, pleg } = this.parts;
    // A file that cannot be read may stand for any static pod. Their UIDs are hashes, with no dashes.
    if (!apiPods.pods || !statics.pods || (statics.hasUnknown && !uid.includes("-"))) return false;
    const others = [...pleg.pods(), ...[...statics.pods.values()].map(({ metadata }) => metadata)];
    return !this.workers.has(uid) && !apiPods.pods.has(uid) && !others.some((pod) => pod.uid === uid);
  }

  /** False only once it is certain that nothing of the pod runs. */
  mayBeRunning(uid: string): boolean {
    const worker = this.workers.get(uid);
    if (worker) return !hasTerminated(worker.lifecycle);
    if (this.parts.runtimeMonitor.state.kind !== "up") return true;
    return this.#orphans().some((pod) => pod.uid === uid && pod.isReady);
  }

  /** The pods that run, or may yet. */
  wantedPods(): Pod[] {
    const { apiPods, statics } = this.parts;
    const running = [...this.workers.values()].filter(({ lifecycle }) => !endingOf(lifecycle));
    const bound = [...(apiPods.pods?.values() ?? [])].filter(({ status }) => !isTerminal(status));
    return [...running.map(({ handle }) => handle.pod), ...bound, ...(statics.pods?.values() ?? [])];
  }

  /** The pods that the node has evicted or rejected, or whose replacement its full disk keeps away. */
  turnedOutPods(): Pod[] {
    const isTurnedOut = ({ lifecycle, handle }: PodWorker): boolean => {
      const ending = endingOf(lifecycle);
      if (!ending) return false;
      const isRejected = ending.admission === "rejected" && Boolean(handle.pod.status.reason);
      return isEvicted(ending) || isRejected || (this.parts.resources.pressure.disk && ending.keep === "nothing");
    };
    return [...this.workers.values()].filter(isTurnedOut).map(({ handle }) => handle.pod);
  }

  async run(signal: AbortSignal, pulse: Pulse): Promise<never> {
    for (;;) {
      pulse(RECONCILE_MS);
      const waitMs = Math.min(RECONCILE_MS, this.#reconcile());
      this.changed.publish();
      await this.#wakeup.wait(this.parts.clock, Math.ceil(waitMs), signal);
    }
  }

  /** Says how long to wait unless something changes. So do the methods that it calls. */
  #reconcile(): number {
    const { apiPods, pleg } = this.parts;
    const pods = [...(apiPods.pods?.values() ?? [])];
    const mirrors = new Map(pods.map((pod) => [pod.metadata.annotations[CONFIG_MIRROR], pod]));
    for (const uid of this.#staleInList) if (!pleg.pods().some((pod) => pod.uid === uid)) this.#staleInList.delete(uid);
    this.#reconcileStatic();
    for (const [uid, worker] of this.workers) {
      const { handle } = worker;
      worker.update(handle.manifest ? mirrors.get(uid) : apiPods.pods?.get(uid));
      if (handle.isResizePending)
        worker.resize(admitResize(handle, this.#activePods(), this.parts.resources.allocatable));
    }
    return Math.min(this.#admitNew(pods), this.#checkAbsent(), this.#handovers.reconcile(), this.#runRestored());
  }

  #reconcileStatic(): void {
    const { pods, hasUnknown } = this.parts.statics;
    if (!pods) return;
    const wanted = new Map([...pods].map(([file, pod]) => [pod.metadata.uid, newRecord(pod, file)]));
    for (const [uid, worker] of this.workers) {
      // One that runs is stopped by its handover, once its new version can start or if it has none.
      const mayLinger = worker.images.hasRun && !endingOf(worker.lifecycle);
      if (worker.handle.manifest && !wanted.has(uid) && !isBeingRemoved(worker.lifecycle) && !mayLinger)
        worker.request({ type: "remove" });
    }
    const names = new Set([...pods.values()].map(fullName));
    for (const pod of this.#orphans().filter(({ isStatic, uid }) => isStatic && !wanted.has(uid))) {
      // While a file is broken, this may be the pod that it stood for.
      if (!hasUnknown || names.has(`${pod.namespace}/${pod.name}`)) this.#remove(pod);
    }
    // A new version of a pod needs the old one's ports and files, so the runtime must be heard from first.
    if (this.isClosed || this.parts.runtimeMonitor.state.kind !== "up") return;
    for (const [uid, record] of wanted) {
      const worker = this.workers.get(uid);
      if (worker?.lifecycle.state === "leftover") worker.request({ type: "replace" });
      if (!worker) this.#startWorker(record, { state: "running" });
    }
  }

  #admitNew(pods: Pod[]): number {
    const { settings, clock, runtimeMonitor, pleg, stopping } = this.parts;
    const fresh = pods.filter(
      ({ metadata }) => !this.workers.has(metadata.uid) && !metadata.annotations[CONFIG_MIRROR],
    );
    this.#admitter.forgetAllBut(fresh);
    if (this.isClosed || fresh.length === 0 || runtimeMonitor.state.kind !== "up") return Infinity;
    const running = new Set(pleg.pods().map(({ uid }) => uid));
    const wasAdmitted = (pod: Pod): boolean =>
      (running.has(pod.metadata.uid) || Boolean(pod.status.startTime)) && !refusal(pod, settings.allowedUnsafeSysctls);
    const age = (pod: Pod): string => `${wasAdmitted(pod) ? 0 : 1} ${pod.metadata.creationTimestamp}`;
    let waitMs = Infinity;
    for (const pod of fresh.sort((a, b) => age(a).localeCompare(age(b)))) {
      const add = (admission: Admission, status = pod.status): void =>
        this.#startWorker(newRecord({ ...asAllocated(pod), status }), firstState(admission, clock.monotonicMs()), pod);
      if (isTerminal(pod.status) || pod.metadata.deletionTimestamp) add("rejected");
      // Its checkpoint entry is lost, but it was let in once and is not judged again.
      else if (wasAdmitted(pod)) add("admitted");
      else {
        const decision = this.#admitter.decide(pod, this.#activePods(), stopping);
        if (decision.kind === "wait") waitMs = Math.min(waitMs, decision.waitMs);
        else if (decision.kind === "admit") add("admitted");
        else add("rejected", { ...decision.status, startTime: formatTime(this.parts.nowMs()) });
      }
    }
    return waitMs;
  }

  #checkAbsent(): number {
    const { pods } = this.parts.apiPods;
    if (!pods || !this.parts.reachability.isReachable) return Infinity;
    const ours = [...this.workers.values()].filter(
      ({ lifecycle, handle, isLingering }) => !isBeingRemoved(lifecycle) && !handle.manifest && !isLingering,
    );
    const onDevice = [
      ...ours.map(({ handle }) => handle.pod.metadata),
      ...this.#orphans().filter(({ isStatic }) => !isStatic),
    ];
    return this.#absences.check(onDevice.filter(({ uid }) => !pods.has(uid)));
  }

  /** Lets the checkpoint's pods run once their source has had its say. */
  #runRestored(): number {
    const { clock, apiPods, reachability, statics } = this.parts;
    const hasHeard = (apiPods.pods && this.#absences.isIdle) || reachability.state === "unreachable";
    const holdMs = this.#holdUntilMs - clock.monotonicMs();
    for (const worker of this.workers.values()) {
      const { handle, images, lifecycle } = worker;
      if (lifecycle.state !== "restored" || (handle.manifest && !statics.pods)) continue;
      // A pod that is being replaced gives its successor a moment to show that it can start.
      const isSettled = (handle.manifest || hasHeard) && !images.puller.isSuperseded;
      if (isSettled || holdMs <= 0) worker.request({ type: "run" });
    }
    return holdMs > 0 ? holdMs : Infinity;
  }

  /** The pods that count against a new one. As for the scheduler, one that has finished or was deleted does not. */
  #activePods(): Pod[] {
    const isActive = ({ admission, lifecycle, images, handle: { pod, manifest } }: PodWorker): boolean => {
      if (admission !== "admitted" || isBeingRemoved(lifecycle) || hasStopped(lifecycle)) return false;
      // Of a static pod's two versions, the one that runs counts.
      if (manifest && !images.ready) return false;
      return !isTerminal(pod.status) && Boolean(manifest || this.parts.apiPods.pods?.has(pod.metadata.uid));
    };
    return [...this.workers.values()].filter(isActive).map(({ handle }) => handle.pod);
  }

  /** The pods that the runtime has and no worker looks after. */
  #orphans(): RuntimePod[] {
    return this.parts.pleg.pods().filter(({ uid }) => !this.workers.has(uid) && !this.#staleInList.has(uid));
  }

  /** An orphan gets a worker for this. */
  #remove({ namespace, name, uid }: PodId): void {
    if (!this.workers.has(uid)) {
      const pod = v.parse(PodSchema, { metadata: { namespace, name, uid }, spec: { containers: [] } });
      this.#startWorker(newRecord(pod), firstState("orphan", this.parts.clock.monotonicMs()));
    }
    this.workers.get(uid)?.noteGone();
  }

  #startWorker(record: PodRecord, lifecycle: Lifecycle, object?: Pod): void {
    const { uid } = record.pod.metadata;
    const worker = this.parts.newWorker(record, lifecycle, this.#wakeup.ring);
    worker.update(object);
    this.workers.set(uid, worker);
    worker.run(this.parts.stopping).then(
      () => {
        this.workers.delete(uid);
        this.#staleInList.add(uid);
        this.#wakeup.ring();
      },
      // The agent is stopping.
      () => {},
    );
  }
}
