/** A pod's checkpoint entry: all that it takes to start the pod with no network. */

import { createHash } from "node:crypto";
import * as v from "valibot";
import { parseJson } from "../../values/json.ts";
import { isTerminal } from "../pod-api.ts";
import { flag, Strings, text } from "../spec/fields.ts";
import type { Pod } from "../spec/pod.ts";
import { PodSchema } from "../spec/pod.ts";
import type { ContainerStatus, PodStatus } from "../spec/pod-status.ts";

const FORMAT = 1;

const strings = v.optional(v.array(v.string()), []);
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
  hostIps: strings,
  /** The device's resolv.conf, as it was when it last named a server. */
  resolver: v.optional(v.object({ servers: strings, searches: strings, options: strings })),
  /** By "Kind/name". Null for an optional one that does not exist. */
  objects: v.optional(
    v.record(v.string(), v.nullable(v.object({ text: Strings, binary: Strings, version: text }))),
    {},
  ),
  services: v.optional(Strings),
  runtimeHandler: text,
});
const Envelope = v.object({ format: v.number(), sha256: v.string(), record: v.unknown() });

export type PodRecord = v.InferOutput<typeof RecordSchema>;

export function newRecord(pod: PodRecord["pod"], manifest?: string): PodRecord {
  return { pod, manifest, images: [], started: [], hostIps: [], objects: {} };
}

/** The pod with only what must not be forgotten of its status, so that a change that does not matter costs no write. */
export function storedPod(pod: Pod, status: PodStatus, startTime: string): Pod {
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

function digest(json: string): string {
  return createHash("sha256").update(json).digest("hex");
}

export function encodeRecord(record: PodRecord): string {
  const json = JSON.stringify(record);
  return `{"format":${FORMAT},"sha256":"${digest(json)}","record":${json}}\n`;
}

/** Throws unless the text is whole. An error never repeats the text, which may hold a Secret. */
export function decodeRecord(stored: string): PodRecord {
  const envelope = v.safeParse(Envelope, parseJson(stored));
  if (!envelope.success) throw new Error("it is not a checkpoint entry");
  const { format, sha256, record } = envelope.output;
  if (format !== FORMAT) throw new Error(`it has format ${format}, and this limpet reads format ${FORMAT}`);
  if (digest(JSON.stringify(record ?? null)) !== sha256) throw new Error("its checksum does not match");
  const parsed = v.safeParse(RecordSchema, record);
  if (!parsed.success) throw new Error(`${v.getDotPath(parsed.issues[0])} is not valid`);
  return parsed.output;
}
