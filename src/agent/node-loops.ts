import type { Settings } from "../config/settings.ts";
import { Api } from "../kube/api.ts";
import type { CordonMemory } from "../node/cordon-memory.ts";
import { checkDevice } from "../node/device-checks.ts";
import { Heartbeat } from "../node/heartbeat.ts";
import { LeaseRenewer } from "../node/lease.ts";
import { NodeView } from "../node/node-view.ts";
import { watchNode } from "../node/node-watch.ts";
import type { NodeObserver } from "../node/observer.ts";
import { Registrar } from "../node/registration.ts";
import { RestoreDetector } from "../node/restore-detector.ts";
import { NodeStatusReporter } from "../node/status-reporter.ts";
import { TwinDetector } from "../node/twin-detector.ts";
import type { ProblemBoard } from "../problems/board.ts";
import type { Log } from "../system/log.ts";
import type { Loops } from "../system/loops.ts";
import type { System } from "../system/system.ts";
import { Failover } from "../transport/failover.ts";
import type { Link } from "../transport/link.ts";

export interface NodeLoopParts {
  settings: Settings;
  system: System;
  log: Log;
  problems: ProblemBoard;
  link: Link;
  nowMs(): number;
  api: Api;
  observer: NodeObserver;
  cordon: CordonMemory;
  beforeRegistering: (() => Promise<void>) | undefined;
}

export interface NodeLoops {
  view: NodeView;
  failover: Failover;
  registrar: Registrar;
  heartbeat: Heartbeat;
  reporter: NodeStatusReporter;
  start(loops: Loops): void;
}

/** Wires registration, the Lease, the status and the watch to each other. */
export function wireNode(parts: NodeLoopParts): NodeLoops {
  const { settings, system, log, problems, link, nowMs, api, observer, cordon, beforeRegistering } = parts;
  const { clock } = system;
  const { reachability } = api;
  const failover = new Failover(link, clock);
  const heartbeatApi = new Api(failover, clock);
  const view = new NodeView(api, settings.nodeName);
  const twins = new TwinDetector(settings.nodeName, settings.heartbeatMs, clock);
  const restores = new RestoreDetector(api.versions, reachability);
  const lease = new LeaseRenewer(settings, heartbeatApi, view, nowMs, [twins, restores]);
  const registrar = new Registrar({
    settings,
    clock,
    api: heartbeatApi,
    view,
    observer,
    problems,
    nowMs,
    wasCordoned: () => cordon.cordoned,
    beforeRegistering,
  });
  const heartbeat = new Heartbeat({ settings, system, problems, failover, reachability, registrar, lease });
  const reporter = new NodeStatusReporter({ settings, system, api, view, observer, problems, nowMs });

  reachability.resumed.subscribe(lease.checkNextRenewals);
  reachability.resumed.subscribe(observer.version.suspectUpgrade);
  api.versions.rewound.subscribe(() => log.info("etcd may have been restored, so everything is listed afresh"));
  heartbeat.renewed.subscribe(() => problems.report("twin", twins.problem()));
  heartbeat.renewed.subscribe((renewal) => reporter.afterRenewal(renewal));
  observer.version.changed.subscribe(reporter.reconcile);

  function start(loops: Loops): void {
    loops.start("cordon", (signal) => cordon.run(view, clock, problems, signal));
    loops.start("heartbeat", (signal, pulse) => heartbeat.run(signal, pulse));
    loops.start("status", (signal, pulse) => reporter.run(signal, pulse));
    loops.start("version", (signal) => observer.version.run(api, heartbeat.renewed, problems, signal));
    loops.start("node-watch", (signal) => watchNode(api, system, view, problems, heartbeat.recheckNode, signal));
    loops.start("device-checks", (signal) => checkDevice(settings, system, problems, signal));
  }

  return { view, failover, registrar, heartbeat, reporter, start };
}
