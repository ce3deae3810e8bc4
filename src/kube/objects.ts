import * as v from "valibot";

const Strings = v.record(v.string(), v.string());
const text = v.optional(v.string());

/** Fields that are not listed are dropped, `managedFields` above all, so a held object stays small. */
export const MetadataSchema = v.object({
  name: v.string(),
  namespace: text,
  uid: v.optional(v.string(), ""),
  /** Empty in the reply to a dry run. */
  resourceVersion: v.optional(v.string(), ""),
  labels: v.optional(Strings, {}),
  annotations: v.optional(Strings, {}),
  creationTimestamp: v.nullish(v.string()),
  deletionTimestamp: v.nullish(v.string()),
  ownerReferences: v.optional(v.array(v.object({ kind: v.string(), name: v.string(), uid: v.string() }))),
});

export const ConditionSchema = v.object({
  type: v.string(),
  status: v.string(),
  reason: text,
  message: text,
  lastHeartbeatTime: v.nullish(v.string()),
  lastTransitionTime: v.nullish(v.string()),
});

export const NodeSchema = v.object({
  metadata: MetadataSchema,
  spec: v.optional(
    v.object({
      unschedulable: v.optional(v.boolean()),
      podCIDR: text,
      podCIDRs: v.optional(v.array(v.string())),
      taints: v.optional(v.array(v.object({ key: v.string(), value: text, effect: v.string() }))),
    }),
    {},
  ),
  status: v.optional(
    v.object({
      capacity: v.optional(Strings, {}),
      allocatable: v.optional(Strings, {}),
      conditions: v.optional(v.array(ConditionSchema), []),
      addresses: v.optional(v.array(v.object({ type: v.string(), address: v.string() })), []),
      daemonEndpoints: v.optional(v.object({ kubeletEndpoint: v.optional(v.object({ Port: v.number() })) })),
      images: v.optional(
        v.array(v.object({ names: v.nullish(v.array(v.string()), []), sizeBytes: v.optional(v.number(), 0) })),
      ),
      runtimeHandlers: v.optional(v.unknown()),
      features: v.optional(v.unknown()),
      declaredFeatures: v.optional(v.unknown()),
      nodeInfo: v.optional(v.record(v.string(), v.unknown()), {}),
    }),
    {},
  ),
});

export const LeaseSchema = v.object({
  metadata: MetadataSchema,
  spec: v.optional(
    v.object({ holderIdentity: text, leaseDurationSeconds: v.optional(v.number()), renewTime: v.nullish(v.string()) }),
    {},
  ),
});

export type Condition = v.InferOutput<typeof ConditionSchema>;
export type Node = v.InferOutput<typeof NodeSchema>;
export type Lease = v.InferOutput<typeof LeaseSchema>;
