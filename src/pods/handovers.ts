/** Keeps the old version of a static pod, or of a DaemonSet's pod that asks for it, running until the new one can start. */
import * as v from "valibot";
import type { Settings } from "../config/settings.ts";
import type { Api } from "../kube/api.ts";
import { MetadataSchema } from "../kube/objects.ts";
import { path } from "../kube/paths.ts";
import type { Clock } from "../system/clock.ts";
import { asksForHandover, daemonSetOf, planHandovers, type Version } from "./plan/handover.ts";
import { endingOf, hasTerminated } from "./plan/lifecycle.ts";
import { setUpKey } from "./plan/steps.ts";
import { isTerminal, podsOn } from "./pod-api.ts";
import type { Pleg } from "./runtime/pleg.ts";
import type { ApiPods } from "./sources/api-pods.ts";
import type { StaticPods } from "./sources/static-pods.ts";
import type { Pod } from "./spec/pod.ts";
import { fullName } from "./spec/traits.ts";
import type { PodWorker } from "./worker/worker.ts";

interface HandoverParts {
  settings: Pick<Settings, "nodeName">;
  clock: Clock;
  api: Api;
  apiPods: Pick<ApiPods, "pods">;
  statics: Pick<StaticPods, "pods">;
  pleg: Pick<Pleg, "pods">;
  stopping: AbortSignal;
}

/** How long a DaemonSet has to bind a successor, while the API server answers. */
const SUCCESSOR_MS = 30_000;

const Listed = v.object({
  metadata: MetadataSchema,
  status: v.optional(v.object({ phase: v.optional(v.string()) }), {}),
});
const PodList = v.object({ items: v.nullish(v.array(Listed), []) });

export class Handovers {
  /** When each lingering pod with no successor is due to stop, by UID. */
  readonly #deadlines = new Map<string, { atMs: number }>();

  constructor(
    private readonly parts: HandoverParts,
    private readonly workers: ReadonlyMap<string, PodWorker>,
    private readonly wake: () => void,
  ) {}

  /** Says how long to wait unless something changes. */
  reconcile(): number {
    const plan = planHandovers(this.#versions());
    for (const [uid, worker] of this.workers) {
      const predecessor = this.workers.get(plan.predecessors.get(uid) ?? "");
      const isLeaving = plan.successors.has(uid) || plan.unclaimed.includes(uid);
      const note = isLeaving ? this.#noteOn(this.workers.get(plan.successors.get(uid) ?? "")) : undefined;
      worker.images.setHandover(endingOf(worker.lifecycle) ? undefined : predecessor?.handle.pod, note);
    }
    const unclaimed = plan.unclaimed.flatMap((uid) => this.workers.get(uid) ?? []);
    const stopped = plan.stop.flatMap((uid) => this.workers.get(uid) ?? []);
    for (const worker of [...stopped, ...unclaimed.filter(({ handle }) => handle.manifest)]) this.#stop(worker);
    const timed = unclaimed.filter((worker) => this.#awaitsSuccessor(worker));
    for (const uid of this.#deadlines.keys())
      if (!timed.some(({ handle }) => handle.pod.metadata.uid === uid)) this.#deadlines.delete(uid);
    return Math.min(...timed.map((worker) => this.#countDown(worker)));
  }

  #versions(): Version[] {
    const { apiPods, statics } = this.parts;
    const manifests = [...(statics.pods?.values() ?? [])];
    const versions = [...this.workers].flatMap(([uid, worker]): Version | [] => {
      const { pod, manifest } = worker.handle;
      // An orphan has only its name, and may be an earlier version of a static pod.
      const isStatic = manifest || manifests.some((other) => fullName(other) === fullName(pod));
      const workload = isStatic ? fullName(pod) : daemonSetOf(pod);
      const role = isStatic ? this.#roleOfStatic(worker, manifests) : this.#roleOfBound(worker);
      if (!workload || !role || hasTerminated(worker.lifecycle)) return [];
      return { uid, workload, role, isPrepared: role === "wanted" && this.#isPrepared(worker) };
    });
    const hasNoWorker = ({ metadata }: Pod): boolean => !this.workers.has(metadata.uid);
    const coming = (pod: Pod, workload: string | undefined): Version | [] =>
      workload ? { uid: pod.metadata.uid, workload, role: "wanted", isPrepared: false } : [];
    const bound = [...(apiPods.pods?.values() ?? [])].filter(
      (pod) => hasNoWorker(pod) && !pod.metadata.deletionTimestamp && !isTerminal(pod.status),
    );
    // A manifest that is put back waits for its own earlier worker to end.
    const unstarted = manifests.filter(({ metadata }) => {
      const worker = this.workers.get(metadata.uid);
      return !worker || endingOf(worker.lifecycle)?.keep === "nothing";
    });
    return [
      ...versions,
      ...bound.flatMap((pod) => coming(pod, daemonSetOf(pod))),
      ...unstarted.flatMap((pod) => coming(pod, fullName(pod))),
    ];
  }

  #roleOfStatic({ handle, lifecycle }: PodWorker, manifests: Pod[]): Version["role"] | undefined {
    if (endingOf(lifecycle)) return "ending";
    // A pod of the API server's that has a static pod's name keeps the static one waiting.
    if (!handle.manifest) return "ending";
    if (!this.parts.statics.pods) return undefined;
    return manifests.some(({ metadata }) => metadata.uid === handle.pod.metadata.uid) ? "wanted" : "lingering";
  }

  #roleOfBound(worker: PodWorker): Version["role"] | undefined {
    const { pod } = worker.handle;
    if (worker.isLingering) return "lingering";
    // A pod that was deleted by force is missing from the list for a moment before that is confirmed.
    const isEnding = endingOf(worker.lifecycle) || this.parts.apiPods.pods?.has(pod.metadata.uid) === false;
    if (isEnding && asksForHandover(pod)) return "ending";
    return endingOf(worker.lifecycle) ? undefined : "wanted";
  }

  /** The runtime's word counts too, since the checkpoint may not have been written before a restart. */
  #isPrepared(worker: PodWorker): boolean {
    const { images, handle } = worker;
    if (images.hasRun || this.parts.pleg.pods().some(({ uid }) => uid === handle.pod.metadata.uid)) return true;
    const { progress, resources } = worker.syncInput();
    if (!images.hasAll || progress.busy.has(setUpKey(images.name))) return false;
    return resources.every((each) => each === images || each.ready !== false);
  }

  #noteOn(successor: PodWorker | undefined): string {
    if (!successor) return "It has been deleted, and runs on while a successor may come";
    const { pod, manifest } = successor.handle;
    const note = `It runs on until ${manifest ? "its new manifest" : `its successor ${pod.metadata.name}`} can start`;
    const pull = successor.images.pullState(successor.syncInput().progress);
    return pull ? `${note}. ${pull.message}` : note;
  }

  /** The DaemonSet makes no successor until it has seen the pod go. */
  #awaitsSuccessor({ handle }: PodWorker): boolean {
    const { api, apiPods } = this.parts;
    if (handle.manifest || !apiPods.pods || !api.reachability.isReachable) return false;
    const object = apiPods.pods.get(handle.pod.metadata.uid);
    return !object || object.metadata.deletionGracePeriodSeconds === 0;
  }

  /** A link that has just died still counts as up, so only a consistent read shows that there is no successor. */
  #countDown(worker: PodWorker): number {
    const { clock } = this.parts;
    const { pod } = worker.handle;
    const deadline = this.#deadlines.get(pod.metadata.uid) ?? { atMs: clock.monotonicMs() + SUCCESSOR_MS };
    this.#deadlines.set(pod.metadata.uid, deadline);
    if (deadline.atMs > clock.monotonicMs()) return deadline.atMs - clock.monotonicMs();
    deadline.atMs = Infinity;
    const conclude = (mayHaveSuccessor: boolean): void => {
      if (this.#deadlines.get(pod.metadata.uid) !== deadline) return;
      this.#deadlines.delete(pod.metadata.uid);
      if (!mayHaveSuccessor) this.#stop(worker);
      this.wake();
    };
    this.#hasSuccessor(pod).then(conclude, () => conclude(true));
    return Infinity;
  }

  async #hasSuccessor(pod: Pod): Promise<boolean> {
    const { api, settings, stopping } = this.parts;
    const query = { fieldSelector: podsOn(settings.nodeName).fieldSelector };
    const call = { method: "GET", path: path`/api/v1/namespaces/${pod.metadata.namespace}/pods`, query } as const;
    return (await api.call(call, PodList, stopping)).items.some(
      ({ metadata, status }) =>
        !metadata.deletionTimestamp &&
        !isTerminal(status) &&
        metadata.ownerReferences?.some(({ uid }) => uid === daemonSetOf(pod)),
    );
  }

  #stop(worker: PodWorker): void {
    const { pod, manifest } = worker.handle;
    const graceSeconds = pod.spec.terminationGracePeriodSeconds;
    worker.request(manifest ? { type: "remove" } : { type: "terminate", graceSeconds });
  }
}
