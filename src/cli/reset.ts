import { isOn, parseArguments, refusePositionals } from "../config/arguments.ts";
import { SETTING_FLAGS, type Settings } from "../config/settings.ts";
import { deviceSettings } from "../install/device-settings.ts";
import { isService, reset } from "../install/reset.ts";
import { administer, causeOf } from "../install/service.ts";
import { oneLine } from "../system/errors.ts";
import type { System } from "../system/system.ts";

export const HELP = `Usage: sudo limpet reset [--force]

Stops the service, removes all pods with their logs, mounts and rules, and forgets the cluster: the node's key, its
kubeconfig and the history. The data of claims and hostPaths stays, as do images, settings and the installed service.
It needs no network, and is safe to repeat. Afterwards the device can join again, or be imaged for cloning.

  --force  Do not ask first
`;

async function isConfirmed({ nodeName }: Settings, system: System): Promise<boolean> {
  system.stdout(`This removes all pods from ${nodeName}, and its identity in the cluster. Go on? [y/N] `);
  for await (const line of console) return /^y(es)?$/i.test(line.trim());
  return false;
}

export async function run(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, { ...SETTING_FLAGS, force: "switch" });
  refusePositionals(args);
  const isForced = isOn(args, "force");
  const settings = await deviceSettings(args, system);
  try {
    const stopsService = await isService(settings, system);
    if (stopsService) await administer(system, "reset");
    if (!isForced && !(await isConfirmed(settings, system))) {
      system.stderr("\nNothing was changed. To reset without the question, add --force.\n");
      return 1;
    }
    if (settings.containerRuntimeEndpoint) system.stdout("Stopping any pods, which may take a minute.\n");
    const { pods, keptCredentials } = await reset(settings, system, stopsService);
    const lines = [
      `The device is reset${pods > 0 ? `, and ${pods === 1 ? "its pod is" : `its ${pods} pods are`} removed` : ""}.`,
      stopsService && "The service is stopped until the next join or boot.",
      ...keptCredentials.map((path) => `${oneLine(path)} is yours, and stays. With it, an agent would join again.`),
      settings.hostnameOverride && "The settings still name the node. Before cloning, take hostnameOverride out.",
      `If the Node is still in the cluster, have an administrator run: kubectl delete node ${settings.nodeName}`,
    ];
    system.stdout(`${lines.filter(Boolean).join("\n")}\n`);
    return 0;
  } catch (error) {
    system.stderr(`limpet reset: ${causeOf(error)}\n`);
    return 1;
  }
}
