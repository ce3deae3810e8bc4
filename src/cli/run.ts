import { createAgent } from "../agent/agent.ts";
import { claimRootFolder } from "../agent/root-folder.ts";
import { feedWatchdog, statusPublisher } from "../agent/systemd-status.ts";
import type { AgentParts, Workloads } from "../agent/workloads.ts";
import type { Arguments } from "../config/arguments.ts";
import { loadSettings } from "../config/settings.ts";
import { serveHealth } from "../health/server.ts";
import { refusePods } from "../pods/no-runtime.ts";
import { settlesWithin } from "../system/async.ts";
import { messageOf } from "../system/errors.ts";
import { loadLibc } from "../system/libc.ts";
import { createLog, type Log } from "../system/log.ts";
import { systemdNotifier } from "../system/notify.ts";
import { adjustOomScore } from "../system/oom-score.ts";
import type { System } from "../system/system.ts";
import { VERSION } from "../system/version.ts";
import { realNetwork } from "../transport/real-network.ts";
import { untilStopped } from "./stop-signal.ts";

/** Nothing needs a clean stop, so a loop that is slow to end is not waited for. */
const STOP_MS = 1000;
/** Left alone, Bun lets megabytes of old garbage gather, such as lost connections, before it collects any. */
const COLLECT_EVERY_MS = 60_000;

async function startWorkloads(parts: AgentParts): Promise<Workloads | undefined> {
  if (parts.settings.containerRuntimeEndpoint) return (await import("../agent/start-pods.ts")).startPods(parts);
  parts.loops.start("refuse-pods", (signal) => refusePods({ ...parts, nodeName: parts.settings.nodeName }, signal));
  return undefined;
}

function logStrayErrors(log: Log): void {
  const cause = (error: unknown): string => (error instanceof Error && error.stack) || messageOf(error);
  process.on("unhandledRejection", (error) => log.error("a task failed unattended", { cause: cause(error) }));
  process.on("uncaughtException", (error) => {
    log.error("stopping on an internal error", { cause: cause(error) });
    process.exit(1);
  });
}

/** `limpet [flags]`: runs the agent until SIGTERM or SIGINT. */
export async function runAgent(args: Arguments, system: System): Promise<number> {
  const { signal, stopped } = untilStopped();
  const settings = await loadSettings(args, system);
  const log = createLog(system.clock, system.stderr, {
    format: settings["logging.format"],
    debug: settings["logging.verbosity"] >= 4,
    journal: Boolean(system.env.JOURNAL_STREAM) && !process.stderr.isTTY,
  });
  logStrayErrors(log);
  await adjustOomScore(settings.oomScoreAdj);
  const libc = loadLibc();
  const agent = await createAgent({
    settings,
    system,
    log,
    signal,
    startWorkloads,
    network: realNetwork(system.clock, libc),
  });
  await claimRootFolder(settings.rootDir, system, libc, signal);
  await serveHealth(settings, agent.health, system.clock, signal);
  log.info("limpet started", { version: VERSION, node: settings.nodeName, config: settings.configFile });
  if (settings.ignored.length > 0)
    log.info("these kubelet settings have no effect", { fields: settings.ignored.join(",") });
  await agent.start();
  setInterval(() => Bun.gc(true), COLLECT_EVERY_MS);

  const notify = systemdNotifier(system, libc, signal);
  if (notify) {
    const publishStatus = statusPublisher(notify, agent.health);
    agent.changed.subscribe(publishStatus);
    notify(["READY=1"]);
    agent.loops.start("watchdog", (own) => feedWatchdog(notify, agent.health, system, publishStatus, own));
  }
  log.info("stopping", { signal: await stopped });
  await settlesWithin(system.clock, STOP_MS, agent.loops.stopped());
  return 0;
}
