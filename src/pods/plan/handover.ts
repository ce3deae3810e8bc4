/** Decides when a pod that is being replaced stops, and when its successor starts. Pure, like the planner. */
import type { Pod } from "../spec/pod.ts";

export const PULL_BEFORE_STOP = "limpet/pull-before-stop";

/** The UID of the DaemonSet that owns the pod. Only its successor is sure to come to the same node. */
export function daemonSetOf({ metadata }: Pod): string | undefined {
  return metadata.ownerReferences?.find(({ kind }) => kind === "DaemonSet")?.uid;
}

export function asksForHandover(pod: Pod): boolean {
  return pod.metadata.annotations[PULL_BEFORE_STOP] === "true" && daemonSetOf(pod) !== undefined;
}

/** One of the pods on the device that are versions of the same thing. */
export interface Version {
  uid: string;
  /** What it is a version of: a DaemonSet, or a static pod's name. */
  workload: string;
  /**
   * A `lingering` pod is gone from its source and runs on. An `ending` one is being stopped, or may be about to be.
   * A pod that has terminated has no role.
   */
  role: "wanted" | "lingering" | "ending";
  /** It needs nothing more from the network to start, or has started. */
  isPrepared: boolean;
}

export interface HandoverPlan {
  /** The lingering pods whose successor is prepared. */
  stop: string[];
  /** The lingering pods that have no successor. */
  unclaimed: string[];
  /** For each other lingering pod, its successor. */
  successors: Map<string, string>;
  /** For each pod that must not start yet, the one that it waits for. */
  predecessors: Map<string, string>;
}

/** No pod starts until every older version has terminated, and none that lingers stops before a newer one is prepared. */
export function planHandovers(versions: Version[]): HandoverPlan {
  const plan: HandoverPlan = { stop: [], unclaimed: [], successors: new Map(), predecessors: new Map() };
  for (const group of Map.groupBy(versions, ({ workload }) => workload).values()) {
    const { wanted = [], lingering = [], ending = [] } = Object.groupBy(group, ({ role }) => role);
    for (const { uid } of [...wanted, ...ending]) {
      const predecessor = [...lingering, ...ending].find((other) => other.uid !== uid);
      if (predecessor) plan.predecessors.set(uid, predecessor.uid);
    }
    for (const { uid } of lingering) {
      if (wanted.some(({ isPrepared }) => isPrepared)) plan.stop.push(uid);
      else if (wanted[0]) plan.successors.set(uid, wanted[0].uid);
      else plan.unclaimed.push(uid);
    }
  }
  return plan;
}
