/** What `limpet status` shows of a step that keeps failing. */

import type { Problem } from "../../problems/problem.ts";
import { problem } from "../../problems/problem.ts";
import type { RetryState, Step } from "../plan/steps.ts";
import type { Pod } from "../spec/pod.ts";
import { fullName } from "../spec/traits.ts";

const CNI_REMEDY =
  "Look at the runtime's log. If a power cut has emptied the CNI plugin's files, run: sudo find /var/lib/cni/results -type f -empty -delete";

const CLEANUPS: Partial<Record<Step["kind"], string>> = {
  stop: "stop a container",
  "stop-sandbox": "give back the network",
  remove: "remove a container",
  "remove-sandbox": "remove a sandbox",
  "tear-down-volumes": "unmount the volumes",
  "remove-cgroup": "remove the cgroup",
  "remove-checkpoint": "remove the checkpoint entry",
  "remove-logs": "remove the logs",
  "remove-files": "remove the files",
};

export function stuckProblem(pod: Pod, { step, ...retry }: RetryState): Problem | undefined {
  // That is reported once, for the whole node.
  if (retry.reason === "NetworkNotReady") return undefined;
  const what = CLEANUPS[step.kind];
  if (what) {
    const remedy = step.kind === "stop-sandbox" ? CNI_REMEDY : undefined;
    return problem("pod-cleanup-failing", `cannot ${what} of the pod ${fullName(pod)}: ${retry.message}`, remedy);
  }
  const { namespace, name } = pod.metadata;
  const remedy = `Mend what it lacks, and limpet tries again by itself. For its Events, run: kubectl describe pod -n ${namespace} ${name}`;
  return problem(
    "pod-not-starting",
    `the pod ${fullName(pod)} cannot start: ${retry.reason}: ${retry.message}`,
    remedy,
  );
}
