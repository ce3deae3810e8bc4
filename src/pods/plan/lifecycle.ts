/**
 * The states of a pod on this device, and the requests that move it. The planner makes the other moves.
 *
 *     running ──> terminating ──> stopped ──> terminated ──> removed
 *        └──> suspended ──┘
 */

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

export interface Ending extends Grace {
  failure: Failure | undefined;
  /** What stays on the device once it has terminated. Its logs go with its containers. */
  keep: "containers" | "checkpoint" | "nothing";
}

export type Lifecycle =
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
  | { state: "removed" };

export type LifecycleRequest =
  /** It has finished or was deleted. With a failure, it ends as Failed. */
  | { type: "terminate"; graceSeconds?: number | undefined; failure?: Failure | undefined }
  | { type: "suspend"; graceSeconds: number }
  /** The disk space of its containers and logs is needed. */
  | { type: "reclaim" }
  /** It is gone from its source. */
  | { type: "remove" }
  /** A pod with the same UID is wanted again, and takes over whatever could not be removed. */
  | { type: "replace" };

export function endingOf(lifecycle: Lifecycle): Ending | undefined {
  return "keep" in lifecycle ? lifecycle : undefined;
}

/** Nothing of it runs, and nothing will. */
export function hasStopped(lifecycle: Lifecycle): boolean {
  return lifecycle.state === "stopped" || hasTerminated(lifecycle);
}

export function hasTerminated({ state }: Lifecycle): boolean {
  return state === "terminated" || state === "removed";
}

export function isBeingRemoved(lifecycle: Lifecycle): boolean {
  return lifecycle.state === "removed" || endingOf(lifecycle)?.keep === "nothing";
}

export function isEvicted({ failure }: Pick<Ending, "failure">): boolean {
  return failure?.reason === "Evicted";
}

/** A request only ever moves a pod on: a deadline can come nearer, and the first cause of its end stands. */
export function request(lifecycle: Lifecycle, asked: LifecycleRequest, nowMs: number): Lifecycle {
  if (lifecycle.state === "removed" || asked.type === "replace") return { state: "removed" };
  const held = lifecycle.state === "running" ? undefined : lifecycle;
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
    return { state: "terminating", ...grace, failure, keep };
  }
  if (asked.type === "remove") return { ...held, keep: "nothing" };
  if (asked.type === "reclaim") return held.keep === "containers" ? { ...held, keep: "checkpoint" } : held;
  return asked.type === "terminate" && asked.failure ? held : { ...held, ...grace };
}
