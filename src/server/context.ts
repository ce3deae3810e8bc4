import type { Settings } from "../config/settings.ts";
import type { Runtime } from "../cri/runtime.ts";
import type { Credential } from "../identity/credential.ts";
import type { Api } from "../kube/api.ts";
import type { PodLookup } from "../pods/lookup.ts";
import type { StatsSources } from "../pods/stats/source.ts";
import type { ProblemBoard } from "../problems/board.ts";
import type { Log } from "../system/log.ts";
import type { Loops } from "../system/loops.ts";
import type { MachineFacts } from "../system/machine.ts";
import type { System } from "../system/system.ts";

interface Check {
  name: string;
  failure: string | undefined;
}

/** What the node API gets from the agent. */
export interface NodeContext {
  settings: Settings;
  system: System;
  facts: MachineFacts;
  log: Log;
  loops: Loops;
  problems: ProblemBoard;
  api: Api;
  runtime: Runtime | undefined;
  pods: Context["pods"] | undefined;
  /** What the health port shows. */
  health: { liveness(): Check[]; readiness(): Check[]; report(): unknown; history(): unknown; metrics(): string };
  /** The date by the API server's clock where the device's is known to be wrong. */
  nowMs(): number;
  /** False until the API server has given the date, unless the clock is synchronised. */
  isDateKnown(): boolean;
  nodeIps(): string[];
  /** Where the API server dials this node, if that is a gateway. */
  gatewayAddress?(): string | undefined;
  clusterCa(): string | undefined;
  /** With `--ca-config-map`, whether the bundle's first CA did not issue that certificate. False while the node's own awaits that CA. */
  hasOtherIssuer(credential: Credential): boolean;
}

/** The same on a node that runs pods. */
export interface Context extends NodeContext {
  runtime: Runtime;
  pods: PodLookup & { podList(): unknown; runningPodList(): unknown; statsSources(): StatsSources };
}

export function runsPods(context: NodeContext): context is Context {
  return context.pods !== undefined && context.runtime !== undefined;
}

/** What statistics are read from. */
export type StatsContext = Pick<Context, "settings" | "system" | "facts" | "runtime" | "pods">;

/** The names and addresses that the serving certificate must cover. */
export function servingNames({ settings, nodeIps, gatewayAddress }: NodeContext): string[] {
  const ips = nodeIps().map((ip) => ip.replace(/%.*/, ""));
  return [...new Set([settings.nodeName, ...ips, gatewayAddress?.() ?? settings.nodeName])];
}
