/** Serves status, history and metrics to the cluster, and with a runtime logs, exec and statistics. */
import type { Credential } from "../../identity/credential.ts";
import { NodeApi } from "../../server/node-api.ts";
import type { Contribution, Core, Services } from "../feature.ts";

export async function start(core: Core, { pods, runtime }: Services): Promise<Contribution> {
  const { settings, system, facts, log, loops, problems, api, health, nodeIps, nodeStatus, signal } = core;
  const { credentials, sources, time } = core.client;
  const hasOtherIssuer = (credential: Credential): boolean => {
    const own = credentials.active?.credential;
    return own !== undefined && !sources.hasOtherIssuer(own) && sources.hasOtherIssuer(credential);
  };
  // biome-ignore format: the agent's parts, then what the certificates need
  const nodeApi = new NodeApi({
    settings, system, facts, log, loops, problems, api, health, runtime, pods,
    nowMs: time.nowMs, isDateKnown: time.isDateKnown, nodeIps, hasOtherIssuer,
    gatewayAddress: () => nodeStatus()?.gateway?.address,
    clusterCa: () => credentials.available.kubeconfig?.endpoint.ca,
  }, signal);
  await nodeApi.start();
  return {
    status: { report: () => ({ servingPort: nodeApi.port }), changed: nodeApi.changed },
    services: { serveNodeApi: (stream, from, onAuthorized) => nodeApi.serve(stream, from, onAuthorized) },
  };
}
