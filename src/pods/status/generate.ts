/** A pod's status, as the kubelet would put it. */

import { formatTime } from "../../values/time.ts";
import type { PendingResize } from "../managed-pod.ts";
import { endingOf, hasStopped } from "../plan/lifecycle.ts";
import type { Run } from "../plan/runtime-state.ts";
import { currentSandbox, LOST_EXIT_CODE, LOST_REASON, podIpsOf, runsOf } from "../plan/runtime-state.ts";
import { setUpKey, startKey } from "../plan/steps.ts";
import type { SyncInput } from "../plan/sync-input.ts";
import { isCutShort, pendingInit, restartDelayMs, restarts, roleOf } from "../plan/sync-input.ts";
import type { Container, Pod } from "../spec/pod.ts";
import type { ContainerStateStatus, ContainerStatus, PodCondition, PodStatus } from "../spec/pod-status.ts";
import { allStatuses } from "../spec/pod-status.ts";
import { qosOf } from "../spec/resources.ts";
import { isSidecar } from "../spec/traits.ts";
import { type Dates, serverTimeMs } from "./dates.ts";
import { detailsOf } from "./details.ts";

type RunTime = "startedAt" | "finishedAt";
type ShownTimes = Partial<Record<RunTime, string | null | undefined>> | undefined;

export interface StatusInput {
  runtimeName: string;
  hostIps: string[];
  startTime: string;
  nowMs: number;
  /** Undefined until the API server's date is known. */
  dates: Dates | undefined;
  /** What the API server holds, then what was last worked out here. */
  earlier: PodStatus[];
  isReady(run: Run): boolean;
  metered: boolean;
  /** The pod with the resources that its containers run with. */
  actuatedPod: Pod;
  pendingResize: PendingResize | undefined;
  /** Of the latest spec, whose resize may be pending. */
  generation: number | undefined;
}

/** A time that the API server holds for the run stays, whatever the device's clock has done since. */
function timesOf(run: Run, containerID: string, { earlier, dates }: StatusInput): Record<RunTime, string | null> {
  const shown: ShownTimes[] = allStatuses(earlier[0] ?? {}).flatMap((status) => [
    status.containerID === containerID ? status.state.running : undefined,
    ...[status.state.terminated, status.lastState.terminated].filter((ended) => ended?.containerID === containerID),
  ]);
  const time = (name: RunTime, ms: number): string | null =>
    shown.map((times) => times?.[name]).find(Boolean) ??
    (ms > 0 ? formatTime(dates ? serverTimeMs(ms, run.deviceBootMs, dates) : ms) : null);
  return { startedAt: time("startedAt", run.startedAtMs), finishedAt: time("finishedAt", run.finishedAtMs) };
}

function stateOf(run: Run, now: StatusInput): ContainerStateStatus {
  const containerID = `${now.runtimeName}://${run.id}`;
  const times = timesOf(run, containerID, now);
  if (run.state === "running") return { running: { startedAt: times.startedAt } };
  if (run.state !== "exited") return { waiting: { reason: LOST_REASON } };
  const { exitCode, reason, message } = run;
  return {
    terminated: { exitCode, reason: reason || undefined, message: message || undefined, containerID, ...times },
  };
}

/** Why a container that has exited, or has never run, is not running. */
export function waitingOf(input: SyncInput, container: Container): ContainerStateStatus["waiting"] {
  const { pod, observed, lifecycle, progress, containersToKill } = input;
  const [run] = runsOf(observed, container.name);
  // Shown as terminated, an exit with 0 would be final to the API server.
  if (lifecycle.state === "suspended" && run?.state === "exited" && restarts(input, container, run))
    return { reason: "NodeShutdown", message: "It starts again at the next boot" };
  if (run && (run.state !== "exited" || lifecycle.state !== "running")) return undefined;
  const pull =
    lifecycle.state === "running" && (!run || restarts(input, container, run)) && input.pulls?.waiting(container);
  if (pull) return pull;
  const retry = progress.retries.get(startKey(container.name));
  const again = run && restarts(input, container, run);
  const seconds = again ? restartDelayMs(observed, container, run) / 1000 : 0;
  // A program that cannot be started leaves a run that has exited, and is from then on a crash like any other.
  const crashed = retry?.reason === "RunContainerError" && run && (!again || seconds > 0);
  if (retry && !crashed) return { reason: retry.reason, message: retry.message };
  if (!run) return { reason: pod.spec.initContainers?.length ? "PodInitializing" : "ContainerCreating" };
  // Once told of an exit that the restart policy makes final, the API server refuses any status that shows a new run.
  if (seconds === 0) return again && containersToKill.has(run.id) ? { reason: "ContainerCreating" } : undefined;
  const { name, namespace, uid } = pod.metadata;
  const delay = seconds < 60 ? `${seconds}s` : `${Math.floor(seconds / 60)}m${seconds % 60}s`;
  const message = `back-off ${delay} restarting failed container=${container.name} pod=${name}_${namespace}(${uid})`;
  return { reason: "CrashLoopBackOff", message };
}

function containerStatus(input: SyncInput, now: StatusInput, container: Container): ContainerStatus {
  const [run, before] = runsOf(input.observed, container.name);
  const waiting = waitingOf(input, container);
  const role = roleOf(input.pod, container);
  const started = run?.state === "running" && input.hasStarted(run);
  const completed = run?.state === "exited" && run.exitCode === 0;
  const last = waiting ? run : before;
  let state = run && !waiting ? stateOf(run, now) : { waiting };
  if (!run && hasStopped(input.lifecycle) && pendingInit(input).length === 0) {
    const message = "The container could not be located when the pod was terminated";
    state = {
      terminated: { exitCode: LOST_EXIT_CODE, reason: LOST_REASON, message, startedAt: null, finishedAt: null },
    };
  }
  return {
    name: container.name,
    image: run?.image || container.image,
    imageID: run?.imageRef ?? "",
    containerID: run && `${now.runtimeName}://${run.id}`,
    ready: role === "init" ? completed : role !== "ephemeral" && started && now.isReady(run),
    started: role === "ephemeral" ? undefined : started,
    restartCount: run?.attempt ?? 0,
    state,
    lastState: last?.state === "exited" ? stateOf(last, now) : {},
    ...detailsOf(container, run, now),
  };
}

/**
 * An init container runs again in a new sandbox, but unless the pod's policy is Always the API server refuses any status in which one that
 * succeeded is no longer terminated. So it is shown as it was until it ends again.
 */
function initStatus(input: SyncInput, now: StatusInput, container: Container): ContainerStatus {
  const status = containerStatus(input, now, container);
  if (input.pod.spec.restartPolicy === "Always" || isSidecar(container) || status.state.terminated) return status;
  const held = now.earlier[0]?.initContainerStatuses?.find(({ name }) => name === container.name);
  if (held?.state.terminated?.exitCode !== 0) return status;
  // Once it has been shown to fail, any state may follow.
  return status.lastState.terminated?.exitCode ? { ...status, state: status.lastState, lastState: {} } : held;
}

function phaseOf(input: SyncInput): string {
  const { pod, observed, lifecycle } = input;
  const runs = pod.spec.containers.map(({ name }) => runsOf(observed, name)[0]);
  if (!hasStopped(lifecycle)) return runs.every(Boolean) ? "Running" : "Pending";
  const isDone = runs.every((run) => run?.exitCode === 0 && !isCutShort(input, run.id));
  return isDone && !endingOf(lifecycle)?.failure ? "Succeeded" : "Failed";
}

type Verdict = Omit<PodCondition, "type">;

const HOLDS: Verdict = { status: "True" };

function unless(reason: string, what: string, names: string[]): Verdict {
  return names.length === 0 ? HOLDS : { status: "False", reason, message: `${what}: [${names.join(" ")}]` };
}

function gatesOf({ pod }: SyncInput, conditions: PodCondition[]): Verdict {
  const unmet = (pod.spec.readinessGates ?? []).flatMap(({ conditionType: type }) => {
    const status = conditions.find((condition) => condition.type === type)?.status;
    if (status === undefined) return `corresponding condition of pod readiness gate "${type}" does not exist.`;
    return status === "True" ? [] : `the status of pod readiness gate "${type}" is not "True", but ${status}`;
  });
  return unmet.length === 0 ? HOLDS : { status: "False", reason: "ReadinessGatesNotReady", message: unmet.join(", ") };
}

function conditionsOf(input: SyncInput, now: StatusInput, status: PodStatus): PodCondition[] {
  const { pod, observed, lifecycle } = input;
  const stopped = hasStopped(lifecycle);
  const failure = endingOf(lifecycle)?.failure;
  const statuses = [...(status.initContainerStatuses ?? []), ...(status.containerStatuses ?? [])];
  const serving = [...(pod.spec.initContainers ?? []).filter(isSidecar), ...pod.spec.containers];
  const unready = serving.map(({ name }) => name).filter((name) => !statuses.find((it) => it.name === name)?.ready);
  const everRan = pod.spec.containers.some(({ name }) => runsOf(observed, name).length > 0);
  const incomplete = everRan ? [] : pendingInit(input).map(({ name }) => name);
  const succeeded = status.phase === "Succeeded";
  const containersReady: Verdict = stopped
    ? { status: "False", reason: succeeded ? "PodCompleted" : "PodFailed" }
    : unless("ContainersNotReady", "containers with unready status", unready);
  const verdicts: Record<string, Verdict> = {
    PodReadyToStartContainers: { status: currentSandbox(observed) && !stopped ? "True" : "False" },
    Initialized: succeeded
      ? { ...HOLDS, reason: "PodCompleted" }
      : unless("ContainersNotInitialized", "containers with incomplete status", incomplete),
    Ready: containersReady === HOLDS ? gatesOf(input, now.earlier[0]?.conditions ?? []) : containersReady,
    ContainersReady: containersReady,
    PodScheduled: HOLDS,
  };
  if (failure?.disruption)
    verdicts.DisruptionTarget = { ...HOLDS, reason: "TerminationByKubelet", message: failure.message };
  if (!stopped && now.pendingResize) verdicts.PodResizePending = { ...HOLDS, ...now.pendingResize };
  if (!stopped && now.actuatedPod !== pod) {
    const message = input.progress.retries.get(setUpKey("resources"))?.message;
    const { generation } = pod.metadata;
    verdicts.PodResizeInProgress = { ...HOLDS, reason: message && "Error", message, observedGeneration: generation };
  }
  const earlier = now.earlier.flatMap(({ conditions = [] }) => conditions);
  return Object.entries(verdicts).map(([type, verdict]) => {
    const same = earlier.find((condition) => condition.type === type && condition.status === verdict.status);
    const lastTransitionTime = same?.lastTransitionTime ?? formatTime(now.nowMs);
    return { type, observedGeneration: now.generation, ...verdict, lastTransitionTime };
  });
}

export function statusOf(input: SyncInput, now: StatusInput): PodStatus {
  const { pod, observed, lifecycle } = input;
  const failure = hasStopped(lifecycle) ? endingOf(lifecycle)?.failure : undefined;
  const statuses = (containers: Container[] | undefined, of = containerStatus): ContainerStatus[] | undefined =>
    containers?.length ? containers.map((container) => of(input, now, container)) : undefined;
  const listed = (ips: string[]): PodStatus["podIPs"] => (ips.length > 0 ? ips.map((ip) => ({ ip })) : undefined);
  const podIPs =
    listed(podIpsOf(pod, observed, now.hostIps)) ??
    now.earlier.findLast(({ podIPs }) => endingOf(lifecycle) && podIPs)?.podIPs;
  const status: PodStatus = {
    phase: phaseOf(input),
    message: endingOf(lifecycle) ? undefined : input.pulls?.message,
    ...(failure && { reason: failure.reason, message: failure.message }),
    observedGeneration: now.generation,
    startTime: now.startTime,
    qosClass: now.earlier[0]?.qosClass ?? qosOf(pod),
    hostIP: now.hostIps[0],
    hostIPs: listed(now.hostIps),
    podIP: podIPs?.[0]?.ip,
    podIPs,
    initContainerStatuses: statuses(pod.spec.initContainers, initStatus),
    containerStatuses: statuses(pod.spec.containers.toSorted((a, b) => (a.name < b.name ? -1 : 1))),
    ephemeralContainerStatuses: statuses(pod.spec.ephemeralContainers),
  };
  return { ...status, conditions: conditionsOf(input, now, status) };
}
