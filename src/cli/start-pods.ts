/** Wires the code that runs pods into the agent. It is loaded only when a runtime is set. */
import { RuntimeClient } from "../cri/client.ts";
import { realHost } from "../pods/host/real-host.ts";
import { Pods } from "../pods/pods.ts";
import { onAbort } from "../system/async.ts";
import { startServing } from "./start-serving.ts";
import type { AgentParts, Workloads } from "./workloads.ts";

/** Waits for neither the runtime nor the network. */
export async function startPods(parts: AgentParts): Promise<Workloads> {
  const { settings, system, signal } = parts;
  const runtime = new RuntimeClient(settings.containerRuntimeEndpoint ?? "", system.clock);
  onAbort(signal, () => runtime.close());
  const pods = new Pods({ ...parts, runtime, host: realHost(system, signal) }, signal);
  pods.start(parts.loops);
  const nodeApi = await startServing(parts, runtime, pods);
  return {
    runtime: { changed: pods.changed, report: () => ({ ...pods.report(), servingPort: nodeApi.port }) },
    summaries: () => pods.summaries(),
    podList: () => pods.podList(),
  };
}
