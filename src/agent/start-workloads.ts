import { checkStoredPods, refusePods } from "../pods/no-runtime.ts";
import type { PodsWorld } from "./start-pods.ts";
import type { AgentParts, Workloads } from "./workloads.ts";

/** With a runtime, loads and starts the code that runs pods. With none, pods are only refused. */
export async function startWorkloads(parts: AgentParts, world?: PodsWorld): Promise<Workloads | undefined> {
  if (parts.settings.containerRuntimeEndpoint) return (await import("./start-pods.ts")).startPods(parts, world);
  const { settings, system, api, problems, events, view, nowMs } = parts;
  const given = { settings, system, api, problems, events, view, nowMs };
  // The problem must stand before the Node is Ready, or these settings would be kept as good ones.
  await checkStoredPods(given);
  parts.loops.start("refuse-pods", (signal) => refusePods(given, signal));
  return undefined;
}
