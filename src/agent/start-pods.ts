/** Wires the code that runs pods, and the node API, into the agent. It is loaded only when a runtime is set. */
import { RuntimeClient } from "../cri/client.ts";
import { prepareHost } from "../pods/host/prepare.ts";
import { realHost } from "../pods/host/real-host.ts";
import { podsFolder } from "../pods/layout.ts";
import { Pods } from "../pods/pods.ts";
import { NodeApi } from "../server/node-api.ts";
import { onAbort } from "../system/async.ts";
import type { AgentParts, Workloads } from "./workloads.ts";

/** Waits for neither the runtime nor the network. */
export async function startPods(parts: AgentParts): Promise<Workloads> {
  const { settings, system, signal } = parts;
  const runtime = new RuntimeClient(settings.containerRuntimeEndpoint ?? "", system.clock);
  onAbort(signal, () => runtime.close());
  const host = realHost(system, signal);
  await prepareHost(host, podsFolder(settings), parts.problems, system.clock, signal);
  const pods = new Pods({ ...parts, runtime, host }, signal);
  pods.start(parts.loops);
  const nodeApi = new NodeApi({ ...parts, runtime, pods }, signal);
  // The Node's status has the port, once it is open.
  nodeApi.changed.subscribe(() => pods.changed.publish());
  await nodeApi.start();
  return {
    runtime: { changed: pods.changed, report: () => ({ ...pods.report(), servingPort: nodeApi.port }) },
    summaries: () => pods.summaries(),
    podList: () => pods.podList(),
  };
}
