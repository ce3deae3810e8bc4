/**
 * The states of a pod on this device, and the requests that move it. The planner makes the other moves.
 *
 *     restored ──> running ──> terminating ──> stopped ──> terminated ──> leftover ──> removed
 *                     └──> suspended ──┘
 */

import type { Pod } from "../spec/pod.ts";
import { podRestartPolicy } from "../spec/restart-policy.ts";

/** Why the node, and not its own containers, ended a pod. */
export interface Failure {
  reason: string;
  message: string;
  /** The node's need was the cause, and not a fault of the pod's. */
  disruption?: boolean | undefined;
}

/** For a pod that may not restart. The words are the kubelet's. */
export const SHUTDOWN: Failure = {
  reason: "Terminated",
  message: "Pod was terminated in response to imminent node shutdown.",
  disruption: true,
};

export interface Grace {
  sinceMs: number;
  /** When what still runs is killed. Undefined gives each container the grace period that it was made with. */
  deadlineMs: number | undefined;
}

/** An `admitted` pod may run and is checkpointed. A `rejected` one is only to end, and an `orphan`'s spec is unknown. */
export type Admission = "admitted" | "rejected" | "orphan";

export interface Ending extends Grace {
  admission: Admission;
  failure: Failure | undefined;
  /** What stays on the device once it has terminated. Its logs go with its containers. */
  keep: "containers" | "checkpoint" | "nothing";
}

export type Lifecycle =
  /** It comes from the checkpoint. Nothing is done until its source has had a moment to say that it is gone. */
  | { state: "restored" }
  /** Whatever is missing of it is started. */
  | { state: "running" }
  /** Its containers are stopped, but it has not ended: the next agent starts them again. */
  | ({ state: "suspended" } & Grace)
  /** Its containers and sandboxes are being stopped, for good. */
  | ({ state: "terminating" } & Ending)
  /** Nothing of it runs, so its status is final. Its volumes and its cgroup are being removed. */
  | ({ state: "stopped" } & Ending)
  /** It holds no resource. What is not to be kept is being removed. */
  | ({ state: "terminated" } & Ending)
  /** It is gone, but for what the runtime refuses to remove. That is tried again. */
  | ({ state: "leftover" } & Ending)
  | { state: "removed" };

export type LifecycleRequest =
  /** A restored pod may start. */
  | { type: "run" }
  /** It has finished or was deleted. With a failure, it ends as Failed. */
  | { type: "terminate"; graceSeconds?: number | undefined; failure?: Failure | undefined }
  | { type: "suspend"; graceSeconds: number }
  /** The disk space of its containers and logs is needed. */
  | { type: "reclaim" }
  /** It is gone from its source. */
  | { type: "remove" }
  /** A pod with the same UID is wanted again, and takes over whatever could not be removed. */
  | { type: "replace" };

/** Of a pod that does not come from the checkpoint. */
export function firstState(admission: Admission, nowMs: number): Lifecycle {
  if (admission === "admitted") return { state: "running" };
  const keep = admission === "orphan" ? "nothing" : "containers";
  return { state: "terminating", admission, keep, failure: undefined, sinceMs: nowMs, deadlineMs: undefined };
}

export function admissionOf(lifecycle: Lifecycle): Admission {
  return endingOf(lifecycle)?.admission ?? "admitted";
}

export function endingOf(lifecycle: Lifecycle): Ending | undefined {
  return "keep" in lifecycle ? lifecycle : undefined;
}

/** Nothing of it runs, and nothing will. */
export function hasStopped(lifecycle: Lifecycle): boolean {
  return lifecycle.state === "stopped" || hasTerminated(lifecycle);
}

export function hasTerminated({ state }: Lifecycle): boolean {
  return state === "terminated" || state === "leftover" || state === "removed";
}

export function isBeingRemoved(lifecycle: Lifecycle): boolean {
  return lifecycle.state === "removed" || endingOf(lifecycle)?.keep === "nothing";
}

/** Whether its checkpoint entry is kept up to date. A static pod that is put back must not be remembered as finished. */
export function isStored(lifecycle: Lifecycle, isStatic: boolean): boolean {
  if (admissionOf(lifecycle) !== "admitted") return false;
  return !isBeingRemoved(lifecycle) || !(hasTerminated(lifecycle) || isStatic);
}

export function graceSecondsOf({ metadata, spec }: Pod): number {
  return metadata.deletionGracePeriodSeconds ?? spec.terminationGracePeriodSeconds;
}

/** A pod is suspended until the next boot. One that may not restart, and has begun, fails instead. */
export function shutdownRequest(
  pod: Pod,
  { state }: Lifecycle,
  hasBegun: boolean,
  maxSeconds: number,
): LifecycleRequest {
  const graceSeconds = Math.min(maxSeconds, graceSecondsOf(pod));
  const fails = podRestartPolicy(pod) === "Never" && hasBegun && (state === "running" || state === "restored");
  return fails ? { type: "terminate", failure: SHUTDOWN, graceSeconds } : { type: "suspend", graceSeconds };
}

export function isEvicted({ failure }: Pick<Ending, "failure">): boolean {
  return failure?.reason === "Evicted";
}

/** A request only ever moves a pod on: a deadline can come nearer, and the first cause of its end stands. */
export function request(lifecycle: Lifecycle, asked: LifecycleRequest, nowMs: number): Lifecycle {
  if (lifecycle.state === "removed" || asked.type === "replace") return { state: "removed" };
  if (asked.type === "run") return lifecycle.state === "restored" ? { state: "running" } : lifecycle;
  const held = "sinceMs" in lifecycle ? lifecycle : undefined;
  const seconds = "graceSeconds" in asked ? asked.graceSeconds : undefined;
  const grace = {
    sinceMs: held?.sinceMs ?? nowMs,
    deadlineMs:
      seconds === undefined ? held?.deadlineMs : Math.min(nowMs + 1000 * seconds, held?.deadlineMs ?? Infinity),
  };
  if (!held || held.state === "suspended") {
    if (asked.type === "reclaim") return lifecycle;
    if (asked.type === "suspend") return { state: "suspended", ...grace };
    const failure = asked.type === "terminate" ? asked.failure : undefined;
    // An evicted pod is evicted for what it takes up, its logs and its containers' own files included.
    const keep = asked.type === "remove" ? "nothing" : isEvicted({ failure }) ? "checkpoint" : "containers";
    return { state: "terminating", ...grace, admission: "admitted", failure, keep };
  }
  if (asked.type === "remove") return { ...held, keep: "nothing" };
  if (asked.type === "reclaim") return held.keep === "containers" ? { ...held, keep: "checkpoint" } : held;
  return asked.type === "terminate" && asked.failure ? held : { ...held, ...grace };
}
