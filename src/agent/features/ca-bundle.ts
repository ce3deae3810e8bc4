/** Takes the trusted CAs from a ConfigMap. */
import { CaFollower } from "../../identity/trust/ca-follower.ts";
import { checkCaBundle } from "../../identity/trust/check.ts";
import { Api } from "../../kube/api.ts";
import type { Check } from "../../problems/checklist.ts";
import type { CheckContext, Contribution, Core } from "../feature.ts";

export async function start({
  settings,
  system,
  log,
  loops,
  problems,
  api,
  client,
  certificates,
}: Core): Promise<Contribution> {
  const source = settings.caConfigMap;
  if (!source) return {};
  const follower = new CaFollower({ source, client, certificates, api, system, problems, log });
  loops.start("ca-watch", (signal) => follower.watch(signal));
  loops.start("ca-bundle", (signal) => follower.run(signal));
  return { labels: follower };
}

export function clusterChecks({ settings, system, client }: CheckContext): Record<string, Check> {
  const source = settings.caConfigMap;
  if (!source) return {};
  return { "ca-bundle": (signal) => checkCaBundle(new Api(client.link, system.clock), client, source, signal) };
}
