/** Decides a pod's next state and steps. Pure: the worker runs the steps, observes again, and asks again. */

import type { Container } from "../spec/pod.ts";
import { podRestartPolicy } from "../spec/restart-policy.ts";
import { containerNamed, isSidecar } from "../spec/traits.ts";
import type { Ending, Failure, Grace, Lifecycle } from "./lifecycle.ts";
import { isEvicted, request, SHUTDOWN } from "./lifecycle.ts";
import type { Timed } from "./running.ts";
import { keepRunning } from "./running.ts";
import type { KillReason, Run } from "./runtime-state.ts";
import { currentSandbox, isAlive, runsOf, SHUTDOWN_KILL } from "./runtime-state.ts";
import type { RetryState, Step } from "./steps.ts";
import { awaited, isStart, keyOf, notDone, setUpKey } from "./steps.ts";
import type { SyncInput } from "./sync-input.ts";
import { hasRunItsCourse } from "./sync-input.ts";

export interface Plan {
  lifecycle: Lifecycle;
  /** They may all run at once. */
  steps: Step[];
  /** The keys of the steps in flight that are no longer wanted. */
  cancel: string[];
  /** The steps that the pod needs, and that keep failing. */
  stuck: RetryState[];
  /** When something falls due, though nothing changes. */
  wakeAtMs: number;
}

/** The date may be stepped, so a deadline by it is checked at least this often. */
const DATE_CHECK_MS = 30_000;
/** An evicted pod that has not stopped by now gives up its files all the same. */
const EVICTION_OVERDUE_MS = 10_000;
const TEAR_DOWN_VOLUMES: Step = { kind: "tear-down", resource: "volumes" };
const DEADLINE = {
  reason: "DeadlineExceeded",
  message: "Pod was active on the node longer than the specified deadline",
};

function timeLeftMs({ pod, ageMs }: SyncInput): number {
  return 1000 * (pod.spec.activeDeadlineSeconds ?? Infinity) - ageMs;
}

function stopSandboxes({ observed, progress }: SyncInput): Step[] {
  return notDone(
    progress,
    observed.sandboxes.map(({ id }) => ({ kind: "stop-sandbox", id })),
  );
}

/**
 * All preStop hooks start at once. Ordinary containers stop together, then sidecars from the last, then sandboxes. Once
 * the grace period is over, no container waits for its turn.
 */
function windDown(input: SyncInput, { sinceMs, deadlineMs }: Grace, reason?: KillReason): Timed[] {
  const { pod, observed, progress } = input;
  const alive = observed.runs.filter(isAlive);
  if (alive.length === 0) return stopSandboxes(input);
  const sidecars = (pod.spec.initContainers ?? []).filter(isSidecar).map(({ name }) => name);
  const turn = (run: Run): number => (sidecars.includes(run.name) ? sidecars.indexOf(run.name) : sidecars.length);
  const now = Math.max(...alive.map(turn));
  return alive.flatMap((run): Timed[] => {
    const killAtMs = deadlineMs ?? sinceMs + 1000 * (run.graceSeconds ?? pod.spec.terminationGracePeriodSeconds);
    const hook: Step = { kind: "pre-stop", run, reason, killAtMs };
    if (progress.busy.has(keyOf(hook))) return [hook];
    if (turn(run) === now) return [{ ...hook, kind: "stop" }];
    const late: Timed = { ...hook, kind: "stop", atMs: killAtMs };
    return containerNamed(pod, run.name)?.lifecycle?.preStop ? [hook, late] : [late];
  });
}

/**
 * A shutdown is stored before any container gets SIGTERM. If it cannot be, they are killed, so that none exits with 0.
 * A pod that always restarts runs again however it exits, so a full or hung disk does not cost it its clean stop.
 */
function shutDown(input: SyncInput, grace: Grace, reason?: KillReason): Timed[] {
  const { pod, observed, progress } = input;
  const alive = observed.runs.filter(isAlive);
  const store: Step = { kind: "store-shutdown", runIds: reason ? alive.map(({ id }) => id) : [] };
  if (podRestartPolicy(pod) === "Always" || alive.length === 0 || progress.done.has(keyOf(store)))
    return windDown(input, grace, reason);
  const killAtMs = grace.deadlineMs;
  const kills = alive.map((run): Step => ({ kind: "stop", run, reason, killAtMs, force: true }));
  if (progress.retries.has(keyOf(store))) return kills;
  return [store, ...kills.map((kill) => ({ ...kill, atMs: killAtMs ?? Infinity }))];
}

/** The network plugin may be failing, and on a full disk the runtime cannot even record a container's exit. */
function freeOverdue({ observed }: SyncInput, ending: Ending): Timed[] {
  if (!isEvicted(ending)) return [];
  const removals = observed.runs.flatMap((run): Step[] => (run.state === "exited" ? [{ kind: "remove", run }] : []));
  const steps: Step[] = [TEAR_DOWN_VOLUMES, { kind: "remove-logs" }, ...removals];
  return steps.map((step) => ({ ...step, atMs: ending.sinceMs + EVICTION_OVERDUE_MS }));
}

function tearDowns({ resources }: SyncInput): Step[] {
  return resources.map(({ name }) => ({ kind: "tear-down", resource: name }));
}

/** A volume that cannot be unmounted holds its pod back, as its data may be in use. No other resource does. */
function hasReleased(input: SyncInput): boolean {
  const { progress } = input;
  return awaited(progress, tearDowns(input)).length + notDone(progress, [TEAR_DOWN_VOLUMES]).length === 0;
}

/** Sandboxes are stopped, then containers go, then sandboxes, then files. What is stuck holds back no later stage. */
function clear(input: SyncInput, { keep }: Ending): Step[] {
  const { observed, progress } = input;
  // On a full disk the entry may not say that the pod has ended, and then only its containers show that.
  const stages: Step[][] = [keep === "nothing" ? [{ kind: "remove-checkpoint" }] : [], stopSandboxes(input)];
  if (keep !== "containers") {
    stages.push(
      observed.runs.map((run) => ({ kind: "remove", run })),
      observed.sandboxes.map(({ id }) => ({ kind: "remove-sandbox", id })),
      [{ kind: "remove-logs" }],
    );
  }
  if (keep === "nothing") stages.push([{ kind: "remove-files" }]);
  const current = stages.findIndex((steps) => awaited(progress, steps).length > 0);
  return notDone(progress, stages.slice(0, current < 0 ? undefined : current + 1).flat());
}

/** Why the node must end a running pod. One that it cannot honour is left alone for as long as it needs no start. */
function failureOf(input: SyncInput): Failure | undefined {
  const { pod, observed, refusal } = input;
  if (timeLeftMs(input) <= 0) return DEADLINE;
  if (!refusal) return undefined;
  const lasting = [...(pod.spec.initContainers ?? []).filter(isSidecar), ...pod.spec.containers];
  const runs = ({ name }: Container): boolean => runsOf(observed, name)[0]?.state === "running";
  return currentSandbox(observed) && lasting.every(runs) ? undefined : refusal;
}

/** One move that follows from what has been observed and done, or the same state if none does. */
function advance(input: SyncInput, nowMs: number): Lifecycle {
  const { lifecycle, progress, pod } = input;
  const busy = [...progress.busy.values()];
  switch (lifecycle.state) {
    case "running": {
      if (hasRunItsCourse(input)) return request(lifecycle, { type: "terminate" }, nowMs);
      const [failure, graceSeconds] = [failureOf(input), pod.spec.terminationGracePeriodSeconds];
      return failure ? request(lifecycle, { type: "terminate", failure, graceSeconds }, nowMs) : lifecycle;
    }
    case "terminating": {
      const isActive = input.observed.runs.some(isAlive) || busy.some(isStart);
      return isActive || awaited(progress, stopSandboxes(input)).length > 0
        ? lifecycle
        : { ...lifecycle, state: "stopped" };
    }
    case "stopped":
      return hasReleased(input) ? { ...lifecycle, state: "terminated" } : lifecycle;
    case "terminated":
      return progress.done.has("remove-files") ? { ...lifecycle, state: "leftover" } : lifecycle;
    case "leftover": {
      const left = [...notDone(progress, tearDowns(input)), ...clear(input, lifecycle), ...busy];
      return left.length === 0 ? { state: "removed" } : lifecycle;
    }
    default:
      return lifecycle;
  }
}

function wanted(input: SyncInput): Timed[] {
  const { lifecycle, progress, resources } = input;
  // Resources are kept fresh even while the runtime is away.
  const setUps = (lifecycle.state === "running" ? resources : []).map(
    ({ name, dueAtMs = Infinity }): Timed => ({ kind: "set-up", resource: name, atMs: dueAtMs }),
  );
  // A sandbox that is being made is listed as a dead one.
  if (!input.isFresh || progress.busy.has("start-sandbox")) return setUps;
  if (lifecycle.state === "running") return [...setUps, ...keepRunning(input)];
  // What a start in flight makes would be missed by a wind-down that began before it was over.
  if ([...progress.busy.values()].some(isStart)) return [];
  switch (lifecycle.state) {
    case "suspended":
      return shutDown(input, lifecycle, SHUTDOWN_KILL);
    case "terminating":
      if (lifecycle.failure === SHUTDOWN) return shutDown(input, lifecycle);
      return [...windDown(input, lifecycle), ...freeOverdue(input, lifecycle)];
    case "stopped":
      return tearDowns(input);
    case "terminated":
    case "leftover":
      return [...tearDowns(input), ...clear(input, lifecycle)];
    default:
      return [];
  }
}

function isUnwanted(step: Step, lifecycle: Lifecycle): boolean {
  if (!("deadlineMs" in lifecycle)) return false;
  // It is planned again, with the nearer deadline.
  if (step.kind === "stop" || step.kind === "pre-stop")
    return (lifecycle.deadlineMs ?? Infinity) < (step.killAtMs ?? Infinity);
  return isStart(step) || step.kind === "set-up";
}

/** Starts run one at a time and in order, as pods rely on. */
function mustWait(step: Step, others: Step[]): boolean {
  if (step.kind === "tear-down") return others.some((other) => keyOf(other) === setUpKey(step.resource));
  return (isStart(step) || step.kind === "remove") && others.some(isStart);
}

function stuckOf({ progress }: SyncInput, steps: Timed[]): RetryState[] {
  const retries = steps.flatMap((step) => (step.atMs === Infinity ? [] : (progress.retries.get(keyOf(step)) ?? [])));
  return retries.filter(({ stuck }) => stuck);
}

export function plan(input: SyncInput, nowMs: number): Plan {
  const { lifecycle, progress } = input;
  const next = input.isFresh ? advance(input, nowMs) : lifecycle;
  if (next !== lifecycle) return plan({ ...input, lifecycle: next }, nowMs);
  const hasDeadline = lifecycle.state === "running" && input.isFresh && Number.isFinite(timeLeftMs(input));
  let wakeAtMs = hasDeadline ? nowMs + Math.min(DATE_CHECK_MS, timeLeftMs(input)) : Infinity;
  const steps: Step[] = [];
  const needed = wanted(input);
  for (const { atMs = 0, ...step } of needed) {
    const key = keyOf(step);
    if (progress.busy.has(key) || progress.done.has(key) || mustWait(step, [...progress.busy.values(), ...steps]))
      continue;
    const dueMs = Math.max(atMs, progress.retries.get(key)?.retryAtMs ?? 0);
    if (dueMs > nowMs) wakeAtMs = Math.min(wakeAtMs, dueMs);
    else steps.push(step);
  }
  const cancel = [...progress.busy].filter(([, step]) => isUnwanted(step, lifecycle)).map(([key]) => key);
  return { lifecycle, steps, cancel, stuck: stuckOf(input, [...needed, ...progress.busy.values()]), wakeAtMs };
}
