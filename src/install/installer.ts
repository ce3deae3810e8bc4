/** Puts this binary in place as the service. An upgrade of a Ready node is on trial, and is undone if it fails. */
import { DEFAULT_CONFIG_FILE, type Settings } from "../config/settings.ts";
import type { Cancel } from "../system/clock.ts";
import { removeDurably } from "../system/durable.ts";
import { VERSION } from "../system/version.ts";
import {
  BINARY,
  copyProgram,
  exists,
  isSameFile,
  LAST_GOOD_CONFIG,
  PACKAGED_BINARY,
  PACKAGED_UNIT,
  PODS_DROP_IN,
  PREVIOUS_BINARY,
  placeText,
  refuseMounts,
  SELF,
  STATE,
} from "./files.ts";
import type { Job, Outcome } from "./job.ts";
import { isConfigProven, type PreviousConfig, previousConfig } from "./previous-config.ts";
import { armRollback, disarmRollback, isRollbackArmed, rollBack } from "./rollback.ts";
import { administer, causeOf, enable, isBooted, mainPid, recentLog, reload, SERVICE, systemctl } from "./service.ts";
import { addTimer, faultInSettings, removeTimer } from "./timer.ts";
import { becomesReady, isReady } from "./trial.ts";
import { type Units, unitsFor } from "./units.ts";

/** What is to be put in place. */
interface Files {
  /** The .deb owns the binary and the unit, which leaves only the drop-ins and the start. */
  packaged: boolean;
  newBinary: boolean;
  units: Units;
}

/** Throws, with nothing changed, if this device cannot take them. */
async function planFiles({ system, settings }: Job): Promise<Files> {
  if (!Bun.main.startsWith("/$bunfs/")) throw new Error("this is not the compiled binary. Run npm run build first.");
  const packaged = await exists(PACKAGED_UNIT);
  if (packaged && !(await isSameFile(SELF, PACKAGED_BINARY))) {
    throw new Error("limpet is installed from a package. Upgrade that, or first run: sudo dpkg --remove limpet");
  }
  // Without the drop-in, systemd gives all that is in the state folder to the unprivileged user.
  if (settings.containerRuntimeEndpoint === undefined && (await exists(PODS_DROP_IN))) await refuseMounts([STATE]);
  const units = await unitsFor(system, settings, packaged);
  return { packaged, units, newBinary: !packaged && !(await isSameFile(SELF, BINARY)) };
}

/** Returns whether anything changed. */
async function placeFiles({ system, settings, report }: Job, { packaged, newBinary, units }: Files): Promise<boolean> {
  let changed = newBinary;
  if (newBinary) await copyProgram(system.disk, SELF, BINARY);
  for (const [path, text] of Object.entries(units)) changed = (await placeText(system.disk, path, text)) || changed;
  // The service takes an empty config file for a damaged one, unless it has been installed with it.
  if (settings.configFile && Bun.file(DEFAULT_CONFIG_FILE).size === 0)
    await removeDurably(system.disk, LAST_GOOD_CONFIG);
  await enable(system, SERVICE);
  await reload(system);
  report({
    step: "installed",
    already: !changed && !packaged,
    runsPods: settings.containerRuntimeEndpoint !== undefined,
  });
  return changed;
}

/**
 * Returns whether there is a timer. It comes after a trial, not before it: the version that a rollback brings back may
 * know nothing of it.
 */
async function placeTimer({ system, settings, start, report }: Job, { packaged }: Files): Promise<boolean> {
  const isWanted = settings["upgrade.from"] !== undefined && settings["upgrade.key"] !== undefined;
  await (isWanted && !packaged ? addTimer(system, start) : removeTimer(system));
  if (isWanted) report({ step: packaged ? "timer-refused" : "timer-added" });
  const why = packaged ? undefined : await faultInSettings(system, settings);
  if (why) report({ step: "timer-faulty", why });
  return isWanted && !packaged;
}

async function restart({ system, settings, report }: Job): Promise<Outcome> {
  try {
    await systemctl(system, "restart", SERVICE);
  } catch {
    report({
      step: "failed",
      why: "the service did not start, and systemd will keep trying:",
      log: await recentLog(system),
    });
    return "start-failed";
  }
  return settings.bootstrapKubeconfig !== undefined || (await exists(settings.kubeconfig))
    ? "started"
    : "started-unjoined";
}

/** Whether the node is Ready with the new files. If it is not, the rollback is left armed. */
async function passesTrial(job: Job, files: Files, previous: PreviousConfig): Promise<boolean> {
  const { system, settings, timeoutMs, report } = job;
  const interruption = new AbortController();
  const interrupt = (): void => interruption.abort();
  for (const signal of ["SIGINT", "SIGTERM"] as const) process.on(signal, interrupt);
  try {
    await armRollback(system, previous.bytes);
    await placeFiles(job, files);
    report({ step: "on-trial", timeoutMs });
    // The old process must be gone before /readyz is believed, and a start that hangs must not outlast the timeout.
    await systemctl(system, "stop", SERVICE);
    await systemctl(system, "start", "--no-block", SERVICE);
    if (await becomesReady(system, settings, timeoutMs, interruption.signal)) {
      await placeTimer(job, files);
      await disarmRollback(system);
      return true;
    }
    if (interruption.signal.aborted) report({ step: "failed", why: "interrupted before the node was Ready.", log: "" });
    else report({ step: "failed", why: `the node is not Ready with ${VERSION}:`, log: await recentLog(system) });
  } catch (error) {
    if (await isSameFile(BINARY, PREVIOUS_BINARY)) {
      // The binary was never replaced, as on a full disk, so there is nothing to undo.
      await disarmRollback(system);
      throw error;
    }
    report({ step: "failed", why: causeOf(error), log: "" });
  }
  return false;
}

async function undo(job: Job, previous: Settings, unlock: Cancel): Promise<Outcome> {
  const { system, timeoutMs } = job;
  unlock();
  await rollBack(job);
  // Nothing is left to protect from Ctrl-C.
  for (const signal of ["SIGINT", "SIGTERM"] as const) process.removeAllListeners(signal);
  await systemctl(system, "restart", SERVICE);
  return (await becomesReady(system, previous, timeoutMs, new AbortController().signal))
    ? "undone"
    : "undone-not-ready";
}

export async function install(job: Job): Promise<Outcome> {
  const { system, settings, report } = job;
  const unlock = await administer(system, "install");
  const files = await planFiles(job);
  const start = job.start && (await isBooted());
  const pid = await mainPid(system);
  const hasNewSettings = await job.storeSettings?.();
  // After an interrupted upgrade the installed binary is unproven, and the previous one is still the one to keep.
  const interrupted = await isRollbackArmed();
  const replacesProven = files.newBinary && !interrupted && (await exists(BINARY));
  const mayBeReady = start && replacesProven && pid !== 0;
  const previous = mayBeReady ? await previousConfig(system, BINARY, settings) : { bytes: undefined, settings };
  const onTrial = (start && interrupted) || (mayBeReady && (await isReady(previous.settings)));
  if (job.onlyOnTrial && !onTrial) throw new Error("the node is not known to be Ready, so nothing was changed.");

  if (replacesProven) {
    await copyProgram(system.disk, BINARY, PREVIOUS_BINARY);
    report({ step: "kept-previous" });
    if (start && !onTrial) report({ step: "no-trial" });
  }
  if (onTrial) return (await passesTrial(job, files, previous)) ? "upgraded" : undo(job, previous.settings, unlock);

  const changed = (await placeFiles(job, files)) || hasNewSettings;
  const hasTimer = await placeTimer(job, files);
  await disarmRollback(system);
  if (!start) return "not-started";
  // A rollback brings back the config with which the agent was last Ready. One from before the timer would remove it.
  if (hasTimer && !(await isConfigProven(system))) return restart(job);
  return !changed && pid !== 0 && (await isSameFile(SELF, `/proc/${pid}/exe`)) ? "left-running" : restart(job);
}
