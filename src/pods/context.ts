import type { Settings } from "../config/settings.ts";
import type { Runtime } from "../cri/runtime.ts";
import type { Api } from "../kube/api.ts";
import type { EventSink } from "../kube/events.ts";
import type { NodeView } from "../node/node-view.ts";
import type { ProblemBoard } from "../problems/board.ts";
import type { Log } from "../system/log.ts";
import type { MachineFacts } from "../system/machine.ts";
import type { System } from "../system/system.ts";
import type { Allotment } from "./cgroups/cgroup-manager.ts";
import type { Checkpoint } from "./checkpoint/store.ts";
import type { ApiPods } from "./config/api-pods.ts";
import type { ClusterObjects } from "./config/cluster-objects.ts";
import type { ObjectCache } from "./config/object-cache.ts";
import type { Host } from "./host/host.ts";
import type { PullQueue } from "./images/pull-queue.ts";
import type { RuntimeMonitor } from "./pleg.ts";

/** All that the code which runs pods is given. */
export interface Outside {
  settings: Settings;
  system: Pick<System, "clock" | "random" | "disk" | "machine">;
  facts: MachineFacts;
  log: Log;
  problems: ProblemBoard;
  api: Api;
  events: EventSink;
  view: NodeView;
  runtime: Runtime;
  host: Host;
  nowMs(): number;
  nodeIps(): string[];
}

/** What all pods share. */
export interface Context extends Outside {
  monitor: RuntimeMonitor;
  apiPods: ApiPods;
  objects: ClusterObjects;
  objectCache: ObjectCache;
  pulls: PullQueue;
  checkpoint: Checkpoint;
  allotment: Allotment;
}

/** A wait that only news is expected to end. */
export const IDLE_MS = 3_600_000;
