import { rmdir } from "node:fs/promises";
import { dirname, join } from "node:path";
import { UPGRADE_FOLDER } from "../agent/upgrade-history.ts";
import type { Settings } from "../config/settings.ts";
import { orMissing } from "../system/disk.ts";
import type { System } from "../system/system.ts";
import {
  BINARY,
  CLOCK_DROP_IN,
  CONTAINERD_DROP_IN,
  CRIO_DROP_IN,
  ENVIRONMENT_DROP_IN,
  exists,
  OLD_SYSTEMD_DROP_IN,
  PACKAGED_UNIT,
  PODS_DROP_IN,
  PODS_USER_DROP_IN,
  PREVIOUS_BINARY,
  UNIT,
} from "./files.ts";
import { removeGuard } from "./last-good.ts";
import { purge, refusePurgeThroughMounts } from "./purge.ts";
import { POD_UID } from "./remove-pods.ts";
import { reset } from "./reset.ts";
import { controlDeferredTrial, endTrial } from "./rollback.ts";
import { administer, isBooted, reload, SERVICE, systemctl } from "./service.ts";
import { removeTimer } from "./timer.ts";

const INSTALLED = [
  PODS_DROP_IN,
  PODS_USER_DROP_IN,
  CONTAINERD_DROP_IN,
  CRIO_DROP_IN,
  CLOCK_DROP_IN,
  OLD_SYSTEMD_DROP_IN,
  UNIT,
  PREVIOUS_BINARY,
  BINARY,
];

async function removeService(system: System): Promise<void> {
  await removeGuard(system);
  await removeTimer(system);
  for (const name of (await orMissing(system.disk.list(UPGRADE_FOLDER))) ?? [])
    await system.disk.remove(join(UPGRADE_FOLDER, name));
  await rmdir(UPGRADE_FOLDER).catch(() => {});
  await controlDeferredTrial(system, "stop");
  await endTrial(system);
  if (await exists(UNIT)) {
    if (await isBooted()) await systemctl(system, "stop", SERVICE);
    await systemctl(system, "disable", SERVICE);
  }
  for (const path of INSTALLED) await system.disk.remove(path);
  // These stay if they hold something of the operator's.
  for (const path of [
    PODS_DROP_IN,
    PODS_USER_DROP_IN,
    CONTAINERD_DROP_IN,
    CRIO_DROP_IN,
    ENVIRONMENT_DROP_IN,
    PREVIOUS_BINARY,
  ])
    await rmdir(dirname(path)).catch(() => {});
  await reload(system);
}

/** A pod's volume, which a reset unmounts. */
function isOfPods(point: string): boolean {
  return POD_UID.test(/\/pods\/([^/]+)\//.exec(point)?.[1] ?? "");
}

/** `withIdentity` removes the pods, the node's identity and the settings too. Resolves to the folders that hold something else. */
export async function uninstall(system: System, settings: Settings, withIdentity: boolean): Promise<string[]> {
  await administer(system, "uninstall");
  if (await exists(PACKAGED_UNIT)) {
    throw new Error(`limpet is installed from a package. Run: sudo dpkg --${withIdentity ? "purge" : "remove"} limpet`);
  }
  if (withIdentity) {
    await refusePurgeThroughMounts(isOfPods);
    if (await exists(settings.rootDir)) await reset(settings, system, await exists(UNIT));
  }
  await removeService(system);
  return withIdentity ? purge() : [];
}
