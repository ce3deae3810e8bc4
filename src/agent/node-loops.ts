import type { Settings } from "../config/settings.ts";
import type { Identity } from "../identity/identity.ts";
import { Api } from "../kube/api.ts";
import { nodeIpProblem } from "../node/addresses.ts";
import type { CordonMemory } from "../node/cordon-memory.ts";
import { Heartbeat } from "../node/heartbeat.ts";
import { LeaseRenewer } from "../node/lease.ts";
import { NodeView } from "../node/node-view.ts";
import { watchNode } from "../node/node-watch.ts";
import type { Observer } from "../node/observer.ts";
import { ShownProblem } from "../node/problem-condition.ts";
import { Registrar } from "../node/registration.ts";
import { StatusReporter } from "../node/status-reporter.ts";
import { TwinDetector } from "../node/twin-detector.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { IDLE_MS, sleep } from "../system/async.ts";
import { reasonOf } from "../system/errors.ts";
import type { Log } from "../system/log.ts";
import type { Loops } from "../system/loops.ts";
import type { System } from "../system/system.ts";
import { Failover } from "../transport/failover.ts";

export interface NodeLoopParts {
  settings: Settings;
  system: System;
  log: Log;
  problems: ProblemBoard;
  identity: Identity;
  api: Api;
  observer: Observer;
  cordon: CordonMemory;
  beforeRegistering: (() => Promise<void>) | undefined;
}

export interface NodeLoops {
  view: NodeView;
  failover: Failover;
  registrar: Registrar;
  heartbeat: Heartbeat;
  reporter: StatusReporter;
  start(loops: Loops): void;
}

/** Wires registration, the Lease, the status and the watch to each other. */
export function wireNode({
  settings,
  system,
  log,
  problems,
  identity,
  api,
  observer,
  cordon,
  beforeRegistering,
}: NodeLoopParts): NodeLoops {
  const { clock } = system;
  const { link } = identity;
  const { nowMs } = identity.time;
  const failover = new Failover(link, clock);
  const heartbeatApi = new Api(failover, clock);
  const view = new NodeView(api, settings.nodeName);
  const twins = new TwinDetector(settings.nodeName);
  const isContested = (): boolean => twins.problem(clock.monotonicMs()) !== undefined;
  const registrar = new Registrar({
    settings,
    view,
    observer,
    nowMs,
    beforeRegistering,
    api: heartbeatApi,
    wasCordoned: () => cordon.cordoned,
  });
  const lease = new LeaseRenewer(settings, heartbeatApi, view, nowMs, api.versions);
  api.reachability.resumed.subscribe(lease.suspectRestore);
  api.reachability.resumed.subscribe(observer.version.suspectUpgrade);
  api.versions.rewound.subscribe(() => log.info("etcd may have been restored, so everything is listed afresh"));
  const heartbeat = new Heartbeat({
    settings,
    system,
    problems,
    failover,
    reachability: api.reachability,
    registrar,
    lease,
  });
  const shownProblem = new ShownProblem(settings.metered ? 3_600_000 : 1_800_000);
  const reporter = new StatusReporter({
    settings,
    system,
    api,
    view,
    observer,
    problems,
    shownProblem,
    nowMs,
    isContested,
  });

  // The node controller ignores renewals that are older than one it has seen, until the status is next written. It may
  // see the Lease and the Node in either order, so the status is sent after this renewal and after the next.
  let reportsOwed = 0;
  lease.wentBack.subscribe(() => {
    reportsOwed = isContested() ? 0 : 2;
  });
  lease.foreignWrite.subscribe(() => twins.foreignWrite(clock.monotonicMs()));
  heartbeat.renewed.subscribe(({ gapMs, failures }) => {
    problems.report("twin", twins.problem(clock.monotonicMs()));
    const shown = shownProblem.current?.code;
    shownProblem.update(problems.list(), failures > 0, clock.monotonicMs());
    if (shownProblem.current?.code !== shown) reporter.look();
    if (reportsOwed > 0) reporter.reportNow();
    reportsOwed = Math.max(0, reportsOwed - 1);
    if (gapMs > settings.heartbeatMs + 15_000 || (failures > 0 && gapMs > 3 * settings.heartbeatMs))
      reporter.rereadNode();
  });
  view.changed.subscribe(() => {
    if (!view.node) return;
    cordon.remember(view.node.spec.unschedulable ?? false).catch((error: unknown) => {
      log.warn("cannot store whether the Node is cordoned", { cause: reasonOf(error) });
    });
  });
  const doubt = (): void => {
    registrar.doubt();
    heartbeat.beatNow();
  };

  function start(loops: Loops): void {
    loops.start("heartbeat", (signal, pulse) => heartbeat.run(signal, pulse));
    loops.start("status", (signal, pulse) => reporter.run(signal, pulse));
    loops.start("version", async (signal) => {
      for (;;) {
        await heartbeat.renewed.next(clock, IDLE_MS, signal);
        if (!(await observer.version.askIfDue(api, signal))) continue;
        problems.report("version", observer.version.skew());
        reporter.look();
      }
    });
    loops.start("node-watch", (signal) => watchNode(api, system, view, problems, doubt, signal));
    if (settings.nodeIP.length > 0)
      loops.start("node-ip", async (signal) => {
        for (;;) {
          problems.report("node IP", nodeIpProblem(settings.nodeIP, system.machine));
          await sleep(clock, settings.nodeStatusUpdateFrequency, signal);
        }
      });
  }

  return { view, failover, registrar, heartbeat, reporter, start };
}
