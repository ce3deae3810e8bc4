import type { Settings } from "../config/settings.ts";
import type { HealthSource, StatusReport } from "../health/status-report.ts";
import type { Credential } from "../identity/credential.ts";
import type { Api } from "../kube/api.ts";
import type { EventSink } from "../kube/events.ts";
import type { NodeView } from "../node/node-view.ts";
import type { ResourceMonitor } from "../node/resource-monitor.ts";
import type { RuntimeSource } from "../node/runtime.ts";
import type { ProblemBoard } from "../problems/board.ts";
import type { Topic } from "../system/async.ts";
import type { Log } from "../system/log.ts";
import type { Loops } from "../system/loops.ts";
import type { MachineFacts } from "../system/machine.ts";
import type { System } from "../system/system.ts";
import type { Link } from "../transport/link.ts";

/** What the code that runs pods gets from the agent. The API server may be unreachable, or not even configured yet. */
export interface AgentParts {
  settings: Settings;
  system: System;
  facts: MachineFacts;
  log: Log;
  loops: Loops;
  problems: ProblemBoard;
  health: HealthSource;
  api: Api;
  link: Link;
  /** Published on each new connection to the API server. */
  connected: Topic;
  events: EventSink;
  view: NodeView;
  resources: ResourceMonitor;
  /** The date by the API server's clock where the device's is known to be wrong. */
  nowMs(): number;
  /** False until the API server has given the date, unless the clock is synchronised. */
  isDateKnown(): boolean;
  /** The Node's addresses. Empty until one is set or a connection has shown it. */
  nodeIps(): string[];
  /** The CA that the kubeconfig trusts, as PEM. */
  clusterCa(): string | undefined;
  /** With `--ca-config-map`, whether the bundle's first CA did not issue that certificate. False while the node's own awaits that CA. */
  hasOtherIssuer(credential: Credential): boolean;
  /** Aborts when the agent stops. */
  signal: AbortSignal;
}

/** What the code that runs pods gives back. */
export interface Workloads {
  runtime: RuntimeSource;
  /** For `/status` and `limpet status`. */
  summaries(): StatusReport["pods"];
  /** For `/pods`: a PodList with environment values removed. */
  podList(): unknown;
  /** Marks the Node not ready, and stops every pod's containers until the next boot. */
  shutDown(): Promise<void>;
  /** For an agent that is stopping: resolves once no container is in the middle of its start. */
  drain(): Promise<void>;
}
