import { join } from "node:path";
import * as v from "valibot";
import type { Pod } from "../pods/spec/pod.ts";
import type { PodStatus } from "../pods/spec/pod-status.ts";
import { Topic } from "../system/async.ts";
import type { Disk } from "../system/disk.ts";
import { StateFile } from "../system/state-file.ts";
import { type LocalPod, LocalPodSchema, localPodOf } from "./local-pod.ts";
import { RUN_FOLDER } from "./network-state.ts";

const Stored = v.object({ version: v.literal(1), pods: v.record(v.string(), LocalPodSchema) });

/**
 * The device's pods that have an address. They are kept under /run, so a restarted agent goes on with the endpoints
 * that it had until it has looked at each pod, and a reboot forgets addresses that are dead.
 */
export class LocalPods {
  readonly changed = new Topic();
  readonly #pods = new Map<string, LocalPod>();
  /** The UIDs of stored pods that no worker has spoken for yet. */
  readonly #unconfirmed = new Set<string>();
  readonly #file: StateFile<v.InferOutput<typeof Stored>>;

  constructor(disk: Disk) {
    this.#file = new StateFile(disk, join(RUN_FOLDER, "pods.json"), Stored, { maxBytes: 16 << 20 });
  }

  async load(): Promise<void> {
    const stored = await this.#file.read().catch(() => undefined);
    for (const [uid, pod] of Object.entries(stored?.pods ?? {})) {
      this.#pods.set(uid, pod);
      this.#unconfirmed.add(uid);
    }
  }

  save(): Promise<void> {
    return this.#file.write({ version: 1, pods: Object.fromEntries(this.#pods) });
  }

  list(): LocalPod[] {
    return [...this.#pods.values()];
  }

  /** Until its probes have come to a verdict, a pod whose containers are the same is as ready as it was. */
  update(pod: Pod, status: PodStatus, isProbed: boolean): void {
    const { uid } = pod.metadata;
    const [before, now] = [this.#pods.get(uid), localPodOf(pod, status)];
    if (now && before && !isProbed && Bun.deepEquals(now.containerIds, before.containerIds))
      now.isReady = before.isReady;
    this.#set(uid, now);
  }

  remove(uid: string): void {
    this.#set(uid, undefined);
  }

  /** For a pod that went while no agent ran, or whose checkpoint entry is lost. */
  async forgetUnconfirmed(hasSandbox: (uid: string) => Promise<boolean>): Promise<void> {
    for (const uid of this.#unconfirmed) if (!(await hasSandbox(uid)) && this.#unconfirmed.has(uid)) this.remove(uid);
  }

  #set(uid: string, pod: LocalPod | undefined): void {
    this.#unconfirmed.delete(uid);
    if (Bun.deepEquals(pod, this.#pods.get(uid))) return;
    if (pod) this.#pods.set(uid, pod);
    else this.#pods.delete(uid);
    this.changed.publish();
  }
}
