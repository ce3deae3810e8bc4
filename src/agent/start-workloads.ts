import { refusePods } from "../pods/no-runtime.ts";
import type { PodsWorld } from "./start-pods.ts";
import type { AgentParts, Workloads } from "./workloads.ts";

/** With a runtime, loads and starts the code that runs pods. With none, pods are only refused. */
export async function startWorkloads(parts: AgentParts, world?: PodsWorld): Promise<Workloads | undefined> {
  if (parts.settings.containerRuntimeEndpoint) return (await import("./start-pods.ts")).startPods(parts, world);
  parts.loops.start("refuse-pods", (signal) => refusePods({ ...parts, nodeName: parts.settings.nodeName }, signal));
  return undefined;
}
