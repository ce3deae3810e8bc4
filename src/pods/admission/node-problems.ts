import type { Settings } from "../../config/settings.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { type Problem, problem } from "../../problems/problem.ts";
import { IDLE_MS, type Topic } from "../../system/async.ts";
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

interface PodSource {
  pods: Map<string, Pod> | undefined;
  changed: Topic;
}

interface NodeProblemParts {
  view: NodeView;
  settings: Settings;
  clock: Clock;
  problems: ProblemBoard;
  apiPods: PodSource;
  statics: PodSource;
}

/** Reports the problem for as long as a pod uses the cluster's DNS. */
function followAssumedDomain({ settings, problems, apiPods, statics }: NodeProblemParts): void {
  const assumed = problem(
    "cluster-domain-assumed",
    `the cluster does not publish its DNS domain, so pods search ${settings.clusterDomain}, which may be wrong`,
  );
  const report = (): void => {
    const isNeeded = [apiPods, statics].some(({ pods }) => pods?.values().some(wantsClusterDns));
    problems.report("cluster domain", isNeeded ? assumed : undefined);
  };
  for (const { changed } of [apiPods, statics]) changed.subscribe(report);
  report();
}

/** Reports a Node that stays out of view, a taint that is left from when it had no runtime, and an assumed domain. */
export async function reportNodeProblems(parts: NodeProblemParts, signal: AbortSignal): Promise<never> {
  const { view, settings, clock, problems } = parts;
  if (settings.isDomainAssumed) followAssumedDomain(parts);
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
