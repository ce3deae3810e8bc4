import * as v from "valibot";
import type { Pressure } from "../node/pressure.ts";
import { Wakeup } from "../system/async.ts";
import { Backoff } from "../system/backoff.ts";
import type { Pulse } from "../system/loops.ts";
import { formatTime } from "../values/time.ts";
import { Admitter } from "./admission/admitter.ts";
import { refusal } from "./admission/predicates.ts";
import { newRecord, type PodRecord } from "./checkpoint/store.ts";
import type { StaticPods } from "./config/static-pods.ts";
import type { Context } from "./context.ts";
import { isTerminal, type PodId } from "./pod-api.ts";
import { type Pod, PodSchema } from "./spec/pod.ts";
import { CONFIG_MIRROR, fullName } from "./spec/traits.ts";
import { type Standing, Worker } from "./worker/worker.ts";

const TURN_MS = 60_000;
/** How long checkpointed pods wait for word from the API server, so that one deleted meanwhile is not started. */
const BOOT_HOLD_MS = 2000;

/** Decides which pods belong on this device, and gives each a worker. It waits for none of them. */
export class PodManager {
  readonly workers = new Map<string, Worker>();
  /** What keeps new pods out. Like the Node's conditions, it outlasts its cause. */
  pressure: Pressure = { memory: false, disk: false, pids: false };

  readonly #wakeup = new Wakeup();
  readonly #admitter: Admitter;
  /** The workers that have not been set running. */
  readonly #held = new Set<Worker>();
  readonly #waiting = new Set<string>();
  /** The pods that a list lacks, and when the API server may next be asked about each. */
  readonly #doubts = new Map<string, { askAtMs: number; backoff: Backoff }>();
  /** Erased, though the runtime's last list may still show them. */
  readonly #erased = new Set<string>();
  readonly #holdUntilMs: number;

  constructor(
    private readonly context: Context,
    private readonly statics: StaticPods,
    private readonly stopping: AbortSignal,
  ) {
    const { apiPods, monitor, view, system } = context;
    const { ring } = this.#wakeup;
    this.#admitter = new Admitter(context, ring);
    this.#holdUntilMs = system.clock.monotonicMs() + BOOT_HOLD_MS;
    for (const topic of [apiPods.changed, apiPods.linkChanged, statics.changed, monitor.changed, view.changed])
      topic.subscribe(ring);
    monitor.podChanged.subscribe((uid) => this.workers.get(uid)?.lookAgain());
    apiPods.linkChanged.subscribe(() => {
      for (const worker of this.workers.values()) worker.retryNow();
    });
    let runtimeState = monitor.state;
    monitor.changed.subscribe(() => {
      if (Bun.deepEquals(runtimeState, monitor.state)) return;
      runtimeState = monitor.state;
      for (const worker of this.workers.values()) {
        worker.lookAgain();
        if (runtimeState.kind === "up") worker.retryNow();
      }
    });
    apiPods.deleted.subscribe((pod) => {
      const worker = this.workers.get(pod.metadata.uid);
      worker?.update(pod);
      // There is nothing left to stop by mistake, so the watch's word is enough.
      if (worker?.vacated) worker.dismiss();
    });
  }

  restore(records: PodRecord[]): void {
    for (const record of records) this.#add(record, "admitted");
  }

  /** Whether every pod that belongs here is known, so that whatever else is found may go. */
  get knowsAll(): boolean {
    return this.context.apiPods.pods !== undefined && this.statics.pods !== undefined && !this.statics.hasUnknown;
  }

  async run(signal: AbortSignal, pulse: Pulse): Promise<never> {
    for (;;) {
      pulse(TURN_MS);
      const waitMs = Math.min(TURN_MS, this.#reconcile());
      await this.#wakeup.wait(this.context.system.clock, Math.ceil(waitMs), signal);
    }
  }

  /** Says how long to wait if there is no news. */
  #reconcile(): number {
    const { apiPods, system } = this.context;
    const nowMs = system.clock.monotonicMs();
    const pods = [...(apiPods.pods?.values() ?? [])];
    const mirrors = new Map(pods.map((pod) => [pod.metadata.annotations[CONFIG_MIRROR], pod]));
    this.#reconcileStatic();
    for (const [uid, worker] of this.workers)
      worker.update(worker.state.record.manifest ? mirrors.get(uid) : apiPods.pods?.get(uid));
    const waits = [...this.#admitNew(pods), ...this.#confirmAbsent(nowMs)];
    const heard = apiPods.link !== "unknown" && this.#doubts.size === 0;
    for (const worker of this.#held) {
      const { record, ending } = worker.state;
      const free = record.manifest ? this.statics.pods : heard || ending || nowMs >= this.#holdUntilMs;
      if (free) this.#launch(worker);
      else if (!record.manifest) waits.push(this.#holdUntilMs - nowMs);
    }
    return Math.min(...waits);
  }

  #reconcileStatic(): void {
    const { pods, hasUnknown } = this.statics;
    if (!pods) return;
    const wanted = new Map([...pods].map(([file, pod]) => [pod.metadata.uid, newRecord(pod, file)]));
    for (const [uid, worker] of this.workers)
      if (worker.state.record.manifest && !wanted.has(uid) && !worker.dismissed) worker.dismiss();
    const names = new Set([...pods.values()].map(fullName));
    for (const tenant of this.#strays().filter(({ isStatic, uid }) => isStatic && !wanted.has(uid))) {
      // While a file is broken, this may be the pod that it stood for.
      if (!hasUnknown || names.has(`${tenant.namespace}/${tenant.name}`)) this.#evictStray(tenant);
    }
    // A new version of a pod needs the old one's ports and files, so the runtime must be heard from first.
    if (!this.context.monitor.facts || this.context.monitor.state.kind !== "up") return;
    for (const [uid, record] of wanted) {
      if (this.workers.has(uid)) continue;
      const taken = [...this.workers.values()].some(
        (other) => !other.vacated && fullName(other.state.pod) === fullName(record.pod),
      );
      if (!taken) this.#add(record, "admitted");
    }
  }

  #admitNew(pods: Pod[]): number[] {
    const { monitor, apiPods } = this.context;
    const fresh = pods.filter(
      ({ metadata }) => !this.workers.has(metadata.uid) && !metadata.annotations[CONFIG_MIRROR],
    );
    for (const uid of this.#waiting) {
      if (apiPods.pods?.has(uid) && !this.workers.has(uid)) continue;
      this.#admitter.forget(uid);
      this.#waiting.delete(uid);
    }
    if (fresh.length === 0 || monitor.state.kind !== "up") return [];
    const running = new Set(monitor.tenants().map(({ uid }) => uid));
    const wasAdmitted = (pod: Pod): boolean =>
      (running.has(pod.metadata.uid) || Boolean(pod.status.startTime)) && !refusal(pod);
    const age = (pod: Pod): string => `${wasAdmitted(pod) ? 0 : 1} ${pod.metadata.creationTimestamp}`;
    return fresh
      .sort((a, b) => age(a).localeCompare(age(b)))
      .flatMap((pod) => {
        if (isTerminal(pod.status) || pod.metadata.deletionTimestamp)
          return this.#add(newRecord(pod), "turned-away", pod);
        // Its checkpoint entry is lost, but it was let in once and is not judged again.
        if (wasAdmitted(pod)) return this.#add(newRecord(pod), "admitted", pod);
        const decision = this.#admitter.decide(pod, this.#residents(), this.pressure, this.stopping);
        this.#waiting.add(pod.metadata.uid);
        if (decision.kind === "admit") return this.#add(newRecord(pod), "admitted", pod);
        if (decision.kind === "wait") return [decision.waitMs];
        const status = { ...decision.status, startTime: formatTime(this.context.nowMs()) };
        return this.#add(newRecord({ ...pod, status }), "turned-away", pod);
      });
  }

  /** The pods that count against a new one. As for the scheduler, one that has finished or was deleted does not. */
  #residents(): Pod[] {
    return [...this.workers]
      .filter(([, { standing, dismissed, state }]) => standing === "admitted" && !dismissed && !state.finalStatus)
      .filter(([uid, { state }]) => state.record.manifest || this.context.apiPods.pods?.has(uid))
      .map(([, { state }]) => state.pod);
  }

  /** Neither silence nor a list is enough to stop a pod: only a consistent read that lacks it is. */
  #confirmAbsent(nowMs: number): number[] {
    const { apiPods, system } = this.context;
    const { pods } = apiPods;
    if (!pods) return [];
    const ours = [...this.workers.values()].filter(({ dismissed, state }) => !dismissed && !state.record.manifest);
    const candidates = [...ours.map(({ state }) => state.pod.metadata), ...this.#strays().filter((it) => !it.isStatic)];
    const absent = new Map<string, PodId>(candidates.filter(({ uid }) => !pods.has(uid)).map((pod) => [pod.uid, pod]));
    for (const uid of this.#doubts.keys()) if (!absent.has(uid)) this.#doubts.delete(uid);
    if (apiPods.link !== "up") return [];
    return [...absent.values()].map((pod) => {
      const doubt = this.#doubts.get(pod.uid) ?? { askAtMs: 0, backoff: new Backoff(system.random, 2000, 300_000) };
      this.#doubts.set(pod.uid, doubt);
      if (doubt.askAtMs > nowMs) return doubt.askAtMs - nowMs;
      doubt.askAtMs = Number.POSITIVE_INFINITY;
      const conclude = (gone: boolean): void => {
        doubt.askAtMs = system.clock.monotonicMs() + doubt.backoff.nextMs();
        if (gone && this.workers.has(pod.uid)) this.workers.get(pod.uid)?.dismiss();
        else if (gone) this.#evictStray(pod);
        this.#wakeup.ring();
      };
      apiPods.isGone(pod, this.stopping).then(conclude, () => conclude(false));
      return TURN_MS;
    });
  }

  /** The pods that the runtime has and no worker looks after. */
  #strays(): (PodId & { isStatic: boolean })[] {
    const tenants = this.context.monitor.tenants();
    for (const uid of this.#erased) if (!tenants.some((tenant) => tenant.uid === uid)) this.#erased.delete(uid);
    return tenants.filter(({ uid }) => !this.workers.has(uid) && !this.#erased.has(uid));
  }

  #evictStray({ namespace, name, uid }: PodId): void {
    if (this.workers.has(uid)) return;
    this.#add(newRecord(v.parse(PodSchema, { metadata: { namespace, name, uid }, spec: { containers: [] } })), "stray");
    this.workers.get(uid)?.dismiss();
  }

  #add(record: PodRecord, standing: Standing, object?: Pod): [] {
    const worker = new Worker(this.context, record, standing, this.#wakeup.ring);
    worker.update(object);
    this.workers.set(record.pod.metadata.uid, worker);
    this.#held.add(worker);
    return [];
  }

  #launch(worker: Worker): void {
    const { uid } = worker.state.pod.metadata;
    this.#held.delete(worker);
    worker.run(this.stopping).then(
      () => {
        this.workers.delete(uid);
        this.#erased.add(uid);
        this.#wakeup.ring();
      },
      // The agent is stopping.
      () => {},
    );
  }
}
