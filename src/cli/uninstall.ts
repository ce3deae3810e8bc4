/** `limpet uninstall`. */
import { rm, rmdir } from "node:fs/promises";
import { dirname } from "node:path";
import { isOn, parseArguments, refusePositionals } from "../config/arguments.ts";
import { DEFAULT_CONFIG_FILE, loadSettings } from "../config/settings.ts";
import {
  BINARY,
  exists,
  PACKAGED_UNIT,
  PODS_DROP_IN,
  PREVIOUS_BINARY,
  PRIVATE_STATE,
  refuseMounts,
  STATE,
  UNIT,
} from "../install/files.ts";
import { administer, disarmRollback, isBooted, reload, SERVICE, systemctl } from "../install/service.ts";
import { oneLine } from "../system/errors.ts";
import type { System } from "../system/system.ts";

const PURGED = [PRIVATE_STATE, STATE, dirname(DEFAULT_CONFIG_FILE)];

const HELP = `Usage: sudo limpet uninstall [--purge]

Stops the service, and removes its unit and binaries. The node's identity and settings stay.
Containers go on running, and the Node stays in the cluster: drain and delete it with kubectl.

  --purge  Also remove ${STATE}, with the node's key, and ${dirname(DEFAULT_CONFIG_FILE)}
`;

export async function runUninstall(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, { help: "switch", purge: "switch" });
  if (args.flags.has("help")) {
    system.stdout(HELP);
    return 0;
  }
  refusePositionals(args);
  const purge = isOn(args, "purge");

  return administer(system, "uninstall", async () => {
    if (await exists(PACKAGED_UNIT)) {
      throw new Error(`limpet is installed from a package. Run: sudo dpkg ${purge ? "--purge" : "--remove"} limpet`);
    }
    if (purge) await refuseMounts(PURGED);
    // Broken settings must not stand in the way of removal.
    const settings = await loadSettings(parseArguments([], {}), system).catch(() => undefined);
    await removeService(system);
    if (!purge) {
      system.stdout(`limpet is removed. Its identity stays in ${settings?.rootDir ?? STATE}.\n`);
      return 0;
    }
    // The agent may have mounted something between the first look and its stop.
    await refuseMounts(PURGED);
    for (const path of PURGED) await rm(path, { recursive: true, force: true });
    system.stdout(`limpet is removed, with ${STATE} and ${dirname(DEFAULT_CONFIG_FILE)}.\n`);
    for (const path of settings ? [settings.kubeconfig, settings.certDir] : []) {
      if (await exists(path)) system.stdout(`${oneLine(path)} lies elsewhere and is still there. Remove it by hand.\n`);
    }
    return 0;
  });
}

async function removeService(system: System): Promise<void> {
  await disarmRollback(system);
  if (await exists(UNIT)) {
    if (await isBooted()) await systemctl(system, "stop", SERVICE);
    await systemctl(system, "disable", SERVICE);
  }
  for (const path of [PODS_DROP_IN, UNIT, PREVIOUS_BINARY, BINARY]) await system.disk.remove(path);
  // These stay if they hold something of the operator's.
  for (const path of [PODS_DROP_IN, PREVIOUS_BINARY]) await rmdir(dirname(path)).catch(() => {});
  await reload(system);
}
