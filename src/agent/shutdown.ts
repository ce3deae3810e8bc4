/** Tells a poweroff or a reboot from a stop of the service alone. Both come as SIGTERM from systemd. */

import type { Settings } from "../config/settings.ts";
import { sleep, withDeadline } from "../system/async.ts";
import { reasonOf } from "../system/errors.ts";
import type { Log } from "../system/log.ts";
import type { Notify } from "../system/notify.ts";
import type { System } from "../system/system.ts";
import type { Agent } from "./agent.ts";

/** On a small device, systemd is slow to answer while it stops everything else. */
const ASK_TIMEOUT_MS = 20_000;
const ASK_AGAIN = { tries: 4, afterMs: 200 };
/** Beyond the grace period: what stopping the pods may add to it, and the agent's own stop. */
const EXTRA_MS = 25_000;
/** How long a stopping agent lets a start take, from its beginning. `limpet install` gives a restart 2 minutes. */
const START_PATIENCE_MS = 90_000;

/** `systemctl is-system-running` would say "starting" of a device that goes down before its boot has finished. */
async function isGoingDown({ clock, run, env }: System, signal: AbortSignal): Promise<boolean> {
  const argv = ["systemctl", "list-jobs", "--no-legend", "shutdown.target"];
  const command = { argv, env: { PATH: env.PATH }, maxOutputBytes: 64 << 10 };
  const late = (): Error => new Error("systemctl does not answer");
  return withDeadline(clock, ASK_TIMEOUT_MS, signal, late, async (scope) => {
    // systemd goes on to send SIGTERM to every process of the service, and may find this one among them.
    for (let tries = 1; ; tries++) {
      const { exit, stdout } = await run(command, scope);
      if (exit === 0) return /\bshutdown\.target +start\b/.test(stdout);
      if (tries === ASK_AGAIN.tries) throw new Error(`systemctl ended with ${exit}`);
      await sleep(clock, ASK_AGAIN.afterMs, scope);
    }
  });
}

/** A start that is cut short can fail a pod that may run only once. Meanwhile the Node stays Ready. */
export async function finishStarts(
  { agent, log }: { agent: Agent; log: Log },
  notify: Notify | undefined,
): Promise<void> {
  const finished = agent.services.runtime?.finishStarts(START_PATIENCE_MS);
  if (!finished) return;
  log.info("waiting for the container runtime to finish a start");
  notify?.([`EXTEND_TIMEOUT_USEC=${1000 * (START_PATIENCE_MS + EXTRA_MS)}`]);
  await finished;
}

/** Says whether it was, once the agent may stop. Until then it runs as usual, so the cluster hears of what happens. */
export async function shutDownIfGoingDown(
  { agent, settings, log }: { agent: Agent; settings: Settings; log: Log },
  system: System,
  notify: Notify | undefined,
  signal: AbortSignal,
): Promise<boolean> {
  const askForTime = (ms: number): void => notify?.([`EXTEND_TIMEOUT_USEC=${Math.ceil(1000 * ms)}`]);
  askForTime(EXTRA_MS);
  try {
    if (!(await isGoingDown(system, signal))) return false;
  } catch (error) {
    log.warn("cannot tell whether the device is shutting down, so pods are left running", {
      cause: reasonOf(error),
    });
    return false;
  }
  log.info("the device is shutting down, so pods are being stopped");
  askForTime(settings.shutdownGracePeriod + EXTRA_MS);
  await agent.services.pods?.shutDown();
  return true;
}
