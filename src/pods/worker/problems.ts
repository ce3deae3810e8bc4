/** What `limpet status` shows of a pod whose steps keep failing. */

import { type Problem, problem } from "../../problems/problem.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { RetryState, Step } from "../plan/steps.ts";
import type { PodResource } from "../pod-resource.ts";
import type { Pod } from "../spec/pod.ts";
import { fullName } from "../spec/traits.ts";

const CLEANUPS: Partial<Record<Step["kind"], string>> = {
  stop: "stop a container",
  "stop-sandbox": "give back the network",
  remove: "remove a container",
  "remove-sandbox": "remove a sandbox",
  "remove-checkpoint": "remove the checkpoint entry",
  "remove-logs": "remove the logs",
  "remove-files": "remove the files",
};

function blockingProblem(pod: Pod, { step, reason, message }: RetryState): Problem | undefined {
  // That is reported once, for the whole node.
  if (reason === "NetworkNotReady") return undefined;
  const what = step.kind === "tear-down" ? `remove the ${step.resource}` : CLEANUPS[step.kind];
  if (what) return problem("pod-cleanup-failing", `cannot ${what} of the pod ${fullName(pod)}: ${message}`);
  const { namespace, name } = pod.metadata;
  const remedy = `Mend what it lacks, and limpet tries again by itself. For its Events, run: kubectl describe pod -n ${namespace} ${name}`;
  return problem("pod-not-starting", `the pod ${fullName(pod)} cannot start: ${reason}: ${message}`, remedy);
}

/** The pod's worst problem: first what holds it back, then what only leaves it out of date. */
export function podProblem(
  { pod, pendingResize }: PodHandle,
  stuck: RetryState[],
  resources: PodResource[],
  isOnline: boolean,
): Problem | undefined {
  const outdated: Problem[] = [];
  for (const retry of stuck) {
    const { step, message } = retry;
    const inUse = resources.find(({ name, ready = true }) => ready && step.kind === "set-up" && step.resource === name);
    const blocking = !inUse && blockingProblem(pod, retry);
    if (blocking) return blocking;
    if (inUse && (isOnline || !inUse.usesApiServer))
      outdated.push(
        problem("pod-update-failing", `cannot update the ${inUse.name} of the pod ${fullName(pod)}: ${message}`),
      );
  }
  if (!pendingResize) return outdated[0];
  const message = `the pod ${fullName(pod)} keeps its old resources: ${pendingResize.message}`;
  return problem("pod-update-failing", message, "Ask for less, or remove another pod from the node.");
}
