/** Puts this binary and its settings in place as the service. Any change to a Ready node is on trial, and is undone if it fails. */
import { NO_ARGUMENTS } from "../config/arguments.ts";
import { refuseToDropPods } from "../config/damage.ts";
import { findAgent, type HealthAddress } from "../config/running-agent.ts";
import { readConfig } from "../config/settings.ts";
import type { Cancel } from "../system/clock.ts";
import { orMissing } from "../system/disk.ts";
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
  RESTORE_PACKAGE,
  refuseMountsBelow,
  SELF,
  STATE,
} from "./files.ts";
import type { InstallJob, InstallOutcome } from "./job.ts";
import { damageInConfig, readLastGood, refuseConfigUnknownTo, serviceSettings } from "./previous-config.ts";
import { armRollback, disarmRollback, isRollbackArmed, rollBack } from "./rollback.ts";
import {
  administer,
  causeOf,
  enable,
  isBetweenRuns,
  isBooted,
  mainPid,
  recentLog,
  reload,
  SERVICE,
  systemctl,
} from "./service.ts";
import { addTimer, faultInSettings, removeTimer } from "./timer.ts";
import { becomesReady, isUp } from "./trial.ts";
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
  // Without the drop-in, systemd gives all that is in the state folder to the unprivileged user.
  if (!settings.containerRuntimeEndpoint && (await exists(PODS_DROP_IN))) {
    await refuseMountsBelow(STATE);
    await refuseToDropPods(settings, system.disk);
  }
  const units = await unitsFor(system, settings, packaged);
  const newBinary = !packaged && !(await isSameFile(SELF, BINARY));
  const pid = await mainPid(system);
  const runsOtherBinary = pid !== 0 && !(await isSameFile(SELF, `/proc/${pid}/exe`));
  // Only a bare `limpet install` says that a shortened config is meant. An upgrade or a flag would carry the damage on.
  const isUpgrade = job.onlyOnTrial || runsOtherBinary;
  const damage = job.start && (isUpgrade || change.keys.length > 0) && (await damageInConfig(system));
  if (damage) throw damage;
  const proven = (await readLastGood(system)) ?? (await readConfig(NO_ARGUMENTS, system))?.bytes ?? Buffer.alloc(0);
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

/** Whether the node is Ready with the new files. If it is not, the rollback is left armed. */
async function passesTrial(job: InstallJob, plan: Plan): Promise<boolean> {
  const { system, settings, timeoutMs, report } = job;
  const interruption = new AbortController();
  for (const signal of ["SIGINT", "SIGTERM"] as const) process.on(signal, () => interruption.abort());
  try {
    await placeFiles(job, plan);
    report({ step: "on-trial", timeoutMs });
    // The old process must be gone before an answer is believed, and a start that hangs must not outlast the timeout.
    await systemctl(system, "stop", SERVICE);
    await systemctl(system, "start", "--no-block", SERVICE);
    if (await becomesReady(system, settings, timeoutMs, interruption.signal)) {
      await disarmRollback(system);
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
  return (await becomesReady(system, previous, timeoutMs, new AbortController().signal))
    ? "undone"
    : "undone-not-ready";
}

async function runningAddress({ system, settings }: InstallJob, { previousConfig }: Plan): Promise<HealthAddress> {
  const announced = (await findAgent(NO_ARGUMENTS, system))?.health;
  return announced ?? (previousConfig ? serviceSettings(system, previousConfig).catch(() => settings) : settings);
}

/** A node stays Ready between two runs of its agent, so a change is owed its trial then too. */
async function awaitNextRun({ system, settings, timeoutMs }: InstallJob): Promise<void> {
  if (!(await isBetweenRuns(system))) return;
  await systemctl(system, "start", SERVICE).catch(() => {});
  const address = (await findAgent(NO_ARGUMENTS, system))?.health ?? settings;
  await becomesReady(system, address, timeoutMs, new AbortController().signal);
}

/** The program whose `install` undoes the change. */
async function wayBack({ packaged, newBinary, runsOtherBinary }: Plan): Promise<string> {
  if (!packaged) return newBinary && (await exists(BINARY)) ? PREVIOUS_BINARY : BINARY;
  return runsOtherBinary && (await exists(RESTORE_PACKAGE)) ? RESTORE_PACKAGE : PACKAGED_BINARY;
}

export async function install(job: InstallJob): Promise<InstallOutcome> {
  const { system, report } = job;
  const unlock = await administer(system, "install");
  const start = job.start && (await isBooted());
  if (start) await awaitNextRun(job);
  const plan = await makePlan(job);
  const address = await runningAddress(job, plan);
  // After an interrupted trial what is installed is unproven, and the way back that is laid out is still the one to keep.
  const interrupted = await isRollbackArmed();
  const wasReady = start && !interrupted && plan.isChange && plan.pid !== 0 && (await isUp(system, address));
  const onTrial = wasReady || (start && interrupted);
  if (job.onlyOnTrial && !onTrial && (plan.isChange || plan.pid === 0))
    throw new Error("the node is not known to be Ready, so nothing was changed.");
  if (wasReady && plan.runsOtherBinary && !(await readLastGood(system)))
    await refuseConfigUnknownTo(system, `/proc/${plan.pid}/exe`);

  if (plan.newBinary && !interrupted && (await exists(BINARY))) {
    await copyProgram(system.disk, BINARY, PREVIOUS_BINARY);
    report({ step: "kept-previous" });
    if (start && !onTrial) report({ step: "no-trial" });
  }
  if (wasReady) await armRollback(system, await wayBack(plan), plan.previousConfig);
  if (plan.newBinary) {
    await copyProgram(system.disk, SELF, BINARY).catch(async (error: unknown) => {
      // Nothing has been replaced, as on a full disk, so there is nothing to undo.
      if (wasReady) await disarmRollback(system);
      throw error;
    });
  }
  if (onTrial) return (await passesTrial(job, plan)) ? "passed-trial" : undo(job, address, unlock);

  await placeFiles(job, plan);
  await disarmRollback(system);
  if (!start) return "not-started";
  return plan.isChange || plan.pid === 0 ? restart(job) : "left-running";
}
