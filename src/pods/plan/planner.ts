/** Decides a pod's next state and steps. Pure: the worker runs the steps, looks again, and asks again. */

import { isSidecar } from "../spec/traits.ts";
import type { Ending, Grace, Lifecycle } from "./lifecycle.ts";
import { isEvicted, request } from "./lifecycle.ts";
import type { Timed } from "./running.ts";
import { keepRunning } from "./running.ts";
import type { KillReason, Run } from "./runtime-state.ts";
import { isAlive } from "./runtime-state.ts";
import type { Step } from "./steps.ts";
import { isStart, keyOf, notDone } from "./steps.ts";
import type { SyncInput } from "./sync-input.ts";
import { hasRunItsCourse } from "./sync-input.ts";

export interface Plan {
  lifecycle: Lifecycle;
  /** They may all run at once. */
  steps: Step[];
  /** The keys of the steps in flight that are no longer wanted. */
  cancel: string[];
  /** When something falls due, though there is no news. */
  wakeAtMs: number;
}

/** The date may be stepped, so a deadline by it is checked at least this often. */
const DATE_CHECK_MS = 30_000;
/** An evicted pod that has not stopped by now gives up its files all the same. */
const EVICTION_OVERDUE_MS = 10_000;
const DEADLINE = {
  reason: "DeadlineExceeded",
  message: "Pod was active on the node longer than the specified deadline",
};

function timeLeftMs({ pod, ageMs }: SyncInput): number {
  return 1000 * (pod.spec.activeDeadlineSeconds ?? Infinity) - ageMs;
}

/** Ordinary containers stop together, then sidecars from the last to the first, then the sandboxes. */
function windDown({ pod, observed, progress }: SyncInput, grace: Grace, reason?: KillReason): Step[] {
  const alive = observed.runs.filter(isAlive);
  if (alive.length === 0)
    return notDone(
      progress,
      observed.sandboxes.map(({ id }) => ({ kind: "stop-sandbox", id })),
    );
  const sidecars = (pod.spec.initContainers ?? []).filter(isSidecar).map(({ name }) => name);
  const turn = (run: Run): number => (sidecars.includes(run.name) ? sidecars.indexOf(run.name) : sidecars.length);
  const now = Math.max(...alive.map(turn));
  return alive
    .filter((run) => turn(run) === now)
    .map((run) => ({ kind: "stop", run, reason, killAtMs: grace.deadlineMs }));
}

/** The network plugin may be failing, and on a full disk the runtime cannot even record a container's exit. */
function freeOverdue({ observed }: SyncInput, ending: Ending): Timed[] {
  if (!isEvicted(ending)) return [];
  const removals = observed.runs.flatMap((run): Step[] => (run.state === "exited" ? [{ kind: "remove", run }] : []));
  const steps: Step[] = [{ kind: "tear-down-volumes" }, { kind: "remove-logs" }, ...removals];
  return steps.map((step) => ({ ...step, atMs: ending.sinceMs + EVICTION_OVERDUE_MS }));
}

const RELEASE: Step[] = [{ kind: "tear-down-volumes" }, { kind: "remove-cgroup" }];

/** Containers go first, then sandboxes, then files. */
function clear({ observed, progress }: SyncInput, { keep }: Ending): Step[] {
  if (keep === "containers") return [];
  const stages: Step[][] = [
    observed.runs.map((run) => ({ kind: "remove", run })),
    observed.sandboxes.map(({ id }) => ({ kind: "remove-sandbox", id })),
    [{ kind: "remove-logs" }],
    keep === "nothing" ? [{ kind: "remove-files" }] : [],
  ];
  return stages.map((steps) => notDone(progress, steps)).find((steps) => steps.length > 0) ?? [];
}

/** One move that follows from what has been observed and done, or the same state if none does. */
function advance(input: SyncInput, nowMs: number): Lifecycle {
  const { lifecycle, progress, pod } = input;
  const busy = [...progress.busy.values()];
  switch (lifecycle.state) {
    case "running": {
      if (hasRunItsCourse(input)) return request(lifecycle, { type: "terminate" }, nowMs);
      const graceSeconds = pod.spec.terminationGracePeriodSeconds;
      return timeLeftMs(input) > 0
        ? lifecycle
        : request(lifecycle, { type: "terminate", failure: DEADLINE, graceSeconds }, nowMs);
    }
    case "terminating": {
      const isOver = windDown(input, lifecycle).length === 0 && !busy.some(isStart);
      return isOver ? { ...lifecycle, state: "stopped" } : lifecycle;
    }
    case "stopped":
      return notDone(progress, RELEASE).length === 0 ? { ...lifecycle, state: "terminated" } : lifecycle;
    case "terminated": {
      const isGone = lifecycle.keep === "nothing" && clear(input, lifecycle).length === 0 && busy.length === 0;
      return isGone ? { state: "removed" } : lifecycle;
    }
    default:
      return lifecycle;
  }
}

function wanted(input: SyncInput): Timed[] {
  const { lifecycle, progress, volumes } = input;
  const busy = [...progress.busy.values()];
  // Volumes are kept fresh even while the runtime is away.
  const setUp: Timed[] = lifecycle.state === "running" ? [{ kind: "set-up-volumes", atMs: volumes.dueAtMs }] : [];
  // A sandbox that is being made is listed as a dead one.
  if (!input.isFresh || progress.busy.has("start-sandbox")) return setUp;
  if (lifecycle.state === "running") return [...setUp, ...keepRunning(input)];
  // What a start in flight makes would be missed by a wind-down that began before it was over.
  if (busy.some(isStart)) return [];
  switch (lifecycle.state) {
    case "suspended":
      return windDown(input, lifecycle, { message: "The node is shutting down" });
    case "terminating":
      return [...windDown(input, lifecycle), ...freeOverdue(input, lifecycle)];
    case "stopped":
      return RELEASE;
    case "terminated":
      return clear(input, lifecycle);
    default:
      return [];
  }
}

function isUnwanted(step: Step, lifecycle: Lifecycle): boolean {
  if (!("deadlineMs" in lifecycle)) return false;
  // It is planned again, with the nearer deadline.
  if (step.kind === "stop") return (lifecycle.deadlineMs ?? Infinity) < (step.killAtMs ?? Infinity);
  return isStart(step) || step.kind === "set-up-volumes";
}

/** Starts run one at a time and in order, as pods rely on. */
function mustWait(step: Step, others: Step[]): boolean {
  if (step.kind === "tear-down-volumes") return others.some(({ kind }) => kind === "set-up-volumes");
  return (isStart(step) || step.kind === "remove") && others.some(isStart);
}

export function plan(input: SyncInput, nowMs: number): Plan {
  const { lifecycle, progress } = input;
  const next = input.isFresh ? advance(input, nowMs) : lifecycle;
  if (next !== lifecycle) return plan({ ...input, lifecycle: next }, nowMs);
  const hasDeadline = lifecycle.state === "running" && input.isFresh && Number.isFinite(timeLeftMs(input));
  let wakeAtMs = hasDeadline ? nowMs + Math.min(DATE_CHECK_MS, timeLeftMs(input)) : Infinity;
  const steps: Step[] = [];
  for (const { atMs = 0, ...step } of wanted(input)) {
    const key = keyOf(step);
    if (progress.busy.has(key) || progress.done.has(key) || mustWait(step, [...progress.busy.values(), ...steps]))
      continue;
    const dueMs = Math.max(atMs, progress.retries.get(key)?.retryAtMs ?? 0);
    if (dueMs > nowMs) wakeAtMs = Math.min(wakeAtMs, dueMs);
    else steps.push(step);
  }
  const cancel = [...progress.busy].filter(([, step]) => isUnwanted(step, lifecycle)).map(([key]) => key);
  return { lifecycle, steps, cancel, wakeAtMs };
}
