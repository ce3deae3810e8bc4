/** What others are shown of the pods: the health routes, `limpet status` and the node API. */

import { isRecord } from "../values/json.ts";
import type { PodView, RunView } from "./lookup.ts";
import { type Forecast, type ForecastParts, forecast, withLostServices } from "./offline-forecast.ts";
import { endingOf } from "./plan/lifecycle.ts";
import type { Run } from "./plan/runtime-state.ts";
import { currentSandbox, runsOf } from "./plan/runtime-state.ts";
import { outageToleranceSeconds } from "./spec/placement.ts";
import type { Container, Pod } from "./spec/pod.ts";
import { allStatuses, type PodStatus } from "./spec/pod-status.ts";
import { allContainers } from "./spec/traits.ts";
import { waitingOf } from "./status/generate.ts";
import type { PodWorker } from "./worker/worker.ts";

export interface Summary {
  namespace: string;
  name: string;
  phase: string;
  ready: boolean;
  restarts: number;
  /** What really runs, while a new version waits for its images. */
  message?: string | undefined;
  /** After a reboot with no network. */
  offline: Forecast;
  /** How long the Node may be unreachable before the control plane evicts the pod. `null` is for ever. */
  toleratesOutageSeconds: number | null;
}

function summaryOf(worker: PodWorker, parts: ForecastParts): Summary {
  const { pod, manifest } = worker.handle;
  const status = worker.status() ?? {};
  const isEnding = endingOf(worker.lifecycle) !== undefined;
  return {
    namespace: pod.metadata.namespace,
    name: pod.metadata.name,
    phase: status.phase ?? "Unknown",
    ready: status.conditions?.some((it) => it.type === "Ready" && it.status === "True") ?? false,
    restarts: allStatuses(status).reduce((sum, { restartCount }) => sum + restartCount, 0),
    message: isEnding ? undefined : status.message,
    offline: forecast(parts, { record: worker.record(), isEnding, isCheckpointed: worker.isCheckpointed }),
    toleratesOutageSeconds: manifest ? null : outageToleranceSeconds(pod),
  };
}

export function summariesOf(workers: PodWorker[], parts: ForecastParts): Summary[] {
  const all = workers.map((worker) => ({ pod: worker.handle.pod, summary: summaryOf(worker, parts) }));
  const down = all.flatMap(({ summary }) => (summary.offline.starts ? [] : `${summary.namespace}/${summary.name}`));
  const lost = parts.podNetwork?.servicesOnlyOf?.(new Set(down)) ?? [];
  return all.map(({ pod, summary }) => ({ ...summary, offline: withLostServices(summary.offline, pod, lost) }));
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

/** Only what the runtime has running of the pod, and nothing if that is nothing. */
export function runningPod({ handle: { pod, observed } }: PodWorker): object[] {
  const { name, namespace, uid } = pod.metadata;
  const containers = observed.runs
    .filter(({ state }) => state === "running")
    .map((run) => ({ name: run.name, image: run.image }));
  if (containers.length === 0 && !currentSandbox(observed)) return [];
  return [{ metadata: { name, namespace, uid }, spec: { containers }, status: {} }];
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
