import type { Context } from "../serving/context.ts";
import { NodeApi } from "../serving/node-api.ts";
import type { Topic } from "../system/async.ts";
import type { AgentParts } from "./workloads.ts";

/** Opens the node API, if it is on. `changed` is published when the port that the Node should advertise changes. */
export async function startServing(
  parts: AgentParts,
  runtime: Context["runtime"],
  pods: Context["pods"] & { changed: Topic },
): Promise<{ readonly port: number | undefined }> {
  const nodeApi = new NodeApi({ ...parts, runtime, pods }, parts.signal);
  nodeApi.changed.subscribe(() => pods.changed.publish());
  await nodeApi.start();
  return nodeApi;
}
