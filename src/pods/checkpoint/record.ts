/** A pod's checkpoint entry: all that it takes to start the pod with no network. */

import * as v from "valibot";
import { isTerminal } from "../pod-api.ts";
import { byName, flag, Strings, text } from "../spec/fields.ts";
import type { Pod } from "../spec/pod.ts";
import { PodSchema } from "../spec/pod.ts";
import { type ContainerStatus, type PodStatus, RequirementsSchema } from "../spec/pod-status.ts";
import { neverRestarts } from "../spec/restart-policy.ts";
import { plannedContainers, type Reference } from "../spec/traits.ts";

const strings = v.optional(v.array(v.string()), []);
export const ContentSchema = v.object({ text: Strings, binary: Strings, version: text, type: text, uid: text });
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
export const RecordSchema = v.object({
  /** Its status holds only what must not be forgotten: when it started, and what has run for the last time. */
  pod: PodSchema,
  /** The file of a static pod. */
  manifest: text,
  failure: v.optional(v.object({ reason: v.string(), message: v.string(), disruption: flag })),
  /** The images that it has run here, and so may run again without asking the registry. */
  images: strings,
  /** The images that have been pulled for it while an older version ran. */
  pulledAhead: v.optional(v.array(v.string())),
  /** What each of those names stood for then, as an id or a digest, since a tag may move. */
  imageRefs: v.optional(v.array(v.tuple([v.string(), v.string()]))),
  /** The runs that have passed their startup probe. */
  started: strings,
  /** The runs that limpet stopped, whose exit code therefore says nothing of their work. */
  killed: strings,
  /** Under restartPolicy Never, set before its first container is started. */
  mayHaveRun: flag,
  hostIps: strings,
  /** The device's resolv.conf, as it was when it last named a server. */
  resolver: v.optional(v.object({ servers: strings, searches: strings, options: strings })),
  /** By "Kind/name", the objects that it has read, and whether each existed. They are stored apart, once for all pods. */
  read: v.record(v.string(), v.boolean()),
  runtimeHandler: text,
  /** With `checkpointSecrets`, its service-account tokens, by "volume/path". */
  tokens: v.optional(Strings),
  /** In PEM, by "volume/path". */
  trustBundles: v.optional(Strings),
  /** With `checkpointSecrets`, each key and its chain in PEM, by "volume/path". */
  podCertificates: v.optional(Strings),
  /** By the pod's name for the volume. */
  claims: v.optional(byName(ClaimedVolumeSchema)),
  /** The hostPath volumes with no type that were found to be no folder, such as a device's file. */
  hostFiles: v.optional(v.array(v.string())),
  devices: v.optional(v.array(AssignmentSchema)),
  /** The resources that containers still run with, while a resize is under way. */
  actuated: v.optional(v.array(v.object({ container: v.string(), resources: RequirementsSchema }))),
});

export type Assignment = v.InferOutput<typeof AssignmentSchema>;
export type ClaimedVolume = v.InferOutput<typeof ClaimedVolumeSchema>;
export type PodRecord = v.InferOutput<typeof RecordSchema>;

export function newRecord(pod: PodRecord["pod"], manifest?: string): PodRecord {
  return { pod, manifest, images: [], started: [], killed: [], hostIps: [], read: {} };
}

/** The pod with only what must not be forgotten of its status, so that a change that does not matter costs no write. */
export function storedPod(pod: Pod, status: PodStatus, startTime: string | undefined): Pod {
  const steady = (statuses: ContainerStatus[] | undefined): ContainerStatus[] | undefined =>
    statuses?.filter(({ containerID }) => containerID).map((each) => ({ ...each, ready: false, started: false }));
  // Some runtimes forget their containers at a reboot, and these may not run twice.
  const once = plannedContainers(pod).some((each) => neverRestarts(pod, each)) && {
    initContainerStatuses: steady(status.initContainerStatuses),
    containerStatuses: steady(status.containerStatuses),
  };
  return {
    ...pod,
    metadata: { ...pod.metadata, resourceVersion: "" },
    status: isTerminal(status) ? status : { startTime, ...once },
  };
}

export function keyOfReference({ kind, name }: Reference): string {
  return `${kind}/${name}`;
}

/** Without links, a pod gets the variables of only the API server's own Service. */
export function keyOfServices({ spec }: Pod): string {
  return spec.enableServiceLinks === false ? "Services/kubernetes" : "Services/all";
}

/** The key in the object store, which holds the objects of all namespaces. */
export function sharedKey({ metadata }: Pod, key: string): string {
  return `${metadata.namespace}/${key}`;
}
