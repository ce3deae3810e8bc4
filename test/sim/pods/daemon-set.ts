/** A DaemonSet that asks for handovers, with a controller that replaces its one pod as the real one does. */
import type { Json } from "../../support/api.ts";
import { EXCLUSIVE, PODS, type PodWorld } from "./pod-world.ts";

export class ModelDaemonSet {
  /** Undefined once the DaemonSet is deleted. */
  image: string | undefined = "app:1";
  spec: Json = {};
  #made = 0;

  constructor(private readonly podWorld: PodWorld) {
    podWorld.world.time.every(500, () => this.#sync());
  }

  get pod(): Json {
    return this.podWorld.world.server.objects.under(PODS).find(({ metadata }) => metadata.labels?.[EXCLUSIVE]);
  }

  /** The images of its containers that run, whatever the cluster thinks. */
  get running(): string[] {
    const { runtime } = this.podWorld;
    return runtime
      .running()
      .filter(({ sandboxId }) => runtime.sandboxes.get(sandboxId)?.labels[EXCLUSIVE])
      .map(({ annotations }) => annotations["limpet/image"]);
  }

  get isRolledOut(): boolean {
    const { pod, image } = this;
    return pod?.spec.containers[0].image === image && this.podWorld.isReady(pod.metadata.name);
  }

  /** Its next pod names an image that is not on the device. */
  rollOut(image: string): void {
    this.podWorld.runtime.absentImages.add(image);
    this.image = image;
  }

  #sync(): void {
    const { pod, image, podWorld } = this;
    if (pod?.metadata.deletionTimestamp) return;
    if (pod && (pod.spec.containers[0].image !== image || pod.status.phase === "Failed"))
      podWorld.delete(pod.metadata.name);
    if (pod || !image) return;
    podWorld.create(`daemon-${++this.#made}`, { containers: [{ name: "main", image, ...this.spec }] }, undefined, {
      labels: { [EXCLUSIVE]: "daemon" },
      annotations: { "limpet/pull-before-stop": "true" },
      ownerReferences: [{ kind: "DaemonSet", name: "daemon", uid: "daemon-uid" }],
    });
  }
}
