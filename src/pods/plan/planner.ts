/** Decides what to do next for one pod. Pure: the worker runs the steps, looks again, and asks again. */
import type { Container } from "../spec/pod.ts";
import { allContainers, isSidecar } from "../spec/traits.ts";
import {
  crashesBefore,
  currentSandbox,
  imageChanged,
  isAlive,
  neverRan,
  pendingInit,
  type Run,
  restartDelayMs,
  restarts,
  runsOf,
  type Sandbox,
  type Sentence,
  type Situation,
} from "./sync-input.ts";

export interface Start {
  kind: "start";
  container: Container;
  sandbox: Sandbox;
  attempt: number;
  crashes: number;
  /** A run that was made and not started, to use in place of a new one. */
  createdId: string | undefined;
}

export type Step =
  | Start
  | { kind: "start-sandbox"; attempt: number }
  | { kind: "stop"; run: Run; sentence: Sentence | undefined }
  | { kind: "stop-sandbox"; id: string }
  | { kind: "remove"; run: Run }
  | { kind: "remove-sandbox"; id: string };

export interface Plan {
  /** They may all run at once. */
  steps: Step[];
  /** When a step that is held back falls due. */
  wakeAtMs: number;
}

const RELEASE_TRIES = 3;

const SANDBOX_KEY = "start-sandbox";

export function startKey(containerName: string): string {
  return `start ${containerName}`;
}

/** Names a step among those in flight and among the setbacks. */
export function keyOf(step: Step): string {
  if (step.kind === "start-sandbox") return SANDBOX_KEY;
  if (step.kind === "start") return startKey(step.container.name);
  return `${step.kind} ${"run" in step ? step.run.id : step.id}`;
}

export function isStartKey(key: string): boolean {
  return key.startsWith("start");
}

type Timed = Step & { atMs?: number };

function release({ released }: Situation, sandboxes: Sandbox[]): Step[] {
  return sandboxes.filter(({ id }) => !released.has(id)).map(({ id }) => ({ kind: "stop-sandbox", id }));
}

/** Ordinary containers stop together, then sidecars from the last to the first, then the sandboxes. */
function windDown(situation: Situation): Step[] {
  const { pod, observed } = situation;
  const alive = observed.runs.filter(isAlive);
  if (alive.length === 0) return release(situation, observed.sandboxes);
  const sidecars = (pod.spec.initContainers ?? []).filter(isSidecar).map(({ name }) => name);
  const turn = (run: Run): number => (sidecars.includes(run.name) ? sidecars.indexOf(run.name) : sidecars.length);
  const now = Math.max(...alive.map(turn));
  return alive.filter((run) => turn(run) === now).map((run) => ({ kind: "stop", run, sentence: undefined }));
}

function sentenceFor({ pod, observed, condemned }: Situation, run: Run): Sentence | undefined {
  const container = allContainers(pod).find(({ name }) => name === run.name);
  if (!container || runsOf(observed, run.name)[0] !== run) return { message: `Container ${run.name} is not wanted` };
  if (run.state === "unknown") return { message: `Container ${run.name} is in an unknown state, will be restarted` };
  if (imageChanged(container, run)) return { message: `Container ${run.name} definition changed, will be restarted` };
  return condemned.get(run.id);
}

function startOf(situation: Situation, sandbox: Sandbox, container: Container, again: boolean): Timed[] {
  const { observed } = situation;
  const all = observed.runs.filter(({ name }) => name === container.name);
  const [last] = runsOf(observed, container.name);
  if (all.some(isAlive) || (last && !again && !restarts(situation, container, last))) return [];
  const crashes = last?.sandboxId === sandbox.id ? crashesBefore(container, last) + 1 : 0;
  const step = { kind: "start", container, sandbox, attempt: last ? last.attempt + 1 : 0, crashes } as const;
  const unused = all.find((run) => neverRan(run) && run.attempt >= step.attempt);
  if (!unused) {
    return [
      { ...step, createdId: undefined, atMs: last ? last.sinceMs + restartDelayMs(observed, container, last) : 0 },
    ];
  }
  const usable = unused.state === "created" && unused.sandboxId === sandbox.id && !imageChanged(container, unused);
  // One that has failed to start once is made anew.
  if (usable && !situation.setbacks.has(keyOf({ ...step, createdId: undefined }))) {
    return [{ ...step, attempt: unused.attempt, createdId: unused.id }];
  }
  return [{ kind: "remove", run: unused }];
}

function starts(situation: Situation, sandbox: Sandbox): Timed[] {
  const { pod, observed } = situation;
  const inits = pod.spec.initContainers ?? [];
  const pending = pendingInit(situation);
  const sidecars = inits.slice(0, inits.length - pending.length).filter(isSidecar);
  const next = pending.length > 0 ? pending.slice(0, 1) : pod.spec.containers;
  return [...sidecars, ...next, ...(pod.spec.ephemeralContainers ?? [])].flatMap((container) => {
    // An init container runs once in each sandbox, however its last run ended.
    const again = inits.includes(container) && runsOf(observed, container.name)[0]?.sandboxId !== sandbox.id;
    return startOf(situation, sandbox, container, again);
  });
}

/** A container keeps its last two runs, for its status and `kubectl logs --previous`. */
function tidy({ observed, released }: Situation): Step[] {
  const held = observed.runs.filter((run) => !run.lost);
  const old = held.filter((run) => run.state === "exited" && runsOf(observed, run.name).indexOf(run) >= 2);
  const empty = observed.sandboxes
    .slice(1)
    .filter(({ id }) => released.has(id) && !held.some((run) => run.sandboxId === id));
  return [
    ...old.map((run): Step => ({ kind: "remove", run })),
    ...empty.map(({ id }): Step => ({ kind: "remove-sandbox", id })),
  ];
}

function keepUp(situation: Situation): Timed[] {
  const { observed, volumesReady } = situation;
  const sandbox = currentSandbox(observed);
  const alive = observed.runs.filter(isAlive);
  const stops = alive.flatMap((run): Step[] => {
    if (run.sandboxId !== sandbox?.id) return [{ kind: "stop", run, sentence: { message: "Pod sandbox changed" } }];
    const sentence = sentenceFor(situation, run);
    return sentence ? [{ kind: "stop", run, sentence }] : [];
  });
  const dead = observed.sandboxes.filter((each) => each !== sandbox && !alive.some((run) => run.sandboxId === each.id));
  const releases = release(situation, dead);
  const clearing = [...stops, ...releases, ...tidy(situation)];
  if (!volumesReady) return clearing;
  if (sandbox) return [...clearing, ...starts(situation, sandbox)];
  // A network plugin that cannot give an old address back, offline say, must not keep the pod down.
  // But if it failed the last sandbox too, each try would leave another that cannot be removed.
  const [newest] = observed.sandboxes;
  const failed = newest && !observed.runs.some((run) => run.sandboxId === newest.id) ? newest.id : undefined;
  const awaited = releases.filter(
    (step) => ("id" in step && step.id === failed) || (situation.setbacks.get(keyOf(step))?.count ?? 0) < RELEASE_TRIES,
  );
  if (stops.length + awaited.length > 0) return clearing;
  return [...clearing, { kind: "start-sandbox", attempt: (observed.sandboxes[0]?.attempt ?? -1) + 1 }];
}

/** `busy` holds the keys of the steps in flight. Starts run one at a time and in order, as pods rely on. */
export function plan(situation: Situation, busy: ReadonlySet<string>, nowMs: number): Plan {
  let starting = [...busy].some(isStartKey);
  // What a start in flight makes would be missed by a wind-down that began before it was over.
  // And a sandbox that is being made is listed as a dead one.
  if ((situation.ending && starting) || busy.has(SANDBOX_KEY)) return { steps: [], wakeAtMs: Number.POSITIVE_INFINITY };
  const wanted: Timed[] = situation.ending ? windDown(situation) : keepUp(situation);
  const steps: Step[] = [];
  let wakeAtMs = Number.POSITIVE_INFINITY;
  for (const { atMs = 0, ...step } of wanted) {
    const key = keyOf(step);
    const dueMs = Math.max(atMs, situation.setbacks.get(key)?.retryAtMs ?? 0);
    if (busy.has(key) || (starting && (isStartKey(key) || step.kind === "remove"))) continue;
    if (dueMs > nowMs) wakeAtMs = Math.min(wakeAtMs, dueMs);
    else {
      steps.push(step);
      starting ||= isStartKey(key);
    }
  }
  return { steps, wakeAtMs };
}

/** Whether an ending pod has nothing left that runs or holds an address. */
export function hasStopped(situation: Situation): boolean {
  return situation.ending && windDown(situation).length === 0;
}
