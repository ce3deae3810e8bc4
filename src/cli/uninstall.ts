/** `limpet uninstall`. */
import { dirname } from "node:path";
import { isOn, NO_ARGUMENTS, parseArguments, refusePositionals } from "../config/arguments.ts";
import { DEFAULT_CONFIG_FILE } from "../config/places.ts";
import { deviceSettings } from "../install/device-settings.ts";
import { exists, STATE } from "../install/files.ts";
import { serviceSettings } from "../install/previous-config.ts";
import { causeOf } from "../install/service.ts";
import { uninstall } from "../install/uninstaller.ts";
import { oneLine } from "../system/errors.ts";
import type { System } from "../system/system.ts";

export const HELP = `Usage: sudo limpet uninstall [--purge]

Stops the service, and removes its unit and binaries. The node's identity and settings stay.
Pods go on running, unless you first run \`limpet reset\`. The Node stays in the cluster: delete it with kubectl.

  --purge  Also remove the pods, the node's key, and limpet's other files in ${STATE} and ${dirname(DEFAULT_CONFIG_FILE)}
`;

export async function run(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, { purge: "switch" });
  refusePositionals(args);
  const purge = isOn(args, "purge");
  // Broken settings must not stand in the way of removal.
  const settings = await deviceSettings(NO_ARGUMENTS, system).catch(() => serviceSettings(system, Buffer.alloc(0)));
  if (purge && settings.containerRuntimeEndpoint) system.stdout("Stopping any pods, which may take a minute.\n");
  try {
    for (const folder of await uninstall(system, settings, purge))
      system.stdout(`${oneLine(folder)} stays, since it holds files that are not limpet's.\n`);
  } catch (error) {
    system.stderr(`limpet uninstall: ${causeOf(error)}\n`);
    return 1;
  }
  if (!purge) {
    system.stdout(`limpet is removed. Its identity stays in ${settings.rootDir}.\n`);
    if (settings.containerRuntimeEndpoint)
      system.stdout("Its pods go on running. To remove them, run a copy of limpet as: sudo ./limpet reset\n");
    return 0;
  }
  system.stdout("limpet is removed, with its identity and settings.\n");
  for (const path of [settings.kubeconfig, settings.certDir]) {
    if (await exists(path)) system.stdout(`${oneLine(path)} is still there. Remove it by hand.\n`);
  }
  return 0;
}
