import type { Settings } from "../../config/settings.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { type Problem, problem } from "../../problems/problem.ts";
import { IDLE_MS } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { formatDuration } from "../../values/duration.ts";
import { NO_RUNTIME_TAINT } from "../../values/taints.ts";
import { wantsClusterDns } from "../spec/naming.ts";
import type { Pod } from "../spec/pod.ts";

/** For a node whose clusterDNS is not set. */
export function dnsProblem(pods: Pod[]): Problem | undefined {
  if (!pods.some(wantsClusterDns)) return undefined;
  const message =
    "clusterDNS is not set, so ClusterFirst pods get the device's name servers and cannot look up Services";
  return problem("cluster-dns-missing", message);
}

/** Reports a Node that stays out of view, and a taint that is left from when the device had no runtime. */
export async function reportNodeProblems(
  { view, settings, clock, problems }: { view: NodeView; settings: Settings; clock: Clock; problems: ProblemBoard },
  signal: AbortSignal,
): Promise<never> {
  const { nodeName, nodeWaitTimeout } = settings;
  const { key, effect } = NO_RUNTIME_TAINT;
  const tainted = problem(
    "no-runtime-taint",
    `the Node still has the taint ${key}, which keeps pods away, and a node may not remove its own taints`,
    `Have an administrator run: kubectl taint node ${nodeName} ${key}:${effect}-`,
  );
  const unseen = problem(
    "node-not-in-view",
    `the Node ${nodeName} has not been in view for ${formatDuration(nodeWaitTimeout)}, so no new pod is admitted`,
  );
  for (let missingSinceMs: number | undefined; ; ) {
    const { node } = view;
    missingSinceMs = node ? undefined : (missingSinceMs ?? clock.monotonicMs());
    const leftMs = missingSinceMs === undefined ? IDLE_MS : missingSinceMs + nodeWaitTimeout - clock.monotonicMs();
    problems.report("node view", leftMs <= 0 ? unseen : undefined);
    problems.report("node taint", node?.spec.taints?.some((taint) => taint.key === key) ? tainted : undefined);
    await view.changed.next(clock, leftMs > 0 ? Math.ceil(leftMs) : IDLE_MS, signal);
  }
}
