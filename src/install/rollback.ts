/** The way back from an upgrade. It is laid out on disk beforehand, so that it also works after a power cut. */
import { link, mkdir, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import rollbackUnit from "../../build/limpet-rollback.service" with { type: "text" };
import { DEFAULT_CONFIG_FILE } from "../config/settings.ts";
import { type Disk, orMissing } from "../system/disk.ts";
import { removeDurably, writeDurably } from "../system/durable.ts";
import type { System } from "../system/system.ts";
import { exists, PREVIOUS_BINARY, placeText, ROLLBACK_UNIT } from "./files.ts";
import type { Job } from "./job.ts";
import { ENABLED_UNITS, enable, execute, reload, systemctl } from "./service.ts";

const CONFIG_FOLDER = dirname(DEFAULT_CONFIG_FILE);
/** The rollback unit names these two as well. */
const PREVIOUS_CONFIG = join(CONFIG_FOLDER, ".config.yaml.previous");
export const UNDONE_CONFIG = join(CONFIG_FOLDER, "config.yaml.undone");

/** A power cut may leave the unit's file without its link, and then it does nothing. */
export function isRollbackArmed(): Promise<boolean> {
  return exists(join(ENABLED_UNITS, basename(ROLLBACK_UNIT)));
}

/** From now until `disarmRollback`, a restart of the device brings back the previous binary, and `config` if it is given. */
export async function armRollback(system: System, config: Buffer | undefined): Promise<void> {
  const { disk } = system;
  if (config) {
    const mode = (await orMissing(stat(DEFAULT_CONFIG_FILE)))?.mode ?? 0o644;
    await mkdir(CONFIG_FOLDER, { recursive: true });
    await writeDurably(disk, PREVIOUS_CONFIG, config, mode & 0o777);
  } else if (!(await isRollbackArmed())) await removeDurably(disk, PREVIOUS_CONFIG);
  await placeText(disk, ROLLBACK_UNIT, rollbackUnit);
  await enable(system, basename(ROLLBACK_UNIT));
}

export async function disarmRollback(system: System): Promise<void> {
  if (!(await exists(ROLLBACK_UNIT))) return;
  await systemctl(system, "disable", "--no-reload", basename(ROLLBACK_UNIT));
  await placeText(system.disk, ROLLBACK_UNIT, undefined);
  await removeDurably(system.disk, PREVIOUS_CONFIG);
  await reload(system);
}

/** Says whether there was a config to put back. */
async function restoreConfig(disk: Disk): Promise<boolean> {
  if (!(await exists(PREVIOUS_CONFIG))) return false;
  await disk.remove(UNDONE_CONFIG);
  await orMissing(link(DEFAULT_CONFIG_FILE, UNDONE_CONFIG));
  await disk.rename(PREVIOUS_CONFIG, DEFAULT_CONFIG_FILE);
  await disk.sync(CONFIG_FOLDER);
  return true;
}

/** Each binary carries its own unit, so the previous one puts itself back. The caller owes that the lock is free for it. */
export async function rollBack({ system, report }: Job): Promise<void> {
  report({ step: "going-back" });
  if (await restoreConfig(system.disk)) report({ step: "config-restored" });
  const [itsWords = ""] = (await execute(system, [PREVIOUS_BINARY, "install", "--no-start"])).split("\n");
  report({ step: "previous-installed", itsWords });
}
