/** The fields of a pod's status that its node writes. */
import * as v from "valibot";
import { flag, int, list, Quantities, text } from "./fields.ts";

const time = v.nullish(v.string());
const Ips = list(v.object({ ip: v.string() }));

const StateSchema = v.object({
  waiting: v.optional(v.object({ reason: text, message: text })),
  running: v.optional(v.object({ startedAt: time })),
  terminated: v.optional(
    v.object({
      exitCode: v.number(),
      reason: text,
      message: text,
      startedAt: time,
      finishedAt: time,
      containerID: text,
    }),
  ),
});

export const RequirementsSchema = v.object({ requests: Quantities, limits: Quantities });
const UserSchema = v.object({ uid: v.number(), gid: v.number(), supplementalGroups: list(v.number()) });

const ContainerStatusSchema = v.object({
  name: v.string(),
  image: v.string(),
  imageID: v.string(),
  containerID: text,
  ready: v.boolean(),
  started: flag,
  restartCount: v.number(),
  state: v.optional(StateSchema, {}),
  lastState: v.optional(StateSchema, {}),
  resources: v.optional(RequirementsSchema),
  allocatedResources: Quantities,
  user: v.optional(v.object({ linux: v.optional(UserSchema) })),
  stopSignal: text,
  volumeMounts: list(v.object({ name: v.string(), mountPath: v.string(), readOnly: flag, recursiveReadOnly: text })),
});

const ConditionSchema = v.object({
  type: v.string(),
  status: v.string(),
  reason: text,
  message: text,
  lastTransitionTime: time,
  observedGeneration: int,
});

export const PodStatusSchema = v.object({
  phase: text,
  reason: text,
  message: text,
  observedGeneration: int,
  startTime: time,
  qosClass: text,
  hostIP: text,
  hostIPs: Ips,
  podIP: text,
  podIPs: Ips,
  conditions: list(ConditionSchema),
  initContainerStatuses: list(ContainerStatusSchema),
  containerStatuses: list(ContainerStatusSchema),
  ephemeralContainerStatuses: list(ContainerStatusSchema),
});

export type PodStatus = v.InferOutput<typeof PodStatusSchema>;
export type Requirements = v.InferOutput<typeof RequirementsSchema>;
export type ContainerUser = v.InferOutput<typeof UserSchema>;
export type PodCondition = v.InferOutput<typeof ConditionSchema>;
export type ContainerStatus = v.InferOutput<typeof ContainerStatusSchema>;
export type ContainerStateStatus = v.InferOutput<typeof StateSchema>;

export function allStatuses(status: PodStatus): ContainerStatus[] {
  return [status.initContainerStatuses, status.containerStatuses, status.ephemeralContainerStatuses].flatMap(
    (statuses) => statuses ?? [],
  );
}

/** The conditions that a node removes once they no longer hold. */
export function isResizeCondition({ type }: PodCondition): boolean {
  return type === "PodResizePending" || type === "PodResizeInProgress";
}
