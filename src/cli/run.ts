import { type Agent, createAgent } from "../agent/agent.ts";
import { LastGoodConfig } from "../agent/last-good-config.ts";
import { claimRootFolder } from "../agent/root-folder.ts";
import { startWorkloads } from "../agent/start-workloads.ts";
import { feedWatchdog, statusPublisher } from "../agent/systemd-status.ts";
import type { AgentParts, Workloads } from "../agent/workloads.ts";
import type { Arguments } from "../config/arguments.ts";
import { loadSettings, type Settings } from "../config/settings.ts";
import { serveHealth } from "../health/server.ts";
import { describe, type Problem } from "../problems/problem.ts";
import { onAbort, settlesWithin } from "../system/async.ts";
import type { Cancel } from "../system/clock.ts";
import { releaseCodePages } from "../system/code-pages.ts";
import { messageOf, reasonOf } from "../system/errors.ts";
import { type Libc, loadLibc } from "../system/libc.ts";
import { createLog, type Log } from "../system/log.ts";
import { systemdNotifier } from "../system/notify.ts";
import { adjustOomScore } from "../system/oom-score.ts";
import type { System } from "../system/system.ts";
import { VERSION } from "../system/version.ts";
import { realNetwork } from "../transport/real-network.ts";
import { untilStopped } from "./stop-signal.ts";

/** Nothing needs a clean stop, so a loop that is slow to end is not waited for. */
const STOP_MS = 1000;
/** A container that is being started is waited for this long. systemd gives the whole stop 10 s. */
const DRAIN_MS = 7000;
/** Left alone, Bun lets megabytes of old garbage gather, such as lost connections, before it collects any. */
const COLLECT_EVERY_MS = 60_000;
/** By now the code that only a start needs has run. */
const STARTED_MS = 30_000;

function logStrayErrors(log: Log): void {
  const cause = (error: unknown): string => (error instanceof Error && error.stack) || messageOf(error);
  // Not chained: the compiler would lose track of `process`, and keep every API that it leads to.
  process.removeAllListeners("unhandledRejection");
  process.removeAllListeners("uncaughtException");
  process.on("unhandledRejection", (error) => log.error("a task failed unattended", { cause: cause(error) }));
  process.on("uncaughtException", (error) => {
    log.error("stopping on an internal error", { cause: cause(error) });
    process.exit(1);
  });
}

interface Opened {
  agent: Agent;
  settings: Settings;
  log: Log;
  /** Why the config file is not in use, if it is not. */
  refusal: Problem | undefined;
  /** Aborts when the process is to stop, or `end` is called. */
  signal: AbortSignal;
  end(): void;
  /** Lets go of the state folder. */
  release(): void;
}

/** Does all that a bad setting can make fail, and undoes it if one does. */
async function open(
  { settings, refusal }: Pick<Opened, "settings" | "refusal">,
  args: Arguments,
  system: System,
  libc: Libc | undefined,
  stopping: AbortSignal,
): Promise<Opened> {
  const log = createLog(system.clock, system.stderr, {
    format: settings["logging.format"],
    debug: settings["logging.verbosity"] >= 4,
    journal: Boolean(system.env.JOURNAL_STREAM) && !process.stderr.isTTY,
  });
  const attempt = new AbortController();
  let release: Cancel = () => {};
  const signal = AbortSignal.any([stopping, attempt.signal]);
  const startReporting = (parts: AgentParts): Promise<Workloads | undefined> => {
    parts.problems.report("config", refusal);
    const node = { kind: "Node", name: settings.nodeName, uid: settings.nodeName } as const;
    if (refusal) parts.events.record(node, "Warning", "InvalidConfig", describe(refusal));
    return startWorkloads(parts);
  };
  const end = (): void => attempt.abort(new Error("finished"));
  const hasJoined = (): Promise<boolean> => Bun.file(settings.kubeconfig).exists();
  const waitsForJoin = !refusal && !settings.bootstrapKubeconfig && !(await hasJoined());
  // `join` stores its settings before the kubeconfig, and the Node must not be registered without them.
  const beforeRegistering = async (): Promise<void> => {
    if (!waitsForJoin || !(await hasJoined())) return;
    if (!Bun.deepEquals(await loadSettings(args, system).catch(() => settings), settings)) end();
    signal.throwIfAborted();
  };
  try {
    const network = realNetwork(system.clock, libc);
    const world = { settings, system, log, signal, network, beforeRegistering };
    const agent = await createAgent({ ...world, startWorkloads: startReporting });
    release = await claimRootFolder(settings.rootDir, system, libc, signal);
    await serveHealth(settings, agent.health, system.clock, signal);
    return { agent, settings, log, refusal, signal, end, release };
  } catch (error) {
    attempt.abort(error);
    release();
    throw error;
  }
}

/** Stores the config once the node is Ready with it. Just after a start, Ready may be left from the run before. */
function storeWhenReady({ agent, log }: Opened, config: LastGoodConfig): void {
  const unsubscribe = agent.changed.subscribe(() => {
    const { ready, problems } = agent.health.report();
    if (!ready || problems.some(({ code }) => code === "runtime-unreachable")) return;
    unsubscribe();
    config.store().catch((error) => log.warn("cannot store the last good config", { cause: reasonOf(error) }));
  });
}

/** Starts the agent, and resolves when it is to stop. */
async function serve(opened: Opened, config: LastGoodConfig, system: System, libc: Libc | undefined): Promise<void> {
  const { agent, settings, log, refusal, signal } = opened;
  logStrayErrors(log);
  await adjustOomScore(settings.oomScoreAdj);
  if (!refusal) storeWhenReady(opened, config);
  log.info("limpet started", { version: VERSION, node: settings.nodeName, config: settings.configFile });
  if (settings.ignored.length > 0)
    log.info("these kubelet settings have no effect", { fields: settings.ignored.join(",") });
  await agent.start();
  if (libc) setTimeout(() => releaseCodePages(libc).catch(() => {}), STARTED_MS);

  const notify = systemdNotifier(system, libc, signal);
  if (notify) {
    const publishStatus = statusPublisher(notify, agent.health);
    agent.changed.subscribe(publishStatus);
    notify(["READY=1"]);
    agent.loops.start("watchdog", (own) => feedWatchdog(notify, agent.health, system, publishStatus, own));
  }
  if (refusal) await config.untilCorrected(signal).catch(() => {});
  else await new Promise<void>((resolve) => onAbort(signal, resolve));
}

async function stopPodsIfGoingDown(opened: Opened, system: System, libc: Libc | undefined): Promise<void> {
  const { settings, signal } = opened;
  // systemd sets that variable for every service.
  if (!system.env.INVOCATION_ID || !settings.containerRuntimeEndpoint || settings.shutdownGracePeriod === 0) return;
  const { shutDownIfGoingDown } = await import("../agent/shutdown.ts");
  await shutDownIfGoingDown(opened, system, systemdNotifier(system, libc, signal), signal);
}

/** `limpet [flags]`: runs the agent until SIGTERM or SIGINT. */
export async function runAgent(args: Arguments, system: System): Promise<number> {
  const { signal, stopped, beforeStop } = untilStopped();
  const libc = loadLibc();
  const config = new LastGoodConfig(args, system);
  setInterval(() => Bun.gc(true), COLLECT_EVERY_MS);
  for (;;) {
    const opened = await config.start((settings, refusal) => open({ settings, refusal }, args, system, libc, signal));
    const { agent, log, refusal } = opened;
    beforeStop(() => stopPodsIfGoingDown(opened, system, libc));
    await serve(opened, config, system, libc);
    const cause = refusal ? "the config file is corrected" : "to start again with the settings that join has stored";
    log.info("stopping", signal.aborted ? { signal: await stopped } : { cause });
    opened.end();
    await Promise.all([
      settlesWithin(system.clock, STOP_MS, agent.loops.stopped()),
      settlesWithin(system.clock, DRAIN_MS, agent.drain()),
    ]);
    // After a refusal the service manager starts the agent again, on the corrected file.
    if (signal.aborted || refusal) return 0;
    opened.release();
  }
}
