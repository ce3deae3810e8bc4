/** With no container runtime, pods are only refused. */
import { checkStoredPods, refusePods } from "../../pods/no-runtime.ts";
import type { Contribution, Core } from "../feature.ts";

export async function start({
  settings,
  system,
  api,
  problems,
  events,
  view,
  client,
  loops,
}: Core): Promise<Contribution> {
  const parts = { settings, system, api, problems, events, view, nowMs: client.time.nowMs };
  // The problem must stand before the Node is Ready, or these settings would be kept as good ones.
  await checkStoredPods(parts);
  loops.start("refuse-pods", (signal) => refusePods(parts, signal));
  return {};
}
