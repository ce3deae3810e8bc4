/** The steps that keep a running pod as its spec asks. */

import type { Container } from "../spec/pod.ts";
import { podRestartPolicy } from "../spec/restart-policy.ts";
import { containerNamed, isSidecar, plannedContainers } from "../spec/traits.ts";
import type { KillReason, Run, Sandbox } from "./runtime-state.ts";
import { currentSandbox, isAlive, neverRan, runsOf } from "./runtime-state.ts";
import type { Start, Step } from "./steps.ts";
import { awaited, keyOf, notDone, targetOf } from "./steps.ts";
import type { SyncInput } from "./sync-input.ts";
import { crashesBefore, imageChanged, pendingInit, restartDelayMs, restarts, runsOnce } from "./sync-input.ts";

/** A step, and when it falls due if not at once. */
export type Timed = Step & { atMs?: number };

const RELEASE_TRIES = 3;
/** About a minute of them, by which time no earlier call to start the same container is still under way. */
const TRIES_OF_A_SINGLE_RUN = 9;

function killReasonOf({ pod, observed, containersToKill }: SyncInput, run: Run): KillReason | undefined {
  const container = containerNamed(pod, run.name);
  if (!container || runsOf(observed, run.name)[0] !== run) return { message: `Container ${run.name} is not wanted` };
  if (run.state === "unknown") return { message: `Container ${run.name} is in an unknown state, will be restarted` };
  if (imageChanged(container, run)) return { message: `Container ${run.name} definition changed, will be restarted` };
  return containersToKill.get(run.id);
}

function startOf(input: SyncInput, sandbox: Sandbox, container: Container, again: boolean): Timed[] {
  const { pod, observed, progress } = input;
  const all = observed.runs.filter(({ name }) => name === container.name);
  const [last] = runsOf(observed, container.name);
  if (all.some(isAlive) || (last && !again && !restarts(input, container, last))) return [];
  const crashes = last?.sandboxId === sandbox.id ? crashesBefore(container, last) + 1 : 0;
  const attempt = last ? last.attempt + 1 : 0;
  const mustStore = podRestartPolicy(pod) === "Never" && !input.mayHaveRun;
  const kind = mustStore ? "create" : "start";
  const step: Start = { kind, container, sandbox, attempt, crashes, createdId: undefined };
  const atMs = last ? last.sinceMs + restartDelayMs(observed, container, last) : 0;
  const unused = all.find((run) => neverRan(run) && run.attempt >= attempt);
  if (!unused) return [{ ...step, atMs }];
  const failures = progress.retries.get(keyOf(step))?.count ?? 0;
  // An agent that was killed may have asked for its start, and the runtime may be at it still. It starts a container
  // only once, so asking again is safe, while making another in its place is not.
  const isKept = runsOnce(pod, container)
    ? failures < TRIES_OF_A_SINGLE_RUN
    : failures === 0 && !imageChanged(container, unused);
  if (isKept && unused.state === "created" && unused.sandboxId === sandbox.id)
    return [
      mustStore ? { kind: "store-start", container } : { ...step, attempt: unused.attempt, createdId: unused.id },
    ];
  // Its attempt is used again, unless the runtime will not remove it and so give up its name.
  const removal: Step[] = [{ kind: "remove", run: unused }];
  return awaited(progress, removal).length > 0 ? removal : [{ ...step, attempt: unused.attempt + 1, atMs }];
}

function starts(input: SyncInput, sandbox: Sandbox): Timed[] {
  const { pod, observed } = input;
  const inits = pod.spec.initContainers ?? [];
  const pending = pendingInit(input);
  const sidecars = inits.slice(0, inits.length - pending.length).filter(isSidecar);
  const next = pending.length > 0 ? pending.slice(0, 1) : pod.spec.containers;
  return [...sidecars, ...next, ...(pod.spec.ephemeralContainers ?? [])].flatMap((container) => {
    // An init container runs once in each sandbox, however its last run ended.
    const again = inits.includes(container) && runsOf(observed, container.name)[0]?.sandboxId !== sandbox.id;
    return startOf(input, sandbox, container, again);
  });
}

/** A container keeps its last two runs, for its status and `kubectl logs --previous`. */
function tidy({ observed, progress }: SyncInput): Step[] {
  const held = observed.runs.filter((run) => !run.lost);
  const old = held.filter((run) => {
    const runs = runsOf(observed, run.name);
    return neverRan(run)
      ? runs.some(({ attempt }) => attempt > run.attempt)
      : run.state === "exited" && runs.indexOf(run) >= 2;
  });
  const empty = observed.sandboxes
    .slice(1)
    .filter(
      ({ id }) => progress.done.has(keyOf({ kind: "stop-sandbox", id })) && !held.some((run) => run.sandboxId === id),
    );
  return [
    ...old.map((run): Step => ({ kind: "remove", run })),
    ...empty.map(({ id }): Step => ({ kind: "remove-sandbox", id })),
  ];
}

/** Under restartPolicy Never, a new sandbox would be the pod's end. */
function sandboxToKeep({ pod, observed, resources }: SyncInput): Sandbox | undefined {
  const mayRunAgain = !plannedContainers(pod).some((container) => runsOnce(pod, container));
  return mayRunAgain && resources.some((it) => it.isSandboxOutdated) ? undefined : currentSandbox(observed);
}

export function keepRunning(input: SyncInput): Timed[] {
  const { observed, progress } = input;
  const sandbox = sandboxToKeep(input);
  const alive = observed.runs.filter(isAlive);
  const stops = alive.flatMap((run): Step[] => {
    const reason = run.sandboxId === sandbox?.id ? killReasonOf(input, run) : { message: "Pod sandbox changed" };
    return reason ? [{ kind: "stop", run, reason }] : [];
  });
  const dead = observed.sandboxes.filter((each) => each !== sandbox && !alive.some((run) => run.sandboxId === each.id));
  const releases = notDone(
    progress,
    dead.map(({ id }) => ({ kind: "stop-sandbox", id })),
  );
  const clearing = [...stops, ...releases, ...tidy(input)];
  if (input.resources.some(({ ready }) => ready === false)) return clearing;
  if (sandbox) return [...clearing, ...starts(input, sandbox)];
  // A network plugin that cannot give an old address back, offline say, must not keep the pod down.
  // But if it failed the last sandbox too, each try may leave another that cannot be removed, so tries grow rare.
  const [newest] = observed.sandboxes;
  const failed = releases.filter((step) => !observed.runs.some((run) => run.sandboxId === targetOf(step)));
  const lastFailed = failed.find((step) => targetOf(step) === newest?.id);
  const tries = lastFailed && (progress.retries.get(keyOf(lastFailed))?.count ?? 0);
  const isTooSoon = failed.length > 1 && tries !== undefined && tries < RELEASE_TRIES * 2 ** (failed.length - 1);
  if (stops.length + awaited(progress, releases).length > 0 || isTooSoon) return clearing;
  return [...clearing, { kind: "start-sandbox", attempt: (newest?.attempt ?? -1) + 1 }];
}
