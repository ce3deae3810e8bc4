/** A pod's checkpoint entry: all that it takes to start the pod with no network. */

import * as v from "valibot";
import { isTerminal } from "../pod-api.ts";
import { byName, flag, Strings, text } from "../spec/fields.ts";
import type { Pod } from "../spec/pod.ts";
import { PodSchema } from "../spec/pod.ts";
import type { ContainerStatus, PodStatus } from "../spec/pod-status.ts";
import { extendedResources } from "../spec/resources.ts";
import { isClaim, plannedContainers } from "../spec/traits.ts";
import { seal, unseal } from "./envelope.ts";

const strings = v.optional(v.array(v.string()), []);
export const ContentSchema = v.object({ text: Strings, binary: Strings, version: text });
const ClaimedVolumeSchema = v.object({
  /** The PersistentVolume's. */
  name: v.string(),
  kind: v.picklist(["local", "hostPath"]),
  path: v.string(),
  type: text,
  /** Where its file system was mounted when it was first set up. */
  mountPoint: text,
});
/** A container's devices of one resource. It has none of a resource that an administrator put on the Node. */
export const AssignmentSchema = v.object({ container: v.string(), resource: v.string(), ids: v.array(v.string()) });
const RecordSchema = v.object({
  /** Its status holds only what must not be forgotten: when it started, and what has run for the last time. */
  pod: PodSchema,
  /** The file of a static pod. */
  manifest: text,
  failure: v.optional(v.object({ reason: v.string(), message: v.string(), disruption: flag })),
  /** The images that it has run here, and so may run again without asking the registry. */
  images: strings,
  /** The runs that have passed their startup probe. */
  started: strings,
  /** The runs that limpet stopped, whose exit code therefore says nothing of their work. */
  killed: strings,
  /** Under restartPolicy Never, set before its first container is started. */
  mayHaveRun: flag,
  hostIps: strings,
  /** The device's resolv.conf, as it was when it last named a server. */
  resolver: v.optional(v.object({ servers: strings, searches: strings, options: strings })),
  /** By "Kind/name". Null for an optional one that does not exist. The others are stored apart, once for all pods. */
  objects: v.optional(v.record(v.string(), v.nullable(ContentSchema)), {}),
  services: v.optional(Strings),
  runtimeHandler: text,
  /** With `checkpointSecrets`, its service-account tokens, by "volume/path". */
  tokens: v.optional(Strings),
  /** By the pod's name for the volume. */
  claims: v.optional(byName(ClaimedVolumeSchema)),
  devices: v.optional(v.array(AssignmentSchema)),
});

export type Assignment = v.InferOutput<typeof AssignmentSchema>;
export type ClaimedVolume = v.InferOutput<typeof ClaimedVolumeSchema>;
export type PodRecord = v.InferOutput<typeof RecordSchema>;

export function newRecord(pod: PodRecord["pod"], manifest?: string): PodRecord {
  return { pod, manifest, images: [], started: [], killed: [], hostIps: [], objects: {} };
}

/** The pod with only what must not be forgotten of its status, so that a change that does not matter costs no write. */
export function storedPod(pod: Pod, status: PodStatus, startTime: string | undefined): Pod {
  const steady = (statuses: ContainerStatus[] | undefined): ContainerStatus[] | undefined =>
    statuses?.filter(({ containerID }) => containerID).map((each) => ({ ...each, ready: false, started: false }));
  // Some runtimes forget their containers at a reboot, and these may not run twice.
  const once = pod.spec.restartPolicy === "Never" && {
    initContainerStatuses: steady(status.initContainerStatuses),
    containerStatuses: steady(status.containerStatuses),
  };
  return {
    ...pod,
    metadata: { ...pod.metadata, resourceVersion: "" },
    status: isTerminal(status) ? status : { startTime, ...once },
  };
}

/** limpet 0.1.0 starts any entry that it can read, and would give a claim an empty folder and a container no device. */
export function encodeRecord(record: PodRecord): string {
  const { pod } = record;
  return seal(record, pod.spec.volumes?.some(isClaim) || extendedResources(plannedContainers(pod)).length > 0 ? 2 : 1);
}

export function decodeRecord(stored: string): PodRecord {
  const record = unseal(stored, RecordSchema);
  // limpet 0.1.0 stored this only in the wording.
  if (record.failure?.message.startsWith("The node was low on resource: ")) record.failure.disruption = true;
  return record;
}
