import { rm, rmdir } from "node:fs/promises";
import { dirname } from "node:path";
import { UPGRADE_FOLDER } from "../agent/upgrade-history.ts";
import { DEFAULT_CONFIG_FILE } from "../config/settings.ts";
import type { System } from "../system/system.ts";
import {
  BINARY,
  CLOCK_DROP_IN,
  CONTAINER_DROP_INS,
  exists,
  OLD_SYSTEMD_DROP_IN,
  PACKAGED_UNIT,
  PODS_DROP_IN,
  PREVIOUS_BINARY,
  PRIVATE_STATE,
  refuseMounts,
  STATE,
  UNIT,
} from "./files.ts";
import { disarmRollback } from "./rollback.ts";
import { administer, isBooted, reload, SERVICE, systemctl } from "./service.ts";
import { removeTimer } from "./timer.ts";

const INSTALLED = [
  PODS_DROP_IN,
  ...CONTAINER_DROP_INS,
  CLOCK_DROP_IN,
  OLD_SYSTEMD_DROP_IN,
  UNIT,
  PREVIOUS_BINARY,
  BINARY,
];
const PURGED = [PRIVATE_STATE, STATE, dirname(DEFAULT_CONFIG_FILE)];

async function removeService(system: System): Promise<void> {
  await removeTimer(system);
  await rm(UPGRADE_FOLDER, { recursive: true, force: true });
  await disarmRollback(system);
  if (await exists(UNIT)) {
    if (await isBooted()) await systemctl(system, "stop", SERVICE);
    await systemctl(system, "disable", SERVICE);
  }
  for (const path of INSTALLED) await system.disk.remove(path);
  // These stay if they hold something of the operator's.
  for (const path of [PODS_DROP_IN, ...CONTAINER_DROP_INS, PREVIOUS_BINARY]) await rmdir(dirname(path)).catch(() => {});
  await reload(system);
}

/** `purge` removes the node's identity and settings too. */
export async function uninstall(system: System, purge: boolean): Promise<void> {
  await administer(system, "uninstall");
  if (await exists(PACKAGED_UNIT)) {
    throw new Error(`limpet is installed from a package. Run: sudo dpkg ${purge ? "--purge" : "--remove"} limpet`);
  }
  if (purge) await refuseMounts(PURGED);
  await removeService(system);
  if (!purge) return;
  // The agent may have mounted something between the first look and its stop.
  await refuseMounts(PURGED);
  for (const path of PURGED) await rm(path, { recursive: true, force: true });
}
