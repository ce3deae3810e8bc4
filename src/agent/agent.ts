import type { Settings } from "../config/settings.ts";
import { settingWarnings } from "../config/warnings.ts";
import type { HealthSource } from "../health/status-report.ts";
import { clientCertificateManager } from "../identity/certificates/renew-client.ts";
import { checkIdentityFiles } from "../identity/files.ts";
import { openNodeClient } from "../identity/node-client.ts";
import { clockProblem, expiryProblem } from "../identity/problems.ts";
import { Api } from "../kube/api.ts";
import { DataUse } from "../kube/data-use.ts";
import { EventRecorder } from "../kube/events.ts";
import { cloudAddresses } from "../node/addresses.ts";
import { CordonMemory } from "../node/cordon-memory.ts";
import { Observer } from "../node/observer.ts";
import { ProblemBoard } from "../problems/board.ts";
import { Topic } from "../system/async.ts";
import { ClockWatch } from "../system/clock-watch.ts";
import type { Log } from "../system/log.ts";
import { Loops } from "../system/loops.ts";
import type { System } from "../system/system.ts";
import type { Network } from "../transport/network.ts";
import { formatDuration } from "../values/duration.ts";
import { AgentHealth } from "./agent-health.ts";
import { watchDataUse } from "./data-watch.ts";
import { recordNodeEvents } from "./node-events.ts";
import { wireNode } from "./node-loops.ts";
import { keepTime } from "./timekeeping.ts";
import type { AgentParts, Workloads } from "./workloads.ts";

/** All that the agent touches. With simulated parts, it runs whole in simulated time. */
export interface AgentWorld {
  settings: Settings;
  system: System;
  network: Network;
  log: Log;
  /** Stops the agent. */
  signal: AbortSignal;
  /** Awaited before each attempt to create or adopt the Node, until one has succeeded. */
  beforeRegistering?(): Promise<void>;
  /** Starts what deals with pods. Resolves to `undefined` when there is no runtime. */
  startWorkloads(parts: AgentParts): Promise<Workloads | undefined>;
}

export interface Agent {
  health: HealthSource;
  loops: Loops;
  /** Published when readiness or a problem may have changed. */
  changed: Topic;
  /** Makes the first API call. */
  start(): Promise<void>;
  /** For a device that is going down, before the signal aborts: marks the Node not ready, and stops the pods. */
  shutDown(): Promise<void>;
  /** Once the signal has aborted, resolves when the process may exit without cutting a container's start short. */
  drain(): Promise<void>;
}

/** Builds the agent, and starts nothing. Throws a `ConfigError` for a mistake in a kubeconfig. */
export async function createAgent(world: AgentWorld): Promise<Agent> {
  const { settings, system, log, signal, beforeRegistering } = world;
  system.collectGarbage();
  const dataUse = new DataUse(world.network);
  const { network } = dataUse;
  const { clock } = system;
  const client = await openNodeClient({ settings, system, network, signal });
  await checkIdentityFiles(client.files, settings);
  const { credentials, link } = client;
  const { nowMs, isDateKnown } = client.time;
  const facts = await system.machine.facts();
  const cordon = await CordonMemory.load(system.disk, settings.rootDir, settings.nodeName);
  const loops = new Loops(clock, log, signal);
  const problems = new ProblemBoard(clock, log);
  const api = new Api(link, clock, link.connected);
  const events = new EventRecorder(api, system, nowMs, settings.nodeName, settings.metered);
  const observer = new Observer(settings, system, facts, { link, kubeconfig: client.files.kubeconfig });
  const node = wireNode({ settings, system, log, problems, link, nowMs, api, observer, cordon, beforeRegistering });
  const certificateManager = clientCertificateManager(client, settings, system, problems, log);
  const clockWatch = new ClockWatch(clock);
  let workloads: Workloads | undefined;
  const health = new AgentHealth({
    settings,
    clock,
    network,
    dataUse,
    loops,
    problems,
    client,
    observer,
    node,
    workloads: () => workloads,
  });
  const changed = new Topic();

  recordNodeEvents(settings.nodeName, client, node.registrar, facts, events, log, clock);
  keepTime({ settings, client, clock, problems, log });
  const reportIdentity = (): void => {
    problems.reportAll("identity", credentials.problems());
    problems.report("expiry", expiryProblem(client));
    problems.report("clock", clockProblem(client));
  };
  let hadCredential = true;
  credentials.changed.subscribe(() => {
    reportIdentity();
    const hasCredential = credentials.isValid;
    if (hasCredential && !hadCredential) node.heartbeat.retryNow();
    hadCredential = hasCredential;
  });
  link.reconnected.subscribe((cause) => {
    if (cause === "closed" || cause === "unresponsive") node.reporter.reconcile();
  });
  clockWatch.jumped.subscribe((jumpMs) => {
    log.info("the clock jumped, or the device slept", { by: `${jumpMs < 0 ? "-" : "+"}${formatDuration(jumpMs)}` });
    credentials.clockJumped();
    node.heartbeat.beatNow();
    node.reporter.rereadNode();
  });
  for (const topic of [problems.changed, node.view.changed]) topic.subscribe(() => changed.publish());
  node.heartbeat.renewed.subscribe(({ failures }) => {
    if (failures > 0 || node.heartbeat.renewals === 1) changed.publish();
  });

  async function start(): Promise<void> {
    await observer.addresses.refresh();
    problems.reportAll("settings", await settingWarnings(settings, system.disk));
    workloads = await world.startWorkloads({
      ...{ settings, system, facts, log, loops, problems, api, events, nowMs, isDateKnown, signal },
      health,
      link,
      connected: link.connected,
      view: node.view,
      resources: observer.resources,
      nodeIps: () => (settings.cloudProvider && cloudAddresses(node.view.node)) || observer.nodeIps(),
      clusterCa: () => credentials.available.kubeconfig?.endpoint.ca,
      hasOtherIssuer(credential) {
        const own = credentials.active?.credential;
        return own !== undefined && !client.sources.hasOtherIssuer(own) && client.sources.hasOtherIssuer(credential);
      },
    });
    system.collectGarbage();
    observer.runtime = workloads?.runtime;
    workloads?.runtime.changed.subscribe(node.reporter.reconcile);
    loops.start("credential", (own, pulse) => credentials.run(own, pulse));
    node.start(loops);
    loops.start("renewal", (own) => certificateManager.run(own));
    loops.start("events", (own) => events.run(own));
    loops.start("data-use", (own) => watchDataUse(dataUse, settings, clock, problems, own));
    loops.start("clock", (own) => clockWatch.run(own));
    if (settings.caConfigMap || settings["upgrade.from"]) {
      const { startFleetLoops } = await import("./fleet-loops.ts");
      await startFleetLoops(
        { settings, system, log, loops, problems, api, events, view: node.view },
        client,
        certificateManager,
      );
    }
  }

  return {
    health,
    loops,
    changed,
    start,
    shutDown: async () => workloads?.shutDown(),
    drain: async () => workloads?.drain(),
  };
}
