import * as v from "valibot";
import type { Settings } from "../../config/settings.ts";
import type { Api } from "../../kube/api.ts";
import { Informer } from "../../kube/informer.ts";
import { path } from "../../kube/paths.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { Topic } from "../../system/async.ts";
import type { Random } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import { deletePod, isRefusal, LASTING_REFUSALS, type PodId, patchStatus, podsOn } from "../pod-api.ts";
import { BoundPodSchema, type Pod } from "../spec/pod.ts";
import type { PodStatus } from "../spec/pod-status.ts";

interface ApiPodsParts {
  settings: Pick<Settings, "nodeName" | "metered">;
  clock: Clock;
  random: Random;
  api: Api;
  problems: ProblemBoard;
}

const Uids = v.object({ items: v.nullish(v.array(v.object({ metadata: v.object({ uid: v.string() }) })), []) });

/** The pods that the API server has bound to this Node, mirrors included. */
export class ApiPods {
  readonly changed = new Topic();
  /** Published with the last state of a pod whose deletion the watch has told of. */
  readonly deleted = new Topic<Pod>();
  /** By UID. Undefined until the first list: unknown is not empty. */
  pods: Map<string, Pod> | undefined;
  readonly #writes = new Set<Promise<unknown>>();
  /** The versions that this agent's own writes made, until the watch has told of them. */
  readonly #ownVersions = new Set<string>();
  /** The version that this agent's last deletion of a pod made. */
  #lastDeletion: string | undefined;

  constructor(private readonly parts: ApiPodsParts) {}

  run(signal: AbortSignal): Promise<never> {
    const { api, settings, problems } = this.parts;
    const onList = (items: Pod[]): void => {
      this.pods = new Map(items.map((pod) => [pod.metadata.uid, pod]));
      this.#ownVersions.clear();
      this.#lastDeletion = undefined;
      this.changed.publish();
    };
    const onEvent = (type: string, pod: Pod): void => this.#take(type, pod);
    const onNamed = (name: string, items: Pod[]): void => this.#takeNamed(name, items);
    const versionToRead = async (version: string): Promise<string | undefined> => {
      // The event may have overtaken the write's reply.
      await Promise.allSettled(this.#writes);
      if (this.#ownVersions.delete(version)) return undefined;
      // A deletion makes two events, and a read between them would bring the whole pod once more.
      return Number(version) < Number(this.#lastDeletion) ? this.#lastDeletion : version;
    };
    const byName = settings.metered ? { versionToRead, onNamed } : undefined;
    let refusals = 0;
    const onHealth = (error: unknown): void => {
      refusals = isRefusal(error) ? refusals + 1 : 0;
      problems.report("pod watch", isRefusal(error) && refusals >= LASTING_REFUSALS ? error.problem : undefined);
    };
    return new Informer(api, this.parts, {
      ...podsOn(settings.nodeName),
      schema: BoundPodSchema,
      onList,
      onEvent,
      onHealth,
      byName,
    }).run(signal);
  }

  /**
   * Gives the pod's new version. On a metered link the watch does not bring the pod back, so `result` is taken for its
   * status. That is sound because the write is refused if anyone else has changed the pod unseen.
   */
  patchStatus(id: PodId, patch: unknown, result: PodStatus, signal: AbortSignal): Promise<string> {
    const { api, settings } = this.parts;
    const pod = settings.metered ? this.pods?.get(id.uid) : undefined;
    if (!pod) return patchStatus(api, id, patch, signal);
    const write = patchStatus(api, id, patch, signal, pod.metadata.resourceVersion).then((resourceVersion) => {
      if (resourceVersion === pod.metadata.resourceVersion || this.pods?.get(id.uid) !== pod) return resourceVersion;
      this.#ownVersions.add(resourceVersion);
      this.pods.set(id.uid, { ...pod, metadata: { ...pod.metadata, resourceVersion }, status: result });
      this.changed.publish();
      return resourceVersion;
    });
    return this.#track(write);
  }

  async deletePod(id: PodId, signal: AbortSignal): Promise<void> {
    const write = deletePod(this.parts.api, id, signal).then((version) => {
      this.#lastDeletion = version;
    });
    await this.#track(write);
  }

  /** A consistent read. It is a list because a node that asks for a deleted pod by name is told 403, not 404. */
  async isGone({ namespace, name, uid }: PodId, signal: AbortSignal): Promise<boolean> {
    const { api, settings } = this.parts;
    const query = { fieldSelector: `${podsOn(settings.nodeName).fieldSelector},metadata.name=${name}` };
    const call = { method: "GET", path: path`/api/v1/namespaces/${namespace}/pods`, query } as const;
    return (await api.call(call, Uids, signal)).items.every(({ metadata }) => metadata.uid !== uid);
  }

  #take(type: string, pod: Pod): void {
    if (type === "DELETED") {
      this.pods?.delete(pod.metadata.uid);
      this.deleted.publish(pod);
    } else this.pods?.set(pod.metadata.uid, pod);
    this.changed.publish();
  }

  /** Takes all the pods of one name. */
  #takeNamed(name: string, items: Pod[]): void {
    const isListed = ({ metadata }: Pod): boolean => items.some((item) => item.metadata.uid === metadata.uid);
    for (const pod of this.pods?.values() ?? [])
      if (pod.metadata.name === name && !isListed(pod)) this.#take("DELETED", pod);
    for (const pod of items) {
      // A write of this agent's own may have overtaken a slow read.
      const held = this.pods?.get(pod.metadata.uid)?.metadata.resourceVersion;
      if (!(Number(held) > Number(pod.metadata.resourceVersion))) this.#take("MODIFIED", pod);
    }
  }

  #track<T>(write: Promise<T>): Promise<T> {
    this.#writes.add(write);
    return write.finally(() => this.#writes.delete(write));
  }
}
