/** What others are shown of the pods: the health routes, `limpet status` and the node API. */

import type { Settings } from "../config/settings.ts";
import { isRecord } from "../values/json.ts";
import type { PodView, RunView } from "./lookup.ts";
import { keyOfReference } from "./objects/inputs.ts";
import { endingOf } from "./plan/lifecycle.ts";
import type { Run } from "./plan/runtime-state.ts";
import { currentSandbox, runsOf } from "./plan/runtime-state.ts";
import { isTerminal } from "./pod-api.ts";
import { own } from "./spec/fields.ts";
import { outageToleranceSeconds } from "./spec/placement.ts";
import type { Container, Pod } from "./spec/pod.ts";
import { allStatuses, type PodStatus } from "./spec/pod-status.ts";
import { extendedResources } from "./spec/resources.ts";
import {
  allContainers,
  environmentReferences,
  isClaim,
  mountedVolumes,
  plannedContainers,
  projectionOf,
  volumeReferences,
} from "./spec/traits.ts";
import { waitingOf } from "./status/generate.ts";
import type { PodWorker } from "./worker/worker.ts";

export interface Summary {
  namespace: string;
  name: string;
  phase: string;
  ready: boolean;
  restarts: number;
  /** After a reboot with no network: whether it would be started, and whether it then has all that it may need. */
  offline: { starts: true; survives: true } | { starts: boolean; survives: false; reason: string };
  /** How long the Node may be unreachable before the control plane evicts the pod. `null` is for ever. */
  toleratesOutageSeconds: number | null;
}

/** Why the pod would not start again after a reboot with no network. */
function offlineObstacle(worker: PodWorker, checkpointSecrets: boolean): string | undefined {
  const record = worker.record();
  const { pod } = record;
  if (endingOf(worker.lifecycle)) return isTerminal(pod.status) ? "it has finished" : "it is being stopped";
  if (pod.spec.restartPolicy === "Never") return "its restartPolicy is Never";
  for (const reference of [...volumeReferences(pod), ...environmentReferences(pod)]) {
    const content = record.objects[keyOfReference(reference)];
    if (reference.kind === "Secret" && content !== null && !checkpointSecrets) {
      return `it needs the Secret ${reference.name}, and checkpointSecrets is off`;
    }
    if (!content && !(content === null && reference.optional))
      return `the ${reference.kind} ${reference.name} has not been read`;
  }
  const unread = mountedVolumes(pod).find((volume) => isClaim(volume) && !own(record.claims, volume.name));
  if (unread) return `the claim of its volume ${unread.name} has not been read`;
  for (const container of plannedContainers(pod)) {
    const given = (record.devices ?? []).filter((held) => held.container === container.name);
    const lacking = extendedResources([container]).find((name) => !given.some(({ resource }) => resource === name));
    if (lacking) return `it has not yet been given ${lacking}`;
  }
  const absent = plannedContainers(pod).find(({ image }) => !record.images.includes(image));
  if (absent) return `it has not yet run the image ${absent.image}`;
  if (!record.manifest && !record.services) return "the Services have not been read";
  return record.manifest || worker.isCheckpointed ? undefined : "its checkpoint has not been written";
}

/** Why a pod that would be started may not work. Only its program knows whether it uses the token that it mounts. */
function offlineDoubt(worker: PodWorker, deviceFiles: Settings["devices"]): string | undefined {
  const { pod, tokens = {}, devices = [] } = worker.record();
  const mounted = mountedVolumes(pod).flatMap((volume) =>
    (projectionOf(volume)?.sources ?? []).flatMap(({ serviceAccountToken: token }) =>
      token ? [{ ...token, isStored: own(tokens, `${volume.name}/${token.path}`) !== undefined }] : [],
    ),
  );
  if (mounted.some(({ isStored }) => !isStored)) return "it may need its token, which is not stored, or the API server";
  if (mounted.some(({ audience }) => !audience)) return "it mounts a token, so it may need the API server";
  if (mounted.length > 0) return "its stored token may have expired by then";
  const fromPlugin = devices.find(({ resource, ids }) => ids.length > 0 && !own(deviceFiles, resource));
  return fromPlugin && `it needs the device plugin of ${fromPlugin.resource}, which must return too`;
}

export function summaryOf(worker: PodWorker, settings: Pick<Settings, "checkpointSecrets" | "devices">): Summary {
  const { pod, manifest } = worker.handle;
  const status = worker.status() ?? {};
  const obstacle = offlineObstacle(worker, settings.checkpointSecrets);
  const reason = obstacle ?? offlineDoubt(worker, settings.devices);
  return {
    namespace: pod.metadata.namespace,
    name: pod.metadata.name,
    phase: status.phase ?? "Unknown",
    ready: status.conditions?.some((it) => it.type === "Ready" && it.status === "True") ?? false,
    restarts: allStatuses(status).reduce((sum, { restartCount }) => sum + restartCount, 0),
    offline: reason ? { starts: !obstacle, survives: false, reason } : { starts: true, survives: true },
    toleratesOutageSeconds: manifest ? null : outageToleranceSeconds(pod),
  };
}

/** For a pod that is bound here and has not been decided on. */
export function waitingSummary(pod: Pod): Summary {
  const { namespace, name } = pod.metadata;
  const offline = { starts: false, survives: false, reason: "it has not been admitted" } as const;
  const phase = pod.status.phase ?? "Pending";
  return {
    namespace,
    name,
    phase,
    ready: false,
    restarts: 0,
    offline,
    toleratesOutageSeconds: outageToleranceSeconds(pod),
  };
}

/** Environment variables and the headers of probes and hooks keep their names only. */
function withoutValues(containers: Container[] | undefined): unknown {
  const blank = (key: string, value: unknown): unknown =>
    (key === "env" || key === "httpHeaders") && Array.isArray(value)
      ? value.map((it) => ({ ...it, value: undefined }))
      : value;
  return containers && JSON.parse(JSON.stringify(containers, blank));
}

/** A termination message is the container's own text, or the end of its log. */
function withoutLastWords(status: PodStatus): unknown {
  const blank = (key: string, value: unknown): unknown =>
    key === "terminated" && isRecord(value) ? { ...value, message: undefined } : value;
  return JSON.parse(JSON.stringify(status, blank));
}

export function redactedPod(worker: PodWorker): unknown {
  const { metadata, spec } = worker.handle.pod;
  // That annotation repeats the whole manifest.
  const { "kubectl.kubernetes.io/last-applied-configuration": _, ...annotations } = metadata.annotations;
  return {
    metadata: { ...metadata, annotations },
    spec: {
      ...spec,
      initContainers: withoutValues(spec.initContainers),
      containers: withoutValues(spec.containers),
      ephemeralContainers: withoutValues(spec.ephemeralContainers),
    },
    status: withoutLastWords(worker.status() ?? {}),
  };
}

function runView(run: Run | undefined): RunView | undefined {
  return run && !run.lost
    ? { id: run.id, state: run.state, logPath: run.logPath, startedAtMs: run.startedAtMs }
    : undefined;
}

export function viewOf(worker: PodWorker): PodView {
  const input = worker.syncInput();
  const { namespace, name, uid } = input.pod.metadata;
  const containers = allContainers(input.pod).map((container) => {
    const [run, before] = runsOf(input.observed, container.name);
    const waitingReason = waitingOf(input, container)?.reason;
    return {
      name: container.name,
      current: runView(run),
      previous: runView(waitingReason ? run : before),
      waitingReason,
    };
  });
  return { namespace, name, uid, sandboxId: currentSandbox(input.observed)?.id, containers };
}
