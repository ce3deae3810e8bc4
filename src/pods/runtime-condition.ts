/** What running pods means for the Node object. */
import type { RuntimeReport } from "../node/runtime.ts";
import { problem } from "../problems/problem.ts";
import { formatDuration } from "../values/duration.ts";
import { NO_RUNTIME_TAINT } from "../values/taints.ts";
import { IDLE_MS, type Outside } from "./context.ts";
import type { RuntimeMonitor } from "./pleg.ts";

/** A restart of the runtime that is over within this time does not make the Node, and so its pods, unready. */
const RESTART_GRACE_MS = 10_000;

export function runtimeCondition(
  { state, facts }: RuntimeMonitor,
  wasReady: boolean,
  nowMs: number,
): RuntimeReport["condition"] {
  if (state.kind === "unknown") return { state: "unknown" };
  if (state.kind === "down") {
    const brief = wasReady && facts && nowMs - state.sinceMs < RESTART_GRACE_MS;
    return brief ? { state: "ready" } : { state: "not-ready", message: `container runtime is down: ${state.message}` };
  }
  const trouble = state.networkTrouble;
  return trouble
    ? { state: "not-ready", message: `container runtime network not ready: ${trouble}` }
    : { state: "ready" };
}

/** Reports a Node that stays out of view, and a taint that is left from when the device had no runtime. */
export async function reportNodeProblems(
  { view, settings, system, problems }: Outside,
  signal: AbortSignal,
): Promise<never> {
  const { clock } = system;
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
