/** All that is known of one pod, and the questions that both the planner and the status ask of it. */

import type { Container, Pod } from "../spec/pod.ts";
import { neverRestarts, podRestartPolicy, restartPolicyOf } from "../spec/restart-policy.ts";
import { isSidecar } from "../spec/traits.ts";
import type { Failure, Lifecycle } from "./lifecycle.ts";
import type { KillReason, Observed, Run } from "./runtime-state.ts";
import { currentSandbox, neverRan, runsOf } from "./runtime-state.ts";
import type { Progress } from "./steps.ts";

/** What the status is to say of pulls, and of an older version that runs meanwhile. */
export interface PullNotes {
  message: string | undefined;
  waiting(container: Container): { reason: string; message: string | undefined } | undefined;
}

/** What the planner asks of a `PodResource`. */
interface PlannedResource {
  readonly name: string;
  readonly ready?: boolean;
  readonly dueAtMs?: number;
  readonly isSandboxOutdated?: boolean;
  asksForRestart?(container: Container, exitCode: number): boolean;
}

export interface SyncInput {
  readonly pod: Pod;
  readonly lifecycle: Lifecycle;
  readonly observed: Observed;
  /** The runtime has been asked since anything of the pod last changed. */
  readonly isFresh: boolean;
  readonly resources: readonly PlannedResource[];
  /** By run id. */
  readonly containersToKill: ReadonlyMap<string, KillReason>;
  readonly progress: Progress;
  readonly pulls?: PullNotes;
  /** A container of a pod that may not restart has been, or may have been, started. This is stored first. */
  readonly mayHaveRun: boolean;
  /** What its stored spec asks for that this version cannot honour. */
  readonly refusal: Failure | undefined;
  /** How long ago it was admitted. */
  readonly ageMs: number;
  /** Its postStart hook and its startup probe are behind it. */
  hasStarted(run: Run): boolean;
}

export type Role = "init" | "sidecar" | "main" | "ephemeral";

export function roleOf({ spec }: Pod, container: Container): Role {
  if (spec.initContainers?.includes(container)) return isSidecar(container) ? "sidecar" : "init";
  return spec.containers.includes(container) ? "main" : "ephemeral";
}

export function imageChanged(container: Container, run: Run): boolean {
  return run.specImage !== undefined && run.specImage !== container.image;
}

export function runsOnce(pod: Pod, container: Container): boolean {
  const role = roleOf(pod, container);
  return role === "ephemeral" || neverRestarts(pod, container);
}

/** Whether a run that has exited is to be followed by another. */
export function restarts({ pod, containersToKill, resources }: SyncInput, container: Container, run: Run): boolean {
  const role = roleOf(pod, container);
  if (role === "sidecar" || role === "ephemeral") return role === "sidecar";
  if (containersToKill.has(run.id) && imageChanged(container, run)) return true;
  if (resources.some((each) => each.asksForRestart?.(container, run.exitCode)))
    return role === "main" || run.exitCode !== 0;
  const policy = restartPolicyOf(pod, container);
  if (policy === "Never") return false;
  return run.exitCode !== 0 || containersToKill.has(run.id) || (role === "main" && policy === "Always");
}

/** Whether limpet stopped a run so as to start it again, so that its exit with 0 does not make the pod succeed. */
export function isCutShort(
  { pod, containersToKill }: Pick<SyncInput, "pod" | "containersToKill">,
  runId: string,
): boolean {
  const reason = containersToKill.get(runId);
  return reason !== undefined && (reason.neverSucceeds || podRestartPolicy(pod) === "OnFailure");
}

/**
 * For an agent's first observation of a pod. A container that always restarts succeeds only by exiting when its pod is deleted.
 * One that is found exited in a dead sandbox went down with the device, whether or not that could be stored.
 */
export function endedWithDevice(pod: Pod, observed: Observed): Run[] {
  if (podRestartPolicy(pod) !== "Always" || currentSandbox(observed)) return [];
  const lastRuns = pod.spec.containers.flatMap(({ name }) => runsOf(observed, name)[0] ?? []);
  return lastRuns.filter(({ state, exitCode }) => state === "exited" && exitCode === 0);
}

const STEADY_RUN_MS = 600_000;

/** The short runs before this one that count against it. A long run or a new image wipes the slate. */
export function crashesBefore(container: Container, run: Run): number {
  const steady = run.startedAtMs > 0 && run.finishedAtMs - run.startedAtMs >= STEADY_RUN_MS;
  return steady || imageChanged(container, run) ? 0 : run.crashes;
}

/** The first restart is immediate, as is one in a new sandbox. Later ones wait 10 s, doubling up to 5 min. */
export function restartDelayMs(observed: Observed, container: Container, run: Run): number {
  const crashes = run.sandboxId === currentSandbox(observed)?.id ? crashesBefore(container, run) : 0;
  return crashes === 0 ? 0 : Math.min(300_000, 10_000 * 2 ** (crashes - 1));
}

/** The init containers that are still to be got through in the newest sandbox, in order. */
export function pendingInit(input: SyncInput): Container[] {
  const { pod, observed } = input;
  const inits = pod.spec.initContainers ?? [];
  const here = ({ name }: Container): Run | undefined =>
    runsOf(observed, name).find((run) => run.sandboxId === observed.sandboxes[0]?.id);
  if (pod.spec.containers.some(here)) return [];
  const reached = inits.findLastIndex(here);
  const container = inits[reached];
  const run = container && here(container);
  if (!container || !run) return inits;
  const passed = isSidecar(container)
    ? run.state === "running" && input.hasStarted(run)
    : run.state === "exited" && run.exitCode === 0;
  return inits.slice(passed ? reached + 1 : reached);
}

/** Whether nothing is left to run, by its restart policies. */
export function hasRunItsCourse(input: SyncInput): boolean {
  const { pod, observed } = input;
  const last = ({ name }: Container): Run | undefined => runsOf(observed, name)[0];
  // Its containers may not run twice, and a new sandbox would start from the first of them.
  const hasBegun = input.mayHaveRun || observed.runs.some((run) => !neverRan(run));
  if (hasBegun && !currentSandbox(observed) && podRestartPolicy(pod) === "Never") return true;
  for (const container of pod.spec.initContainers ?? []) {
    const run = last(container);
    if (run?.state === "exited" && run.exitCode !== 0 && !restarts(input, container, run)) return true;
  }
  return pod.spec.containers.every((container) => {
    const run = last(container);
    return run?.state === "exited" && !restarts(input, container, run);
  });
}
