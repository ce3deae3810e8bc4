/** Wires the code that runs pods, and the node API, into the agent. It is loaded only when a runtime is set. */

import { RuntimeClient } from "../cri/client.ts";
import type { Runtime } from "../cri/runtime.ts";
import type { GatewayClient } from "../gateway/device/client.ts";
import type { Host } from "../pods/host/host.ts";
import { prepareHost } from "../pods/host/prepare.ts";
import { podsFolder } from "../pods/layout.ts";
import { Pods } from "../pods/pods.ts";
import { realHost } from "../pods/real-host.ts";
import { NodeApi } from "../server/node-api.ts";
import type { AgentParts, Workloads } from "./workloads.ts";

/** What running pods touches, besides the agent's own world. A simulation passes its own. */
export interface PodsWorld {
  runtime: Runtime;
  host: Host;
}

function realPodsWorld({ settings, system, signal }: AgentParts): PodsWorld {
  const runtime = new RuntimeClient(settings.containerRuntimeEndpoint ?? "", system.clock);
  return { runtime, host: realHost(system, signal) };
}

async function startGatewayClient(parts: AgentParts, nodeApi: NodeApi): Promise<GatewayClient | undefined> {
  const { gateway: service, enableServer, certDir } = parts.settings;
  if (!service || !enableServer) return undefined;
  const { GatewayClient } = await import("../gateway/device/client.ts");
  const client = new GatewayClient({ ...parts, service, certDir, serve: nodeApi.serve.bind(nodeApi) });
  parts.loops.start("gateway", (signal) => client.run(signal));
  return client;
}

/** Waits for neither the runtime nor the network. */
export async function startPods(
  parts: AgentParts,
  { runtime, host }: PodsWorld = realPodsWorld(parts),
): Promise<Workloads> {
  const { settings, system, signal } = parts;
  system.collectGarbage();
  await prepareHost(host, podsFolder(settings), parts.problems, system.clock, signal);
  const { clock, random, disk, machine, run, env } = system;
  const { facts, log, problems, api, events, view, resources, nowMs, isDateKnown, nodeIps } = parts;
  // biome-ignore format: the system's parts, then the agent's
  const pods = new Pods({
    clock, random, disk, machine, run, env, runtime, host, stopping: signal,
    settings, facts, log, problems, api, events, view, resources, nowMs, isDateKnown, nodeIps,
  });
  pods.start(parts.loops);
  const nodeApi: NodeApi = new NodeApi(
    { ...parts, runtime, pods, gatewayAddress: () => gateway?.route?.address },
    signal,
  );
  const gateway = await startGatewayClient(parts, nodeApi);
  gateway?.changed.subscribe(() => pods.changed.publish());
  // The Node's status has the port, once it is open.
  nodeApi.changed.subscribe(() => pods.changed.publish());
  await nodeApi.start();
  return {
    runtime: {
      changed: pods.changed,
      report: () => ({ ...pods.report(), servingPort: nodeApi.port, gateway: gateway?.route }),
    },
    summaries: () => pods.summaries(),
    podList: () => pods.podList(),
    drain: () => runtime.drain(),
    shutDown: () => pods.shutDown(),
  };
}
