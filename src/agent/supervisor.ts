import type { Arguments } from "../config/arguments.ts";
import type { ConfigError } from "../config/config-error.ts";
import { nameFile } from "../config/joined-name.ts";
import { announceAgent } from "../config/running-agent.ts";
import { loadSettings, type Settings } from "../config/settings.ts";
import { serveHealth } from "../health/server.ts";
import { awaited } from "../health/status-report.ts";
import { unwritable } from "../identity/store.ts";
import { describe, type Problem } from "../problems/problem.ts";
import { onAbort, scoped, settlesWithin } from "../system/async.ts";
import { Backoff, retry } from "../system/backoff.ts";
import type { Cancel } from "../system/clock.ts";
import { messageOf } from "../system/errors.ts";
import { type Libc, loadLibc } from "../system/libc.ts";
import { createLog, type Log } from "../system/log.ts";
import { systemdNotifier } from "../system/notify.ts";
import { adjustOomScore } from "../system/oom-score.ts";
import type { System } from "../system/system.ts";
import { VERSION } from "../system/version.ts";
import { realNetwork } from "../transport/real-network.ts";
import { type Agent, createAgent } from "./agent.ts";
import { hasReturned, untilTrialFails } from "./config-trial.ts";
import { LastGoodConfig, type Setup } from "./last-good-config.ts";
import { claimRootFolder, isResetUnfinished } from "./root-folder.ts";
import { finishStarts, shutDownIfGoingDown } from "./shutdown.ts";
import { feedWatchdog, holdRunMarker, statusPublisher } from "./systemd.ts";
import { reportGuardFault, reportUndoneChange } from "./undone-change.ts";

/** Nothing needs a clean stop, so a loop that is slow to end is not waited for. */
const STOP_MS = 1000;
/** A start that is under way when the agent has stopped is waited for this long. systemd gives the whole stop 10 s. */
const DRAIN_MS = 7000;
/** Left alone, Bun lets megabytes of old garbage gather, such as lost connections, before it collects any. */
const COLLECT_EVERY_MS = 60_000;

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

export interface RunOptions {
  args: Arguments;
  /** What is wrong with the command line, if `args` are the last good ones in its place. */
  flagError: ConfigError | undefined;
  system: System;
  stop: {
    signal: AbortSignal;
    stopped: Promise<string>;
    beforeStop(work: () => Promise<void>): void;
    beforeExit(work: Promise<unknown>): void;
  };
  /** Whether an agent with that setup would keep the node Ready. It changes nothing. */
  wouldWork(setup: Setup, signal: AbortSignal): Promise<boolean>;
  /** Completes a `limpet reset` that was cut short. */
  finishReset(settings: Settings): Promise<void>;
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
  { settings, env, refusal }: Setup,
  { args, system, stop, finishReset }: RunOptions,
  libc: Libc | undefined,
): Promise<Opened> {
  const log = createLog(system.clock, system.stderr, {
    format: settings["logging.format"],
    debug: settings["logging.verbosity"] >= 4,
    journal: Boolean(system.env.JOURNAL_STREAM) && !process.stderr.isTTY,
  });
  if (await isResetUnfinished(settings.rootDir)) {
    log.info("finishing a reset that was cut short");
    await finishReset(settings);
  }
  const attempt = new AbortController();
  let release: Cancel = () => {};
  const signal = AbortSignal.any([stop.signal, attempt.signal]);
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
    const agent = await createAgent({ settings, system: { ...system, env }, log, signal, network, beforeRegistering });
    release = await claimRootFolder(settings.rootDir, system, libc, signal);
    await serveHealth(settings, agent.health, system.clock, signal);
    await announceAgent(args, system, settings);
    return { agent, settings, log, refusal, signal, end, release };
  } catch (error) {
    attempt.abort(error);
    release();
    throw error;
  }
}

/** Resolves to true once the node is Ready, and to false if only the last good settings would make it so. */
function passesTrial({ agent, signal }: Opened, config: LastGoodConfig, options: RunOptions): Promise<boolean> {
  const { clock } = options.system;
  const returns = async (own: AbortSignal): Promise<true> => {
    while (!hasReturned(agent.health.report())) await agent.changed.next(clock, 10_000, own);
    return true;
  };
  return scoped(signal, async (own) => {
    const fallback = await config.fallback();
    if (!fallback) return returns(own);
    const fails = untilTrialFails((probe) => options.wouldWork(fallback, probe), clock, own).then(() => {
      const report = agent.health.report();
      config.failTrial(report.problems[0]?.message ?? awaited(report));
      return false;
    });
    return Promise.race([returns(own), fails]);
  });
}

/** A kubeconfig may have been put in place ahead of its time, as for a new CA. Its time has come when only it works. */
function untilFallbackEnds({ agent, signal }: Opened, config: LastGoodConfig, options: RunOptions): Promise<void> {
  const present = config.withPresentKubeconfig();
  if (!present) return config.untilCorrected(signal);
  const onlyPresentWorks = async (probe: AbortSignal): Promise<boolean> =>
    !hasReturned(agent.health.report()) && (await options.wouldWork(present, probe));
  return scoped(signal, (own) =>
    Promise.race([config.untilCorrected(own), untilTrialFails(onlyPresentWorks, options.system.clock, own)]),
  );
}

async function rememberAsGood(opened: Opened, config: LastGoodConfig, { clock, disk, random }: System): Promise<void> {
  const { agent, settings, signal } = opened;
  const store = async (): Promise<void> => {
    await config.store();
    await nameFile(disk, settings.rootDir).write({ version: 1, name: settings.nodeName });
  };
  const failed = (error: unknown): void =>
    agent.problems.report("last good config", { ...unwritable(settings.rootDir, error).problem, severity: "warning" });
  await retry(clock, new Backoff(random, 1000, 60_000), signal, store, failed);
  agent.problems.report("last good config", undefined);
}

/** Starts the agent, and resolves when it is to stop. */
async function serve(
  opened: Opened,
  config: LastGoodConfig,
  options: RunOptions,
  libc: Libc | undefined,
): Promise<void> {
  const { system } = options;
  const { agent, settings, log, refusal, signal } = opened;
  logStrayErrors(log);
  await adjustOomScore(settings.oomScoreAdj);
  log.info("limpet started", { version: VERSION, node: settings.nodeName, config: settings.configFile });
  if (settings.ignored.length > 0)
    log.info("these kubelet settings have no effect", { fields: settings.ignored.join(",") });
  agent.problems.report("config", refusal);
  const node = { kind: "Node", name: settings.nodeName, uid: settings.nodeName } as const;
  if (refusal) agent.events.record(node, "Warning", "InvalidConfig", describe(refusal));
  await agent.start();
  agent.loops.start("undone-change", (own) => reportUndoneChange(agent, settings.nodeName, system, own));
  if (system.env.LIMPET_LAST_GOOD_CONFIG)
    agent.loops.start("guard-fault", (own) => reportGuardFault(agent, system, own));

  const notify = systemdNotifier(system, libc, signal);
  if (notify) {
    const publishStatus = statusPublisher(notify, agent.health);
    agent.changed.subscribe(publishStatus);
    notify(["READY=1"]);
    agent.loops.start("watchdog", (own) => feedWatchdog(notify, agent.health, system, publishStatus, own));
  }
  if (refusal) await untilFallbackEnds(opened, config, options).catch(() => {});
  else if (await passesTrial(opened, config, options).catch(() => false)) {
    await rememberAsGood(opened, config, system).catch(() => {});
    await new Promise<void>((resolve) => onAbort(signal, resolve));
  }
}

async function prepareStop(opened: Opened, system: System, libc: Libc | undefined): Promise<void> {
  const { settings, signal } = opened;
  const notify = systemdNotifier(system, libc, signal);
  // systemd sets that variable for every service.
  const mayStopPods = system.env.INVOCATION_ID && settings.containerRuntimeEndpoint && settings.shutdownGracePeriod > 0;
  if (!(mayStopPods && (await shutDownIfGoingDown(opened, system, notify, signal)))) await finishStarts(opened, notify);
}

/** `limpet [flags]`: runs the agent until SIGTERM or SIGINT. */
export async function runAgent(options: RunOptions): Promise<number> {
  const { args, system } = options;
  const { signal, stopped, beforeStop, beforeExit } = options.stop;
  // Only its unit knows the flags of a kubelet whose config is bad, and `--once` needs them.
  if (system.invokedAs === "kubelet") await announceAgent(args, system);
  holdRunMarker(system);
  const libc = loadLibc();
  const config = new LastGoodConfig(args, system, options.flagError);
  setInterval(() => Bun.gc(true), COLLECT_EVERY_MS);
  for (;;) {
    const opened = await config.start((setup) => open(setup, options, libc));
    const { agent, log, refusal } = opened;
    beforeStop(() => prepareStop(opened, system, libc));
    await serve(opened, config, options, libc);
    if (refusal && !signal.aborted) await finishStarts(opened, undefined);
    const cause = refusal ? "the config file is corrected" : "to start again with other settings";
    log.info("stopping", signal.aborted ? { signal: await stopped } : { cause });
    opened.end();
    const drained = settlesWithin(system.clock, DRAIN_MS, agent.services.runtime?.drain() ?? Promise.resolve());
    beforeExit(drained);
    const noted = agent.noteStop(signal.aborted ? await stopped : cause);
    const ended = Promise.allSettled([agent.loops.stopped(), noted]);
    await Promise.all([settlesWithin(system.clock, STOP_MS, ended), drained]);
    // After a refusal the service manager starts the agent again, on the corrected file.
    if (signal.aborted || refusal) return 0;
    opened.release();
  }
}
