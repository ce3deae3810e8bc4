/** Brings the node API's callers to a device behind NAT. */
import { checkGateway } from "../../gateway/device/check.ts";
import { GatewayClient } from "../../gateway/device/client.ts";
import type { Check } from "../../problems/checklist.ts";
import type { CheckContext, Contribution, Core, Services } from "../feature.ts";

export async function start(core: Core, { serveNodeApi: serve }: Services): Promise<Contribution> {
  const { settings, system, log, loops, problems, api, view, client } = core;
  const { gateway: service, certDir } = settings;
  if (!service || !serve) return {};
  const gateway = new GatewayClient({ service, certDir, system, log, problems, api, link: client.link, view, serve });
  loops.start("gateway", (signal) => gateway.run(signal));
  return { status: { report: () => ({ gateway: gateway.route }), changed: gateway.changed } };
}

export function clusterChecks({ settings, system, client, write, agentRunning }: CheckContext): Record<string, Check> {
  const service = settings.gateway;
  if (!service) return {};
  return {
    gateway: (signal) => checkGateway({ service, settings, system, link: client.link, write, agentRunning }, signal),
  };
}
