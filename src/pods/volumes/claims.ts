import type { Reachability } from "../../kube/reachability.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { Clock } from "../../system/clock.ts";
import type { Rejections } from "../admission/rejections.ts";
import type { ClaimedVolume, PodRecord } from "../checkpoint/record.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { ClusterObjects } from "../objects/cluster-objects.ts";
import type { Failure } from "../plan/lifecycle.ts";
import { own } from "../spec/fields.ts";
import type { Volume } from "../spec/pod.ts";
import { mountedVolumes } from "../spec/traits.ts";

export interface ClaimParts {
  clock: Clock;
  view: NodeView;
  reachability: Reachability;
  objects: Pick<ClusterObjects, "find">;
  rejections: Pick<Rejections, "takeTurn">;
}

/** Where one pod's claims lead. Each is read once, since a claim that is in use cannot be bound anew. */
export class Claims {
  /** Set once the pod is to fail for a kind of PersistentVolume that limpet lacks. */
  refusal: Failure | undefined;
  /** By volume. */
  readonly #unsupported = new Map<string, string>();

  constructor(
    private readonly parts: ClaimParts,
    private readonly handle: PodHandle,
    /** By volume, for the checkpoint. It is replaced, and never changed. */
    public stored: PodRecord["claims"],
  ) {}

  remember({ name }: Volume, claimed: ClaimedVolume): ClaimedVolume {
    this.stored = { ...this.stored, [name]: claimed };
    return claimed;
  }

  async resolve(volume: Volume, signal: AbortSignal): Promise<ClaimedVolume> {
    const { reachability, view, objects, rejections, clock } = this.parts;
    const { pod } = this.handle;
    const held = own(this.stored, volume.name);
    if (held) return held;
    if (!this.#unsupported.has(volume.name)) {
      if (!reachability.isReachable || !view.node)
        throw new Error("cannot get its claim: the API server does not answer");
      const { readClaim } = await import("./persistent-volume.ts");
      const found = await readClaim(objects, pod, volume, view.node, signal);
      if (!("unsupported" in found)) return this.remember(volume, found);
      this.#unsupported.set(volume.name, found.unsupported);
    }
    const message = `limpet does not support ${this.#unsupported.get(volume.name)}`;
    if (!this.refusal && mountedVolumes(pod).includes(volume) && rejections.takeTurn(pod.metadata, clock.monotonicMs()))
      this.refusal = { reason: "UnsupportedField", message: `Pod was rejected: ${message}` };
    throw new Error(message);
  }
}
