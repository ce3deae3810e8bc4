/** The way back from a failed trial. It is laid out on disk beforehand, so that it also works after a power cut. */
import { mkdir, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import rollbackUnit from "../../build/limpet-rollback.service" with { type: "text" };
import { DEFAULT_CONFIG_FILE } from "../config/places.ts";
import { orMissing } from "../system/disk.ts";
import { removeDurably, writeDurably } from "../system/durable.ts";
import type { System } from "../system/system.ts";
import { exists, PREVIOUS_BINARY, placeText, ROLLBACK_UNIT } from "./files.ts";
import { ENABLED_UNITS, enable, reload, systemctl } from "./service.ts";

const CONFIG_FOLDER = dirname(DEFAULT_CONFIG_FILE);
/** The rollback unit names these two as well. */
const PREVIOUS_CONFIG = join(CONFIG_FOLDER, ".config.yaml.previous");
export const UNDONE_CONFIG = join(CONFIG_FOLDER, "config.yaml.undone");

/** A power cut may leave the unit's file without its link, and then it does nothing. */
export function isRollbackArmed(): Promise<boolean> {
  return exists(join(ENABLED_UNITS, basename(ROLLBACK_UNIT)));
}

/**
 * From now until `disarmRollback`, a restart of the device brings back `config`, if it is given, and has `program`
 * install itself. Each binary carries its own unit.
 */
export async function armRollback(system: System, program: string, config: Buffer | undefined): Promise<void> {
  const { disk } = system;
  if (config) {
    const mode = (await orMissing(stat(DEFAULT_CONFIG_FILE)))?.mode ?? 0o644;
    await mkdir(CONFIG_FOLDER, { recursive: true });
    await writeDurably(disk, PREVIOUS_CONFIG, config, mode & 0o777);
  } else await removeDurably(disk, PREVIOUS_CONFIG);
  await placeText(disk, ROLLBACK_UNIT, rollbackUnit.replace(PREVIOUS_BINARY, program));
  await enable(system, basename(ROLLBACK_UNIT));
}

export async function disarmRollback(system: System): Promise<void> {
  if (!(await exists(ROLLBACK_UNIT))) return;
  await systemctl(system, "disable", "--no-reload", basename(ROLLBACK_UNIT));
  await placeText(system.disk, ROLLBACK_UNIT, undefined);
  await removeDurably(system.disk, PREVIOUS_CONFIG);
  await reload(system);
}

/** Does now what the next boot would do. The caller owes that the installer's lock is free. */
export async function rollBack(system: System): Promise<{ hasRestoredConfig: boolean }> {
  const hasRestoredConfig = await exists(PREVIOUS_CONFIG);
  await reload(system);
  await systemctl(system, "restart", basename(ROLLBACK_UNIT));
  return { hasRestoredConfig };
}
