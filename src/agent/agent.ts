/** Builds the agent from its parts. It decides nothing. */
import type { Settings } from "../config/settings.ts";
import { settingWarnings } from "../config/warnings.ts";
import type { HealthSource } from "../health/status-report.ts";
import { clientCertificateManager } from "../identity/certificates/renew-client.ts";
import { checkIdentityFiles } from "../identity/files.ts";
import { openNodeClient } from "../identity/node-client.ts";
import { Api } from "../kube/api.ts";
import { DataUse } from "../kube/data-use.ts";
import { EventRecorder, type EventSink } from "../kube/events.ts";
import { cloudAddresses } from "../node/addresses.ts";
import { CordonMemory } from "../node/cordon-memory.ts";
import { NodeObserver } from "../node/observer.ts";
import { ProblemBoard } from "../problems/board.ts";
import { Topic } from "../system/async.ts";
import { ClockWatch } from "../system/clock-watch.ts";
import type { Log } from "../system/log.ts";
import { Loops } from "../system/loops.ts";
import type { System } from "../system/system.ts";
import type { Network } from "../transport/network.ts";
import { AgentHealth } from "./agent-health.ts";
import { watchDataUse } from "./data-watch.ts";
import type { FeatureEntry, Services } from "./feature.ts";
import { FEATURES, Features } from "./features.ts";
import { rememberEvents, rememberOutages, rememberProblems, rememberStart } from "./history-sources.ts";
import { HistoryStore } from "./history-store.ts";
import { recordNodeEvents } from "./node-events.ts";
import { wireNode } from "./node-loops.ts";
import { followClock, followCredentials, followLink, reportStuckLoops } from "./reactions.ts";
import { keepTime } from "./timekeeping.ts";
import { UplinkUse } from "./uplink-use.ts";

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
  /** In place of the usual table. */
  features?: FeatureEntry[] | undefined;
}

export interface Agent {
  health: HealthSource;
  loops: Loops;
  problems: ProblemBoard;
  events: EventSink;
  /** Empty until it has started. */
  services: Services;
  /** Published when readiness or a problem may have changed. */
  changed: Topic;
  /** Makes the first API call. */
  start(): Promise<void>;
  /** Notes an orderly stop in the history. The signal must have aborted. */
  noteStop(cause: string): Promise<void>;
}

/** Starts nothing. Throws a `ConfigError` for a mistake in a kubeconfig. */
export async function createAgent(world: AgentWorld): Promise<Agent> {
  const { settings, system, log, signal, beforeRegistering } = world;
  const { clock } = system;
  system.collectGarbage();
  const dataUse = new DataUse(world.network);
  const { network } = dataUse;
  const client = await openNodeClient({ settings, system, network, signal });
  await checkIdentityFiles(client.files, settings);
  const { link, credentials, files } = client;
  const { nowMs } = client.time;
  const facts = await system.machine.facts();
  const cordon = await CordonMemory.load(system.disk, settings.rootDir, settings.nodeName);
  const loops = new Loops(clock, log, signal);
  const problems = new ProblemBoard(clock, log);
  const api = new Api(link, clock, link.connected);
  const historyStore = await HistoryStore.load(system, settings.rootDir, client.time, facts.bootId);
  const { history, lastRun } = historyStore;
  const events = new EventRecorder(api, system, history.dates, settings.nodeName, settings.metered);
  const features = new Features();
  const { services, nodeStatus } = features;
  const observer = new NodeObserver(settings, system, facts, { link, kubeconfig: files.kubeconfig }, nodeStatus);
  const node = wireNode({ settings, system, log, problems, link, nowMs, api, observer, cordon, beforeRegistering });
  const certificates = clientCertificateManager(client, settings, system, problems, log);
  const clockWatch = new ClockWatch(clock);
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
    services,
    history,
    uplink: new UplinkUse(system.disk),
  });

  if (lastRun.state === "found") events.restore(lastRun.stored.unsent);
  rememberEvents(history, events);
  rememberStart(history, events, settings.nodeName, lastRun);
  rememberProblems(history, problems, settings.nodeName);
  rememberOutages(history, events, node.heartbeat, settings, clock);
  client.time.heard.subscribe(() => history.dates.learn() && history.changed.publish());
  recordNodeEvents(settings.nodeName, client, node.registrar, facts, events, log, clock);
  keepTime({ settings, client, clock, problems, log });
  followCredentials(client, node, problems);
  followLink(client, node);
  followClock(clockWatch, client, node, log);
  features.statusChanged.subscribe(node.reporter.reconcile);
  const changed = new Topic();
  for (const topic of [problems.changed, node.view.changed]) topic.subscribe(() => changed.publish());
  node.heartbeat.renewed.subscribe(({ failures }) => {
    if (failures > 0 || node.heartbeat.renewals === 1) changed.publish();
  });

  async function start(): Promise<void> {
    const { view } = node;
    const { resources } = observer;
    const nodeIps = (): string[] => (settings.cloudProvider && cloudAddresses(view.node)) || observer.nodeIps();
    loops.start("history", (own) => historyStore.run(events, problems, own));
    await observer.addresses.refresh();
    problems.reportAll("settings", await settingWarnings(settings, system.disk));
    // biome-ignore format: the device's parts, then the cluster's
    await features.start(world.features ?? FEATURES, {
      settings, system, facts, log, loops, problems, health, signal,
      client, certificates, api, events, history, view, resources, nodeIps, nodeStatus,
    });
    system.collectGarbage();
    loops.start("credential", (own, pulse) => credentials.run(own, pulse));
    node.start(loops);
    loops.start("renewal", (own) => certificates.run(own));
    loops.start("events", (own) => events.run(own));
    loops.start("data-use", (own) => watchDataUse(dataUse, settings, clock, problems, own));
    loops.start("clock", (own) => clockWatch.run(own));
    loops.start("stuck-loops", (own) => reportStuckLoops(loops, clock, problems, own));
  }

  function noteStop(cause: string): Promise<void> {
    history.add(`Node/${settings.nodeName}`, "Normal", "AgentStopped", `limpet stopped: ${cause}`);
    return historyStore.close(events);
  }

  return { health, loops, problems, events, services, changed, start, noteStop };
}
