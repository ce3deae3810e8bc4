import { rm } from "node:fs/promises";
import { join } from "node:path";
import { removeDurably } from "../system/durable.ts";
import type { System } from "../system/system.ts";
import { CNI_FILE, USUAL_CONF_DIR } from "./cni-config.ts";
import { Firewall } from "./firewall.ts";
import { RUN_FOLDER, SERVICES_FILE, STATE_FILE, stateFile } from "./network-state.ts";

type RemovalSystem = Pick<System, "clock" | "disk" | "run" | "env">;

/** Leaves the state file, which says that this is still to be done, and the leases of pods that still run. */
export async function dismantle(system: RemovalSystem, rootDir: string, signal: AbortSignal): Promise<void> {
  const { disk } = system;
  const stored = await stateFile(disk, rootDir)
    .read()
    .catch(() => ({ cniConfigFile: join(USUAL_CONF_DIR, CNI_FILE) }));
  if (stored?.cniConfigFile) await removeDurably(disk, stored.cniConfigFile);
  await removeDurably(disk, join(rootDir, SERVICES_FILE));
  await new Firewall(system).clear(signal);
}

export function removeLeases(): Promise<void> {
  return rm(RUN_FOLDER, { recursive: true, force: true });
}

/** Removes the rules, routes, CNI config and stored files. On a device that never had them it does nothing. */
export async function removePodNetwork(system: RemovalSystem, rootDir: string): Promise<void> {
  if (!(await system.disk.list(rootDir).catch((): string[] => [])).includes(STATE_FILE)) return;
  await dismantle(system, rootDir, new AbortController().signal);
  await removeLeases();
  await stateFile(system.disk, rootDir).remove();
}
