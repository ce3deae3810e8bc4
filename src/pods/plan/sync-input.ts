/** All that is known of one pod, and the questions that both the planner and the status ask of it. */
import type { ContainerState } from "../../cri/messages.ts";
import type { Container, Pod } from "../spec/pod.ts";
import { isSidecar } from "../spec/traits.ts";

export interface Sandbox {
  id: string;
  attempt: number;
  ready: boolean;
  ips: string[];
}

/** One run of a container. */
export interface Run {
  id: string;
  name: string;
  /** Orders a container's runs, as the device's clock cannot. It is also the restart count. */
  attempt: number;
  sandboxId: string;
  state: ContainerState;
  /** By the device's clock, and 0 for what has not happened. */
  startedAtMs: number;
  finishedAtMs: number;
  /** When it started or, once it has, exited, in monotonic time. */
  sinceMs: number;
  exitCode: number;
  reason: string;
  message: string;
  image: string;
  imageRef: string;
  /** The spec's image when it was made. Unknown for a run that another agent made. */
  specImage: string | undefined;
  /** How many short runs came straight before it. */
  crashes: number;
  graceSeconds: number | undefined;
  logPath: string;
  /** The runtime no longer has it. It is remembered so that it is not taken for a container that never ran. */
  lost: boolean;
}

/** What the runtime has of a pod, newest first. */
export interface Observed {
  sandboxes: Sandbox[];
  runs: Run[];
}

/** A step that failed: what to show, and when to try again. */
export interface Setback {
  reason: string;
  message: string;
  count: number;
  retryAtMs: number;
}

/** Why a run must stop though its pod goes on. */
export interface Sentence {
  message: string;
  graceSeconds?: number | undefined;
}

export interface Situation {
  readonly pod: Pod;
  readonly observed: Observed;
  /** It was deleted, evicted or has finished: nothing more starts. */
  readonly ending: boolean;
  readonly volumesReady: boolean;
  /** By run id. */
  readonly condemned: ReadonlyMap<string, Sentence>;
  /** The sandboxes whose network has been given back, which a dead one's still must be. */
  readonly released: ReadonlySet<string>;
  /** By step key. */
  readonly setbacks: ReadonlyMap<string, Setback>;
  /** Its postStart hook and its startup probe are behind it. */
  hasStarted(run: Run): boolean;
}

export type Role = "init" | "sidecar" | "main" | "ephemeral";

export function roleOf({ spec }: Pod, container: Container): Role {
  if (spec.initContainers?.includes(container)) return isSidecar(container) ? "sidecar" : "init";
  return spec.containers.includes(container) ? "main" : "ephemeral";
}

export function currentSandbox({ sandboxes }: Observed): Sandbox | undefined {
  return sandboxes[0]?.ready ? sandboxes[0] : undefined;
}

export function isAlive(run: Run): boolean {
  return run.state === "running" || run.state === "unknown";
}

/** It was made but its program never ran, for no fault of its own: the agent or the device stopped midway. */
export function neverRan(run: Run): boolean {
  if (run.state === "created") return true;
  const interrupted = run.reason === "Unknown" || /context canceled/.test(run.message);
  return run.state === "exited" && run.startedAtMs === 0 && interrupted;
}

export function runsOf({ runs }: Observed, name: string): Run[] {
  return runs.filter((run) => run.name === name && !neverRan(run));
}

export function imageChanged(container: Container, run: Run): boolean {
  return run.specImage !== undefined && run.specImage !== container.image;
}

/** Whether a run that has exited is to be followed by another. */
export function restarts({ pod, condemned }: Situation, container: Container, run: Run): boolean {
  const role = roleOf(pod, container);
  if (role === "sidecar" || role === "ephemeral") return role === "sidecar";
  if (condemned.has(run.id) && imageChanged(container, run)) return true;
  if (pod.spec.restartPolicy === "Never") return false;
  return run.exitCode !== 0 || condemned.has(run.id) || (role === "main" && pod.spec.restartPolicy === "Always");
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
export function pendingInit(situation: Situation): Container[] {
  const { pod, observed } = situation;
  const inits = pod.spec.initContainers ?? [];
  const here = ({ name }: Container): Run | undefined =>
    runsOf(observed, name).find((run) => run.sandboxId === observed.sandboxes[0]?.id);
  if (pod.spec.containers.some(here)) return [];
  const reached = inits.findLastIndex(here);
  const container = inits[reached];
  const run = container && here(container);
  if (!container || !run) return inits;
  const passed = isSidecar(container)
    ? run.state === "running" && situation.hasStarted(run)
    : run.state === "exited" && run.exitCode === 0;
  return inits.slice(passed ? reached + 1 : reached);
}

/** Whether nothing is left to run, by the pod's own restart policy. */
export function hasRunItsCourse(situation: Situation): boolean {
  const { pod, observed } = situation;
  const last = ({ name }: Container): Run | undefined => runsOf(observed, name)[0];
  if (pod.spec.restartPolicy === "Never") {
    // Its containers may not run twice, and a new sandbox would start from the first of them.
    if (!currentSandbox(observed) && observed.runs.some((run) => !neverRan(run))) return true;
    const inits = (pod.spec.initContainers ?? []).filter((each) => !isSidecar(each)).map(last);
    if (inits.some((run) => run?.state === "exited" && run.exitCode !== 0)) return true;
  }
  return pod.spec.containers.every((container) => {
    const run = last(container);
    return run?.state === "exited" && !restarts(situation, container, run);
  });
}
