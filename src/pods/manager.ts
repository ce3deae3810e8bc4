import * as v from "valibot";
import { Topic, Wakeup } from "../system/async.ts";
import { Backoff } from "../system/backoff.ts";
import type { Pulse } from "../system/loops.ts";
import { formatTime } from "../values/time.ts";
import type { AdmitterParts } from "./admission/admitter.ts";
import { Admitter } from "./admission/admitter.ts";
import { refusal } from "./admission/predicates.ts";
import type { PodRecord } from "./checkpoint/record.ts";
import { newRecord } from "./checkpoint/record.ts";
import { endingOf, hasStopped, hasTerminated, isBeingRemoved } from "./plan/lifecycle.ts";
import { isTerminal, type PodId } from "./pod-api.ts";
import type { RuntimePod } from "./runtime/pleg.ts";
import type { ApiPods } from "./sources/api-pods.ts";
import type { StaticPods } from "./sources/static-pods.ts";
import { type Pod, PodSchema } from "./spec/pod.ts";
import { CONFIG_MIRROR, fullName } from "./spec/traits.ts";
import type { Admission, WorkerParts } from "./worker/components.ts";
import { PodWorker } from "./worker/worker.ts";

export type ManagerParts = WorkerParts &
  AdmitterParts & { apiPods: ApiPods; statics: StaticPods; stopping: AbortSignal };

const TURN_MS = 60_000;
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
  /** The workers that have not been set running. */
  readonly #held = new Set<PodWorker>();
  readonly #waiting = new Set<string>();
  /** The pods that a list lacks, and when the API server may next be asked about each. */
  readonly #doubts = new Map<string, { askAtMs: number; backoff: Backoff }>();
  /** Removed, though the runtime's last list may still show them. */
  readonly #removed = new Set<string>();
  readonly #holdUntilMs: number;

  constructor(private readonly parts: ManagerParts) {
    const { apiPods, reachability, statics, runtimeMonitor, pleg, view, clock } = parts;
    const { ring } = this.#wakeup;
    this.#admitter = new Admitter(parts, ring);
    this.#holdUntilMs = clock.monotonicMs() + BOOT_HOLD_MS;
    for (const topic of [
      apiPods.changed,
      reachability.changed,
      statics.changed,
      runtimeMonitor.changed,
      pleg.changed,
      view.changed,
    ])
      topic.subscribe(ring);
    pleg.podChanged.subscribe((uid) => this.workers.get(uid)?.lookAgain());
    reachability.changed.subscribe(() => {
      for (const worker of this.workers.values()) worker.retryNow();
    });
    let runtimeState = runtimeMonitor.state;
    runtimeMonitor.changed.subscribe(() => {
      if (Bun.deepEquals(runtimeState, runtimeMonitor.state)) return;
      runtimeState = runtimeMonitor.state;
      for (const worker of this.workers.values()) {
        worker.lookAgain();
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

  restore(records: PodRecord[]): void {
    for (const record of records) this.#add(record, "admitted");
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
    return (
      this.parts.runtimeMonitor.state.kind !== "up" || this.#orphans().some((pod) => pod.uid === uid && pod.isReady)
    );
  }

  /** The pods that run, or may yet. */
  wantedPods(): Pod[] {
    const { apiPods, statics } = this.parts;
    const running = [...this.workers.values()].filter(({ lifecycle }) => !endingOf(lifecycle));
    const bound = [...(apiPods.pods?.values() ?? [])].filter(({ status }) => !isTerminal(status));
    return [...running.map(({ handle }) => handle.pod), ...bound, ...(statics.pods?.values() ?? [])];
  }

  async run(signal: AbortSignal, pulse: Pulse): Promise<never> {
    for (;;) {
      pulse(TURN_MS);
      const waitMs = Math.min(TURN_MS, this.#reconcile());
      this.changed.publish();
      await this.#wakeup.wait(this.parts.clock, Math.ceil(waitMs), signal);
    }
  }

  /** Says how long to wait if there is no news. */
  #reconcile(): number {
    const { apiPods, clock } = this.parts;
    const nowMs = clock.monotonicMs();
    const pods = [...(apiPods.pods?.values() ?? [])];
    const mirrors = new Map(pods.map((pod) => [pod.metadata.annotations[CONFIG_MIRROR], pod]));
    this.#reconcileStatic();
    for (const [uid, worker] of this.workers)
      worker.update(worker.handle.manifest ? mirrors.get(uid) : apiPods.pods?.get(uid));
    const waits = [...this.#admitNew(pods), ...this.#confirmAbsent(nowMs)];
    const heard =
      (apiPods.pods !== undefined || this.parts.reachability.state === "unreachable") && this.#doubts.size === 0;
    for (const worker of this.#held) {
      const { manifest } = worker.handle;
      const free = manifest
        ? this.parts.statics.pods
        : heard || worker.lifecycle.state !== "running" || nowMs >= this.#holdUntilMs;
      if (free) this.#launch(worker);
      else if (!manifest) waits.push(this.#holdUntilMs - nowMs);
    }
    return Math.min(...waits);
  }

  #reconcileStatic(): void {
    const { pods, hasUnknown } = this.parts.statics;
    if (!pods) return;
    const wanted = new Map([...pods].map(([file, pod]) => [pod.metadata.uid, newRecord(pod, file)]));
    for (const [uid, worker] of this.workers)
      if (worker.handle.manifest && !wanted.has(uid) && !isBeingRemoved(worker.lifecycle))
        worker.request({ type: "remove" });
    const names = new Set([...pods.values()].map(fullName));
    for (const pod of this.#orphans().filter(({ isStatic, uid }) => isStatic && !wanted.has(uid))) {
      // While a file is broken, this may be the pod that it stood for.
      if (!hasUnknown || names.has(`${pod.namespace}/${pod.name}`)) this.#removeOrphan(pod);
    }
    // A new version of a pod needs the old one's ports and files, so the runtime must be heard from first.
    if (this.isClosed || !this.parts.runtimeMonitor.facts || this.parts.runtimeMonitor.state.kind !== "up") return;
    for (const [uid, record] of wanted) {
      if (this.workers.get(uid)?.isRemnant) this.workers.get(uid)?.request({ type: "replace" });
      if (this.workers.has(uid)) continue;
      const taken = [...this.workers.values()].some(
        (other) => !hasTerminated(other.lifecycle) && fullName(other.handle.pod) === fullName(record.pod),
      );
      if (!taken) this.#add(record, "admitted");
    }
  }

  #admitNew(pods: Pod[]): number[] {
    const { runtimeMonitor, pleg, apiPods } = this.parts;
    const fresh = pods.filter(
      ({ metadata }) => !this.workers.has(metadata.uid) && !metadata.annotations[CONFIG_MIRROR],
    );
    for (const uid of this.#waiting) {
      if (apiPods.pods?.has(uid) && !this.workers.has(uid)) continue;
      this.#admitter.forget(uid);
      this.#waiting.delete(uid);
    }
    if (this.isClosed || fresh.length === 0 || runtimeMonitor.state.kind !== "up") return [];
    const running = new Set(pleg.pods().map(({ uid }) => uid));
    const wasAdmitted = (pod: Pod): boolean =>
      (running.has(pod.metadata.uid) || Boolean(pod.status.startTime)) &&
      !refusal(pod, this.parts.settings.allowedUnsafeSysctls);
    const age = (pod: Pod): string => `${wasAdmitted(pod) ? 0 : 1} ${pod.metadata.creationTimestamp}`;
    return fresh
      .sort((a, b) => age(a).localeCompare(age(b)))
      .flatMap((pod) => {
        if (isTerminal(pod.status) || pod.metadata.deletionTimestamp) return this.#add(newRecord(pod), "rejected", pod);
        // Its checkpoint entry is lost, but it was let in once and is not judged again.
        if (wasAdmitted(pod)) return this.#add(newRecord(pod), "admitted", pod);
        const decision = this.#admitter.decide(pod, this.#residents(), this.parts.stopping);
        this.#waiting.add(pod.metadata.uid);
        if (decision.kind === "admit") return this.#add(newRecord(pod), "admitted", pod);
        if (decision.kind === "wait") return [decision.waitMs];
        const status = { ...decision.status, startTime: formatTime(this.parts.nowMs()) };
        return this.#add(newRecord({ ...pod, status }), "rejected", pod);
      });
  }

  /** The pods that count against a new one. As for the scheduler, one that has finished or was deleted does not. */
  #residents(): Pod[] {
    return [...this.workers.values()]
      .filter(
        ({ admission, lifecycle }) => admission === "admitted" && !isBeingRemoved(lifecycle) && !hasStopped(lifecycle),
      )
      .filter(
        ({ handle: { pod, manifest } }) =>
          !isTerminal(pod.status) && (manifest || this.parts.apiPods.pods?.has(pod.metadata.uid)),
      )
      .map(({ handle }) => handle.pod);
  }

  /** Neither silence nor a list is enough to stop a pod: only a consistent read that lacks it is. */
  #confirmAbsent(nowMs: number): number[] {
    const { apiPods, clock } = this.parts;
    const { pods } = apiPods;
    if (!pods) return [];
    const ours = [...this.workers.values()].filter(
      ({ lifecycle, handle }) => !isBeingRemoved(lifecycle) && !handle.manifest,
    );
    const candidates = [
      ...ours.map(({ handle }) => handle.pod.metadata),
      ...this.#orphans().filter((it) => !it.isStatic),
    ];
    const absent = new Map<string, PodId>(candidates.filter(({ uid }) => !pods.has(uid)).map((pod) => [pod.uid, pod]));
    for (const uid of this.#doubts.keys()) if (!absent.has(uid)) this.#doubts.delete(uid);
    if (!this.parts.reachability.isReachable) return [];
    return [...absent.values()].map((pod) => {
      const doubt = this.#doubts.get(pod.uid) ?? { askAtMs: 0, backoff: new Backoff(this.parts.random, 2000, 300_000) };
      this.#doubts.set(pod.uid, doubt);
      if (doubt.askAtMs > nowMs) return doubt.askAtMs - nowMs;
      doubt.askAtMs = Number.POSITIVE_INFINITY;
      const conclude = (gone: boolean): void => {
        doubt.askAtMs = clock.monotonicMs() + doubt.backoff.nextMs();
        if (gone && this.workers.has(pod.uid)) this.workers.get(pod.uid)?.request({ type: "remove" });
        else if (gone) this.#removeOrphan(pod);
        this.#wakeup.ring();
      };
      apiPods.isGone(pod, this.parts.stopping).then(conclude, () => conclude(false));
      return TURN_MS;
    });
  }

  /** The pods that the runtime has and no worker looks after. */
  #orphans(): RuntimePod[] {
    const found = this.parts.pleg.pods();
    for (const uid of this.#removed) if (!found.some((pod) => pod.uid === uid)) this.#removed.delete(uid);
    return found.filter(({ uid }) => !this.workers.has(uid) && !this.#removed.has(uid));
  }

  #removeOrphan({ namespace, name, uid }: PodId): void {
    if (this.workers.has(uid)) return;
    this.#add(
      newRecord(v.parse(PodSchema, { metadata: { namespace, name, uid }, spec: { containers: [] } })),
      "orphan",
    );
    this.workers.get(uid)?.request({ type: "remove" });
  }

  #add(record: PodRecord, admission: Admission, object?: Pod): [] {
    const worker = new PodWorker(this.parts, record, admission, this.#wakeup.ring);
    worker.update(object);
    this.workers.set(record.pod.metadata.uid, worker);
    this.#held.add(worker);
    return [];
  }

  #launch(worker: PodWorker): void {
    const { uid } = worker.handle.pod.metadata;
    this.#held.delete(worker);
    worker.run(this.parts.stopping).then(
      () => {
        this.workers.delete(uid);
        this.#removed.add(uid);
        this.#wakeup.ring();
      },
      // The agent is stopping.
      () => {},
    );
  }
}
