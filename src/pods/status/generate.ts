/** A pod's status, as the kubelet would put it. */
import { formatTime } from "../../values/time.ts";
import { startKey } from "../plan/planner.ts";
import {
  currentSandbox,
  pendingInit,
  type Run,
  restartDelayMs,
  restarts,
  roleOf,
  runsOf,
  type Situation,
} from "../plan/sync-input.ts";
import type { Container } from "../spec/pod.ts";
import type { ContainerStateStatus, ContainerStatus, PodCondition, PodStatus } from "../spec/pod-status.ts";
import { qosOf } from "../spec/resources.ts";
import { isSidecar } from "../spec/traits.ts";

/** Why the node, and not its own containers, ended a pod. */
export interface Failure {
  reason: string;
  message: string;
}

export interface Circumstances {
  runtimeName: string;
  hostIps: string[];
  startTime: string;
  nowMs: number;
  failure: Failure | undefined;
  /** Nothing of it runs any more, and nothing will. */
  stopped: boolean;
  /** What the API server holds, then what was last worked out here. */
  earlier: PodStatus[];
  isReady(run: Run): boolean;
}

export const LOST_REASON = "ContainerStatusUnknown";
export const LOST_EXIT_CODE = 137;

function stateOf(run: Run, runtimeName: string): ContainerStateStatus {
  const time = (ms: number): string | null => (ms > 0 ? formatTime(ms) : null);
  if (run.state === "running") return { running: { startedAt: time(run.startedAtMs) } };
  if (run.state !== "exited") return { waiting: { reason: LOST_REASON } };
  const { exitCode, reason, message } = run;
  const times = { startedAt: time(run.startedAtMs), finishedAt: time(run.finishedAtMs) };
  const containerID = `${runtimeName}://${run.id}`;
  return {
    terminated: { exitCode, reason: reason || undefined, message: message || undefined, containerID, ...times },
  };
}

/** Why a container that has exited, or has never run, is not running. */
export function waitingOf(situation: Situation, container: Container): ContainerStateStatus["waiting"] {
  const { pod, observed, ending, setbacks, condemned } = situation;
  const [run] = runsOf(observed, container.name);
  if (run && (run.state !== "exited" || ending)) return undefined;
  const setback = setbacks.get(startKey(container.name));
  const again = run && restarts(situation, container, run);
  const seconds = again ? restartDelayMs(observed, container, run) / 1000 : 0;
  // A program that cannot be started leaves a run that has exited, and is from then on a crash like any other.
  const crashed = setback?.reason === "RunContainerError" && run && (!again || seconds > 0);
  if (setback && !crashed) return { reason: setback.reason, message: setback.message };
  if (!run) return { reason: pod.spec.initContainers?.length ? "PodInitializing" : "ContainerCreating" };
  // Once told of an exit that the restart policy makes final, the API server refuses any status that shows a new run.
  if (seconds === 0) return again && condemned.has(run.id) ? { reason: "ContainerCreating" } : undefined;
  const { name, namespace, uid } = pod.metadata;
  const delay = seconds < 60 ? `${seconds}s` : `${Math.floor(seconds / 60)}m${seconds % 60}s`;
  const message = `back-off ${delay} restarting failed container=${container.name} pod=${name}_${namespace}(${uid})`;
  return { reason: "CrashLoopBackOff", message };
}

function containerStatus(situation: Situation, now: Circumstances, container: Container): ContainerStatus {
  const [run, before] = runsOf(situation.observed, container.name);
  const waiting = waitingOf(situation, container);
  const role = roleOf(situation.pod, container);
  const started = run?.state === "running" && situation.hasStarted(run);
  const completed = run?.state === "exited" && run.exitCode === 0;
  const last = waiting ? run : before;
  let state = run && !waiting ? stateOf(run, now.runtimeName) : { waiting };
  if (!run && situation.ending && now.stopped && pendingInit(situation).length === 0) {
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
    lastState: last?.state === "exited" ? stateOf(last, now.runtimeName) : {},
  };
}

/**
 * An init container runs again in a new sandbox, but under OnFailure the API server refuses any status in which one that
 * succeeded is no longer terminated. So it is shown as it was until it ends again.
 */
function initStatus(situation: Situation, now: Circumstances, container: Container): ContainerStatus {
  const status = containerStatus(situation, now, container);
  if (situation.pod.spec.restartPolicy !== "OnFailure" || isSidecar(container) || status.state.terminated)
    return status;
  const held = now.earlier[0]?.initContainerStatuses?.find(({ name }) => name === container.name);
  if (held?.state.terminated?.exitCode !== 0) return status;
  // Once it has been shown to fail, any state may follow.
  return status.lastState.terminated?.exitCode ? { ...status, state: status.lastState, lastState: {} } : held;
}

function phaseOf({ pod, observed }: Situation, { stopped, failure }: Circumstances): string {
  const runs = pod.spec.containers.map(({ name }) => runsOf(observed, name)[0]);
  if (!stopped) return runs.every(Boolean) ? "Running" : "Pending";
  return !failure && runs.every((run) => run?.exitCode === 0) ? "Succeeded" : "Failed";
}

type Verdict = Omit<PodCondition, "type">;

const HOLDS: Verdict = { status: "True" };

function unless(reason: string, what: string, names: string[]): Verdict {
  return names.length === 0 ? HOLDS : { status: "False", reason, message: `${what}: [${names.join(" ")}]` };
}

function gatesOf({ pod }: Situation, conditions: PodCondition[]): Verdict {
  const unmet = (pod.spec.readinessGates ?? []).flatMap(({ conditionType: type }) => {
    const status = conditions.find((condition) => condition.type === type)?.status;
    if (status === undefined) return `corresponding condition of pod readiness gate "${type}" does not exist.`;
    return status === "True" ? [] : `the status of pod readiness gate "${type}" is not "True", but ${status}`;
  });
  return unmet.length === 0 ? HOLDS : { status: "False", reason: "ReadinessGatesNotReady", message: unmet.join(", ") };
}

function conditionsOf(situation: Situation, now: Circumstances, status: PodStatus): PodCondition[] {
  const { pod, observed } = situation;
  const statuses = [...(status.initContainerStatuses ?? []), ...(status.containerStatuses ?? [])];
  const serving = [...(pod.spec.initContainers ?? []).filter(isSidecar), ...pod.spec.containers];
  const unready = serving.map(({ name }) => name).filter((name) => !statuses.find((it) => it.name === name)?.ready);
  const everRan = pod.spec.containers.some(({ name }) => runsOf(observed, name).length > 0);
  const incomplete = everRan ? [] : pendingInit(situation).map(({ name }) => name);
  const succeeded = status.phase === "Succeeded";
  const containersReady: Verdict = now.stopped
    ? { status: "False", reason: succeeded ? "PodCompleted" : "PodFailed" }
    : unless("ContainersNotReady", "containers with unready status", unready);
  const verdicts: Record<string, Verdict> = {
    PodReadyToStartContainers: { status: currentSandbox(observed) && !now.stopped ? "True" : "False" },
    Initialized: succeeded
      ? { ...HOLDS, reason: "PodCompleted" }
      : unless("ContainersNotInitialized", "containers with incomplete status", incomplete),
    Ready: containersReady === HOLDS ? gatesOf(situation, now.earlier[0]?.conditions ?? []) : containersReady,
    ContainersReady: containersReady,
    PodScheduled: HOLDS,
  };
  if (now.failure?.reason === "Evicted" && now.failure.message.startsWith(NODE_LOW)) {
    verdicts.DisruptionTarget = { ...HOLDS, reason: "TerminationByKubelet", message: now.failure.message };
  }
  const earlier = now.earlier.flatMap(({ conditions = [] }) => conditions);
  return Object.entries(verdicts).map(([type, verdict]) => {
    const same = earlier.find((condition) => condition.type === type && condition.status === verdict.status);
    return { type, ...verdict, lastTransitionTime: same?.lastTransitionTime ?? formatTime(now.nowMs) };
  });
}

/** Begins the message of an eviction that is the node's doing, as against a pod's passing its own limit. */
export const NODE_LOW = "The node was low on resource: ";

export function podIpsOf({ pod, observed }: Situation, hostIps: string[]): string[] {
  return pod.spec.hostNetwork ? hostIps : (currentSandbox(observed)?.ips ?? []);
}

export function statusOf(situation: Situation, now: Circumstances): PodStatus {
  const { pod } = situation;
  const statuses = (containers: Container[] | undefined, of = containerStatus): ContainerStatus[] | undefined =>
    containers?.length ? containers.map((container) => of(situation, now, container)) : undefined;
  const listed = (ips: string[]): PodStatus["podIPs"] => (ips.length > 0 ? ips.map((ip) => ({ ip })) : undefined);
  const podIPs =
    listed(podIpsOf(situation, now.hostIps)) ??
    now.earlier.findLast(({ podIPs }) => situation.ending && podIPs)?.podIPs;
  const status: PodStatus = {
    phase: phaseOf(situation, now),
    ...(now.stopped ? now.failure : undefined),
    observedGeneration: pod.metadata.generation,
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
  return { ...status, conditions: conditionsOf(situation, now, status) };
}

/** The strategic merge patch that brings the server's copy into line, leaving other writers' conditions alone. */
export function statusPatch(held: PodStatus, wanted: PodStatus): Record<string, unknown> | undefined {
  const { conditions = [], ...fields } = wanted;
  const patch: Record<string, unknown> = {};
  const before: Record<string, unknown> = held;
  for (const [name, value] of Object.entries(fields)) {
    if (Bun.deepEquals(before[name], value)) continue;
    // These two lists would be merged, and keep an address that is gone.
    const merged = (name === "podIPs" || name === "hostIPs") && Array.isArray(value);
    patch[name] = merged ? [...value, { $patch: "replace" }] : (value ?? null);
  }
  const changed = conditions.filter((condition) => !held.conditions?.some((it) => Bun.deepEquals(it, condition)));
  if (changed.length > 0) {
    patch.conditions = changed.map((it) => ({ ...it, reason: it.reason ?? null, message: it.message ?? null }));
  }
  // An API server before 1.34 drops observedGeneration, which alone is then no reason to write.
  return Object.keys(patch).some((name) => name !== "observedGeneration" || held.observedGeneration)
    ? patch
    : undefined;
}
