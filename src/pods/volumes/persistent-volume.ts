/** Reads a claim and its PersistentVolume, with the checks that the kubelet makes. */

import * as v from "valibot";
import { MetadataSchema, type Node } from "../../kube/objects.ts";
import { path } from "../../kube/paths.ts";
import type { ClaimedVolume } from "../checkpoint/record.ts";
import type { ClusterObjects } from "../objects/cluster-objects.ts";
import { list, text } from "../spec/fields.ts";
import { matchesTerms } from "../spec/placement.ts";
import { NodeSelectorSchema, type Pod, type Volume } from "../spec/pod.ts";

const ClaimSchema = v.object({
  metadata: MetadataSchema,
  spec: v.object({ volumeName: text }),
  status: v.optional(v.object({ phase: text }), {}),
});

/** The one field that is not listed here names the kind of a volume that is not supported. */
const SpecSchema = v.looseObject({
  local: v.optional(v.object({ path: v.string() })),
  hostPath: v.optional(v.object({ path: v.string(), type: text })),
  csi: v.optional(v.object({ driver: v.string() })),
  claimRef: v.optional(v.object({ uid: text })),
  nodeAffinity: v.optional(v.object({ required: v.optional(NodeSelectorSchema) })),
  mountOptions: list(v.string()),
  volumeMode: text,
  capacity: v.optional(v.unknown()),
  accessModes: v.optional(v.unknown()),
  persistentVolumeReclaimPolicy: text,
  storageClassName: text,
  volumeAttributesClassName: text,
});
const VolumeSchema = v.object({ spec: SpecSchema });

function unsupportedIn(spec: v.InferOutput<typeof SpecSchema>): string | undefined {
  if (spec.csi) return `the CSI driver ${spec.csi.driver}`;
  if (spec.volumeMode === "Block") return "volumeMode: Block";
  if (spec.mountOptions?.length) return "spec.mountOptions";
  if (spec.local ?? spec.hostPath) return undefined;
  return `spec.${Object.keys(spec).find((field) => !Object.hasOwn(SpecSchema.entries, field))}`;
}

/** Throws for what may yet change, such as a claim that is not bound. */
export async function readClaim(
  objects: Pick<ClusterObjects, "find">,
  { metadata: pod }: Pod,
  volume: Volume,
  node: Node,
  signal: AbortSignal,
): Promise<ClaimedVolume | { unsupported: string }> {
  const claimName = volume.persistentVolumeClaim?.claimName ?? `${pod.name}-${volume.name}`;
  const claimPath = path`/api/v1/namespaces/${pod.namespace}/persistentvolumeclaims/${claimName}`;
  const claim = await objects.find(claimPath, ClaimSchema, signal);
  if (!claim) throw new Error(`the claim ${claimName} does not exist`);
  if (claim.metadata.deletionTimestamp) throw new Error(`the claim ${claimName} is being deleted`);
  if (volume.ephemeral && !claim.metadata.ownerReferences?.some(({ uid }) => uid === pod.uid))
    throw new Error(`the claim ${claimName} was not made for this pod`);
  const name = claim.spec.volumeName;
  if (!name || claim.status.phase !== "Bound") throw new Error(`the claim ${claimName} is not bound`);

  const { spec } = (await objects.find(path`/api/v1/persistentvolumes/${name}`, VolumeSchema, signal)) ?? {};
  if (spec?.claimRef?.uid !== claim.metadata.uid)
    throw new Error(`the PersistentVolume ${name} does not exist, or is not bound to the claim ${claimName}`);
  const unsupported = unsupportedIn(spec);
  if (unsupported) return { unsupported: `${unsupported}, in the PersistentVolume ${name} of the claim ${claimName}` };
  if (!matchesTerms(spec.nodeAffinity?.required, node.metadata.name, node.metadata.labels))
    throw new Error(`the node affinity of the PersistentVolume ${name} does not match this Node`);
  if (spec.local) return { name, kind: "local", path: spec.local.path };
  return { name, kind: "hostPath", path: spec.hostPath?.path ?? "", type: spec.hostPath?.type };
}
