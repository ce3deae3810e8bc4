/** The way back from a failed trial. It is laid out on disk beforehand, so that it also works after a power cut. */
import { mkdir, rmdir, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import rollbackUnit from "../../build/limpet-rollback.service" with { type: "text" };
import trialUnit from "../../build/limpet-trial.service" with { type: "text" };
import { whyUndoneFile } from "../agent/undone-change.ts";
import { DEFAULT_CONFIG_FILE } from "../config/places.ts";
import { orMissing } from "../system/disk.ts";
import { removeDurably, writeDurably } from "../system/durable.ts";
import type { System } from "../system/system.ts";
import {
  BINARY,
  exists,
  PREVIOUS_BINARY,
  placeText,
  RESTORE_PACKAGE,
  ROLLBACK_UNIT,
  STARTED_WITH_SERVICE,
  TRIAL_UNIT,
} from "./files.ts";
import { attempt, ENABLED_UNITS, enable, execute, isBooted, reload, serviceProperty } from "./service.ts";

/** Longer than the unit's own limit. */
const ROLLBACK_TIMEOUT_MS = 360_000;
const CONFIG_FOLDER = dirname(DEFAULT_CONFIG_FILE);
/** The rollback unit names these two as well. */
export const PREVIOUS_CONFIG = join(CONFIG_FOLDER, ".config.yaml.previous");
export const UNDONE_CONFIG = join(CONFIG_FOLDER, "config.yaml.undone");

/** The program whose `install` undoes the change that is on trial, if one is. Each binary carries its own unit. */
export async function rollbackProgram({ disk }: System): Promise<string | undefined> {
  // A power cut at the start or the end of a trial may leave the unit with nothing that would run it.
  if (!(await isRollbackArmed()) && !(await exists(TRIAL_UNIT))) return undefined;
  const unit = await orMissing(disk.read(ROLLBACK_UNIT, 1 << 20));
  return unit && /^ExecStart=(\S+)/m.exec(unit.toString())?.[1];
}

/** The binary that runs once `program` has undone a change. */
export function binaryOf(program: string): string {
  return program === RESTORE_PACKAGE ? PREVIOUS_BINARY : program;
}

/** A rollback brings back `config`, if it is given, and has `program` install itself. */
export async function prepareRollback({ disk }: System, program: string, config: Buffer | undefined): Promise<void> {
  if (config) {
    const mode = (await orMissing(stat(DEFAULT_CONFIG_FILE)))?.mode ?? 0o644;
    await mkdir(CONFIG_FOLDER, { recursive: true });
    await writeDurably(disk, PREVIOUS_CONFIG, config, mode & 0o777);
  } else await removeDurably(disk, PREVIOUS_CONFIG);
  await placeText(disk, ROLLBACK_UNIT, rollbackUnit.replace(PREVIOUS_BINARY, program));
}

/** Whether a restart of the device undoes the change. */
export function isRollbackArmed(): Promise<boolean> {
  return exists(join(ENABLED_UNITS, basename(ROLLBACK_UNIT)));
}

async function removeTrialUnit({ disk }: System): Promise<void> {
  await removeDurably(disk, join(STARTED_WITH_SERVICE, basename(TRIAL_UNIT)));
  await rmdir(STARTED_WITH_SERVICE).catch(() => {});
  await placeText(disk, TRIAL_UNIT, undefined);
}

/** For a trial that this process waits for. If the power fails, the next boot undoes the change. */
export async function armRollback(system: System): Promise<void> {
  await enable(system, basename(ROLLBACK_UNIT));
  await removeTrialUnit(system);
}

/** For a trial that nobody waits for. Each later start of the service takes it up, and `binary` judges it. */
export async function deferTrial(system: System, binary: string, timeoutMs: number): Promise<void> {
  const text = trialUnit
    .replace(BINARY, binary)
    .replace("--timeout=2m", `--timeout=${timeoutMs}ms`)
    .replace("@RUN@", await serviceProperty(system, "InvocationID"));
  await placeText(system.disk, TRIAL_UNIT, text);
  await enable(system, basename(TRIAL_UNIT), STARTED_WITH_SERVICE);
  await removeDurably(system.disk, join(ENABLED_UNITS, basename(ROLLBACK_UNIT)));
}

/** Stops or starts the process that judges a deferred trial. With no such trial, that does nothing. */
export async function controlDeferredTrial(system: System, verb: "start" | "stop"): Promise<void> {
  if (await isBooted()) await attempt(system, ["systemctl", verb, basename(TRIAL_UNIT)]);
}

/** What is installed now stays. */
export async function endTrial(system: System): Promise<void> {
  if (!(await exists(ROLLBACK_UNIT)) && !(await exists(TRIAL_UNIT))) return;
  await removeDurably(system.disk, join(ENABLED_UNITS, basename(ROLLBACK_UNIT)));
  await removeTrialUnit(system);
  await placeText(system.disk, ROLLBACK_UNIT, undefined);
  await removeDurably(system.disk, PREVIOUS_CONFIG);
  await reload(system);
}

/** Does now what the next boot would do. The caller owes that the installer's lock is free, and tells the operator. */
export async function rollBack(system: System): Promise<{ hasRestoredConfig: boolean }> {
  const hasRestoredConfig = await exists(PREVIOUS_CONFIG);
  await reload(system);
  await execute(system, ["systemctl", "restart", basename(ROLLBACK_UNIT)], ROLLBACK_TIMEOUT_MS);
  await removeDurably(system.disk, whyUndoneFile(system.env));
  return { hasRestoredConfig };
}
