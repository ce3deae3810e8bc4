/** Puts this binary and its settings in place as the service. On a device that has been Ready, any change is on trial. */
import { link } from "node:fs/promises";
import { whyUndoneFile } from "../agent/undone-change.ts";
import { NO_ARGUMENTS } from "../config/arguments.ts";
import { refuseToDropPods } from "../config/damage.ts";
import { findAgent, type HealthAddress } from "../config/running-agent.ts";
import { readConfig } from "../config/settings.ts";
import type { Cancel } from "../system/clock.ts";
import { orMissing } from "../system/disk.ts";
import { removeDurably } from "../system/durable.ts";
import { VERSION } from "../system/version.ts";
import { MAX_FILE_BYTES } from "../values/yaml.ts";
import {
  BINARY,
  copyProgram,
  exists,
  installedBinary,
  isSameFile,
  LAST_GOOD_BINARY,
  LAST_GOOD_CONFIG,
  PACKAGED_BINARY,
  PACKAGED_UNIT,
  PODS_DROP_IN,
  PREVIOUS_BINARY,
  placeText,
  RESTORE_PACKAGE,
  refuseMountsBelow,
  SELF,
  STATE,
} from "./files.ts";
import { type Installation, readInstallation } from "./installation.ts";
import type { InstallJob, InstallOutcome } from "./job.ts";
import { lastGoodInstallation, storeInstallation } from "./last-good.ts";
import {
  damageInConfig,
  readLastGood,
  refuseConfigUnknownTo,
  serviceSettings,
  storesLastGood,
} from "./previous-config.ts";
import { rollbackWouldHelp } from "./previous-works.ts";
import {
  armRollback,
  binaryOf,
  controlDeferredTrial,
  deferTrial,
  endTrial,
  isRollbackArmed,
  PREVIOUS_CONFIG,
  prepareRollback,
  rollBack,
  rollbackProgram,
} from "./rollback.ts";
import {
  administer,
  causeOf,
  enable,
  isBooted,
  mainPid,
  recentLog,
  reload,
  SERVICE,
  startGuard,
  systemctl,
} from "./service.ts";
import { addTimer, faultInSettings, removeTimer } from "./timer.ts";
import { becomesReady, isUp, returnsAfterRollback } from "./trial.ts";
import { type Units, unitsFor } from "./units.ts";

/** What is to be put in place, and what is there now. */
interface Plan {
  /** The .deb owns the binary and the unit, which leaves only the drop-ins and the start. */
  packaged: boolean;
  units: Units;
  /** This binary has to be copied into place. */
  newBinary: boolean;
  /** The service's process, or 0. */
  pid: number;
  runsOtherBinary: boolean;
  /** The config with which the node was last Ready, unless the file is to stay just that. */
  previousConfig: Buffer | undefined;
  /** Whether the service has to be restarted for any of this. */
  isChange: boolean;
}

async function differs({ system }: InstallJob, units: Units): Promise<boolean> {
  for (const [path, text] of Object.entries(units)) {
    if ((await orMissing(system.disk.read(path, 1 << 20)))?.toString() !== text) return true;
  }
  return false;
}

/** Throws, with nothing changed, if this device cannot take it. */
async function makePlan(job: InstallJob): Promise<Plan> {
  const { system, settings, change } = job;
  if (!Bun.main.startsWith("/$bunfs/")) throw new Error("this is not the compiled binary. Run npm run build first.");
  const packaged = await exists(PACKAGED_UNIT);
  if (packaged && !(await isSameFile(SELF, PACKAGED_BINARY))) {
    throw new Error("limpet is installed from a package. Upgrade that, or first run: sudo dpkg --remove limpet");
  }
  const units = await unitsFor(system, settings, packaged);
  // Without the drop-in, systemd gives all that is in the state folder to the unprivileged user.
  if (!settings.containerRuntimeEndpoint && (await exists(PODS_DROP_IN))) {
    try {
      await refuseMountsBelow(STATE);
      await refuseToDropPods(settings, system.disk);
    } catch (error) {
      // Pods may have started during a trial that gave the node its runtime, and a rollback must not fail.
      if (!(await isRollback(job))) throw error;
      delete units[PODS_DROP_IN];
    }
  }
  const newBinary = !packaged && !(await isSameFile(SELF, BINARY));
  const pid = await mainPid(system);
  const runsOtherBinary = pid !== 0 && !(await isSameFile(SELF, `/proc/${pid}/exe`));
  // Only a bare `limpet install` says that a shortened config is meant. An upgrade or a flag would carry the damage on.
  const isUpgrade = job.onlyOnTrial || runsOtherBinary;
  const damage = job.start && (isUpgrade || change.keys.length > 0) && (await damageInConfig(system));
  if (damage) throw damage;
  // While an earlier change is on trial, the file is not what was Ready.
  const kept = (await rollbackProgram(system))
    ? await orMissing(system.disk.read(PREVIOUS_CONFIG, MAX_FILE_BYTES))
    : undefined;
  const proven =
    kept ?? (await readLastGood(system)) ?? (await readConfig(NO_ARGUMENTS, system))?.bytes ?? Buffer.alloc(0);
  const previousConfig = proven.equals(change.bytes) ? undefined : proven;
  const isChange = newBinary || runsOtherBinary || previousConfig !== undefined || (await differs(job, units));
  return { packaged, units, newBinary, pid, runsOtherBinary, previousConfig, isChange };
}

async function placeTimer({ system, settings, start, report }: InstallJob, { packaged }: Plan): Promise<void> {
  const isWanted = settings["upgrade.from"] !== undefined && settings["upgrade.key"] !== undefined;
  await (isWanted && !packaged ? addTimer(system, start) : removeTimer(system));
  if (isWanted) report({ step: packaged ? "timer-refused" : "timer-added" });
  const why = packaged ? undefined : await faultInSettings(system, settings);
  if (why) report({ step: "timer-faulty", why });
}

async function placeFiles(job: InstallJob, plan: Plan): Promise<void> {
  const { system, settings, change, report } = job;
  await change.store();
  // Whoever has started a rollback replaces this reason, or removes it. A full disk must not keep the node from returning.
  const why = (await isRollback(job)) ? "The power failed during the trial, or the installer was killed\n" : undefined;
  await placeText(system.disk, whyUndoneFile(system.env), why).catch(() => {});
  for (const [path, text] of Object.entries(plan.units)) await placeText(system.disk, path, text);
  await enable(system, SERVICE);
  await reload(system);
  // The service goes by the last good config to tell damage, so this is what makes it accept a shorter file.
  if (job.start && (await damageInConfig(system))) await removeDurably(system.disk, LAST_GOOD_CONFIG);
  const runsPods = settings.containerRuntimeEndpoint !== undefined;
  report({ step: "installed", already: !plan.isChange && !plan.packaged, runsPods });
  await placeTimer(job, plan);
}

async function restart({ system, settings, report }: InstallJob): Promise<InstallOutcome> {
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

/** The guard tries again what cannot be stored now. */
async function keepAsLastGood({ system, report }: InstallJob, proven: Installation): Promise<void> {
  await storeInstallation(system, proven).catch((error: unknown) => {
    report({ step: "not-stored", why: causeOf(error) });
    return startGuard(system);
  });
}

/** Whether the node is Ready with the new files. If it is not, the rollback is left armed. */
async function passesTrial(job: InstallJob, plan: Plan): Promise<boolean> {
  const { system, settings, timeoutMs, report } = job;
  const interruption = new AbortController();
  for (const signal of ["SIGINT", "SIGTERM"] as const) process.on(signal, () => interruption.abort());
  try {
    await placeFiles(job, plan);
    const onTrial = await readInstallation(system);
    report({ step: "on-trial", timeoutMs });
    // The old process must be gone before an answer is believed, and a start that hangs must not outlast the timeout.
    await systemctl(system, "stop", SERVICE);
    await systemctl(system, "start", "--no-block", SERVICE);
    if (await becomesReady(system, settings, timeoutMs, interruption.signal)) {
      await endTrial(system);
      await keepAsLastGood(job, onTrial);
      return true;
    }
    const tried = plan.runsOtherBinary ? VERSION : "the new settings";
    if (interruption.signal.aborted) report({ step: "failed", why: "interrupted before the node was Ready.", log: "" });
    else report({ step: "failed", why: `the node is not Ready with ${tried}:`, log: await recentLog(system) });
  } catch (error) {
    report({ step: "failed", why: causeOf(error), log: "" });
  }
  return false;
}

async function undo(
  { system, timeoutMs, report }: InstallJob,
  previous: HealthAddress,
  unlock: Cancel,
): Promise<InstallOutcome> {
  unlock();
  report({ step: "going-back" });
  if ((await rollBack(system)).hasRestoredConfig) report({ step: "config-restored" });
  // Nothing is left to protect from Ctrl-C.
  for (const signal of ["SIGINT", "SIGTERM"] as const) process.removeAllListeners(signal);
  await systemctl(system, "restart", SERVICE);
  return (await returnsAfterRollback(system, previous, timeoutMs)) ? "undone" : "undone-not-ready";
}

async function runningAddress({ system, settings }: InstallJob, { previousConfig }: Plan): Promise<HealthAddress> {
  const announced = (await findAgent(NO_ARGUMENTS, system))?.health;
  return announced ?? (previousConfig ? serviceSettings(system, previousConfig).catch(() => settings) : settings);
}

/** Keeps the binary that is to be replaced. Resolves to the program whose `install` undoes the change. */
async function keepPrevious({ system, report }: InstallJob, plan: Plan, isNodeUp: boolean): Promise<string> {
  // While a binary is on trial, the one before it is still the last that was Ready.
  const earlier = await rollbackProgram(system);
  if (earlier && binaryOf(earlier) === PREVIOUS_BINARY) return earlier;
  if (plan.packaged) return plan.runsOtherBinary && (await exists(RESTORE_PACKAGE)) ? RESTORE_PACKAGE : PACKAGED_BINARY;
  // The installed binary may have been moved into place by hand, and never have run.
  const running = `/proc/${plan.pid}/exe`;
  const unproven = plan.newBinary ? BINARY : running;
  const old = isNodeUp ? running : (await exists(LAST_GOOD_BINARY)) ? LAST_GOOD_BINARY : unproven;
  if (!(await exists(old)) || (await isSameFile(SELF, old))) return BINARY;
  if (await isSameFile(old, LAST_GOOD_BINARY)) await copyProgram(system.disk, LAST_GOOD_BINARY, PREVIOUS_BINARY, link);
  else await copyProgram(system.disk, old, PREVIOUS_BINARY);
  report({ step: "kept-previous" });
  return PREVIOUS_BINARY;
}

/** Version 0.1.0 stores no last good config. There, a device that has joined counts. */
async function hasBeenReady({ system, settings }: InstallJob): Promise<boolean> {
  if (!(await installedBinary())) return false;
  if (await exists(LAST_GOOD_CONFIG)) return true;
  return (await isBooted()) && !(await storesLastGood(system)) && exists(settings.kubeconfig);
}

/** A rollback is the `install --no-start` of the binary that comes back. */
async function isRollback({ system, start }: InstallJob): Promise<boolean> {
  const program = await rollbackProgram(system);
  return !start && program !== undefined && (await isRollbackArmed()) && isSameFile(SELF, binaryOf(program));
}

/** This process waits for the trial if the node can be Ready now. Otherwise the service's next starts take it up. */
type Trial = "none" | "awaited" | "deferred";

async function beginTrial(job: InstallJob, plan: Plan, program: string, isNodeUp: boolean): Promise<Trial> {
  const { system } = job;
  await controlDeferredTrial(system, "stop");
  await prepareRollback(system, program, plan.previousConfig);
  await deferTrial(system, plan.packaged ? PACKAGED_BINARY : BINARY, job.timeoutMs);
  const starts = job.start && (await isBooted());
  if (!starts || !(isNodeUp || (await rollbackWouldHelp(system, new AbortController().signal)))) return "deferred";
  await armRollback(system);
  // A service that keeps exiting may have started the other judge again.
  await reload(system);
  await controlDeferredTrial(system, "stop");
  return "awaited";
}

export async function install(job: InstallJob): Promise<InstallOutcome> {
  const { system, report } = job;
  const unlock = await administer(system, "install");
  const start = job.start && (await isBooted());
  const plan = await makePlan(job);
  const address = await runningAddress(job, plan);
  const isNodeUp = start && plan.pid !== 0 && (await isUp(system, address));
  if (job.onlyOnTrial && !isNodeUp && (plan.isChange || plan.pid === 0))
    throw new Error("the node is not known to be Ready, so nothing was changed.");

  const wasOnTrial = (await rollbackProgram(system)) !== undefined;
  const isOnTrial = wasOnTrial ? !(await isRollback(job)) : plan.isChange && (isNodeUp || (await hasBeenReady(job)));
  if (isOnTrial && (plan.runsOtherBinary || (plan.newBinary && !wasOnTrial)) && !(await readLastGood(system)))
    await refuseConfigUnknownTo(system, plan.pid === 0 ? BINARY : `/proc/${plan.pid}/exe`);
  const program = await keepPrevious(job, plan, isNodeUp);
  const trial = isOnTrial ? await beginTrial(job, plan, program, isNodeUp) : "none";
  if (start && !isOnTrial && program === PREVIOUS_BINARY) report({ step: "no-trial" });
  if (plan.newBinary) {
    await copyProgram(system.disk, SELF, BINARY).catch(async (error: unknown) => {
      // Nothing has been replaced, as on a full disk, so this has left nothing to undo.
      await (wasOnTrial ? controlDeferredTrial(system, "start") : endTrial(system));
      throw error;
    });
  }
  if (trial === "awaited") return (await passesTrial(job, plan)) ? "passed-trial" : undo(job, address, unlock);

  await placeFiles(job, plan);
  if (trial === "deferred") {
    // A judge that has been started meanwhile is of the binary and the trial before.
    await controlDeferredTrial(system, "stop");
    report({ step: "trial-deferred" });
  } else {
    await endTrial(system);
    const hasWayBack = (await exists(LAST_GOOD_CONFIG)) && (await lastGoodInstallation(system));
    if (!hasWayBack && !wasOnTrial) await keepAsLastGood(job, await readInstallation(system));
  }
  if (!start) return "not-started";
  return plan.isChange || isOnTrial || plan.pid === 0 ? restart(job) : "left-running";
}
