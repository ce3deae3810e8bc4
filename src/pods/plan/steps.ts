/** What the planner can ask to be done for a pod. */
import { messageOf } from "../../system/errors.ts";
import type { Container } from "../spec/pod.ts";
import type { KillReason, Run, Sandbox } from "./runtime-state.ts";

export interface Start {
  /** `create` only makes the container, for a pod that must store its start first. */
  kind: "start" | "create";
  container: Container;
  sandbox: Sandbox;
  attempt: number;
  crashes: number;
  /** A run that was made and not started, to use in place of a new one. */
  createdId: string | undefined;
}

export interface Stop {
  /** `pre-stop` runs only the hook, for a container whose turn to stop has not come. */
  kind: "stop" | "pre-stop";
  run: Run;
  /** Undefined when the whole pod is ending. */
  reason?: KillReason | undefined;
  /** Undefined gives it its own grace period, from now. */
  killAtMs?: number | undefined;
  /** It gets no hook and no SIGTERM. */
  force?: boolean;
}

export type RuntimeStep =
  | Start
  | Stop
  | { kind: "start-sandbox"; attempt: number }
  | { kind: "stop-sandbox" | "remove-sandbox"; id: string }
  | { kind: "remove"; run: Run };

export type Step =
  | RuntimeStep
  /** `resource` is the name of one of the pod's resources. */
  | { kind: "set-up" | "tear-down"; resource: string }
  /** After a power cut the runtime may have no record of a start, so a pod that may not restart stores its own first. */
  | { kind: "store-start"; container: Container }
  /** An exit with 0 would pass for success at the next boot, unless it is stored first that a shutdown caused it. */
  | { kind: "store-shutdown"; runIds: string[] }
  | { kind: "remove-checkpoint" | "remove-logs" | "remove-files" };

/** A step that failed: what to show, and when to try again. */
export interface RetryState {
  step: Step;
  reason: string;
  message: string;
  count: number;
  retryAtMs: number;
  /** When its first try began. */
  sinceMs: number;
  /** It has failed often or long enough to be shown as a problem, and for the pod to go on without it if it can. */
  stuck: boolean;
}

/** What has become of the steps that were planned before, by their keys. */
export interface Progress {
  readonly busy: ReadonlyMap<string, Step>;
  /** Those that have succeeded, of the kinds that are needed only once. */
  readonly done: ReadonlyMap<string, Step>;
  readonly retries: ReadonlyMap<string, RetryState>;
}

export function startKey(containerName: string): string {
  return `start ${containerName}`;
}

export function setUpKey(resource: string): string {
  return keyOf({ kind: "set-up", resource });
}

/** The run or the sandbox that a step acts on. */
export function targetOf(step: Step): string | undefined {
  return "run" in step ? step.run.id : "id" in step ? step.id : undefined;
}

export function keyOf(step: Step): string {
  if ("container" in step) return startKey(step.container.name);
  if ("resource" in step) return `${step.kind} ${step.resource}`;
  return targetOf(step) ? `${step.kind} ${targetOf(step)}` : step.kind;
}

export function isStart(step: Step): boolean {
  return "container" in step || step.kind === "start-sandbox";
}

export function isRuntimeStep(step: Step): boolean {
  return isStart(step) || targetOf(step) !== undefined;
}

export function isNeededOnce(step: Step): boolean {
  return !isStart(step) && step.kind !== "stop" && step.kind !== "set-up";
}

export function notDone({ done }: Progress, steps: Step[]): Step[] {
  return steps.filter((step) => !done.has(keyOf(step)));
}

/** Those that the pod still waits for. One that is stuck is tried again, but holds nothing back. */
export function awaited(progress: Progress, steps: Step[]): Step[] {
  return notDone(progress, steps).filter((step) => !progress.retries.get(keyOf(step))?.stuck);
}

/** A step's failure, with the reason that the container's status is to show. */
export class StepError extends Error {
  constructor(
    readonly reason: string,
    cause: unknown,
  ) {
    super(messageOf(cause));
  }
}
