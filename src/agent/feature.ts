/** What a feature takes from the core, and what it gives back. features.ts lists the features. */
import type { Duplex } from "node:stream";
import type { Settings } from "../config/settings.ts";
import type { Runtime } from "../cri/runtime.ts";
import type { HealthSource } from "../health/status-report.ts";
import type { History } from "../history/history.ts";
import type { CertificateManager } from "../identity/certificates/manager.ts";
import type { NodeClient } from "../identity/node-client.ts";
import type { Api } from "../kube/api.ts";
import type { EventSink } from "../kube/events.ts";
import type { NodeView } from "../node/node-view.ts";
import type { LabelSource } from "../node/own-labels.ts";
import type { ResourceMonitor } from "../node/resource-monitor.ts";
import type { RuntimeReport } from "../node/runtime.ts";
import type { PodNetwork } from "../pods/pod-network.ts";
import type { Pods } from "../pods/pods.ts";
import type { ProblemBoard } from "../problems/board.ts";
import type { Check, Checklist, CheckResult } from "../problems/checklist.ts";
import type { Topic } from "../system/async.ts";
import type { Log } from "../system/log.ts";
import type { Loops } from "../system/loops.ts";
import type { MachineFacts } from "../system/machine.ts";
import type { System } from "../system/system.ts";

/** The API server may be unreachable, or not even configured yet. */
export interface Core {
  settings: Settings;
  system: System;
  facts: MachineFacts;
  log: Log;
  loops: Loops;
  problems: ProblemBoard;
  health: HealthSource;
  client: NodeClient;
  certificates: CertificateManager;
  api: Api;
  events: EventSink;
  history: Pick<History, "add">;
  view: NodeView;
  resources: ResourceMonitor;
  /** The Node's addresses. Empty until one is set or a connection has shown it. */
  nodeIps(): string[];
  /** What all features together say for the Node's status. */
  nodeStatus(): RuntimeReport | undefined;
  /** Aborts when the agent stops. */
  signal: AbortSignal;
}

/** What features offer to the core, and to the features after them. */
export interface Services {
  podNetwork?: PodNetwork;
  pods?: Pods;
  runtime?: Runtime;
  stats?: HealthSource["stats"];
  /** Serves the node API on a stream that did not come through its port. */
  serveNodeApi?(stream: Duplex, from: string, onAuthorized: () => void): void;
}

export interface Contribution {
  /** Its part of the Node's status. */
  status?: { report(): Partial<RuntimeReport>; changed: Topic };
  labels?: LabelSource;
  services?: Services;
}

export interface CheckContext {
  settings: Settings;
  system: System;
  client: NodeClient;
  write: boolean;
  agentRunning: boolean;
}

export interface Feature {
  /** Starts its loops, and waits for neither the runtime nor the network. */
  start(core: Core, earlier: Services): Promise<Contribution>;
  /** For `--once`: what it needs of the cluster. These run as the node, if the core's checks have passed. */
  clusterChecks?(context: CheckContext): Record<string, Check>;
  /** For `--once`: what it needs of the device. */
  checkDevice?(list: Checklist, settings: Settings, system: System, agentRunning: boolean): Promise<CheckResult[]>;
  /** In place of `start`, when it is off and its trace is there. Removes what it left, and the trace last. */
  turnOff?(core: Core, services: Services): Promise<Contribution>;
}

export interface FeatureEntry {
  name: string;
  enabled(settings: Settings): boolean;
  load(): Promise<Feature>;
  /** A file in the state folder which shows that the feature has left something on the device. */
  trace?: string;
}
