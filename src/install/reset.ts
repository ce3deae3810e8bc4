/** `limpet reset`: makes the device what it was before it joined. The service and the settings stay. */
import { rm, rmdir } from "node:fs/promises";
import { dirname, join } from "node:path";
import { claimRootFolder, resetMarker } from "../agent/root-folder.ts";
import { whyUndoneFile } from "../agent/undone-change.ts";
import { NO_ARGUMENTS } from "../config/arguments.ts";
import type { Settings } from "../config/settings.ts";
import { openIdentityFiles } from "../identity/files.ts";
import { removePodNetwork } from "../network/remove.ts";
import { hasCode } from "../problems/problem.ts";
import { orMissing } from "../system/disk.ts";
import { removeDurably, writeDurably } from "../system/durable.ts";
import { loadLibc } from "../system/libc.ts";
import { isUnder } from "../system/mount-table.ts";
import type { System } from "../system/system.ts";
import { deviceSettings } from "./device-settings.ts";
import { exists, installedBinary, refuseMounts } from "./files.ts";
import { forgetInstallation } from "./last-good.ts";
import { OWN_CERTIFICATES, OWN_LAST_GOOD, OWN_STATE, ownEntries } from "./purge.ts";
import { reachRuntime, removePods } from "./remove-pods.ts";
import { controlDeferredTrial, endTrial } from "./rollback.ts";
import { isBooted, SERVICE, systemctl } from "./service.ts";

export interface ResetOutcome {
  pods: number;
  /** Files that the operator supplied, and with which an agent would find the cluster again. */
  keptCredentials: string[];
}

/** Whether those are the settings of the installed service, and not of an agent that is run by hand. */
export async function isService(settings: Settings, system: System): Promise<boolean> {
  if (system.env.LIMPET_PREFIX || !(await installedBinary())) return false;
  const own = await deviceSettings(NO_ARGUMENTS, system).catch(() => settings);
  return own.rootDir === settings.rootDir;
}

async function removeOwn({ disk }: System, folder: string, globs: string[]): Promise<void> {
  for (const entry of await ownEntries(folder, globs)) {
    await refuseMounts((point) => isUnder(entry, point));
    await rm(entry, { recursive: true, force: true });
  }
  await orMissing(disk.sync(folder));
}

/** A kubeconfig outside the state folder is the operator's own, unless it leads to limpet's certificate. */
async function removeIdentity(settings: Settings, system: System): Promise<string[]> {
  const { kubeconfig, store } = await openIdentityFiles(settings, system);
  const certificate = (await kubeconfig.load().catch(() => undefined))?.config.user.pair?.certificate;
  const leadsToStore = certificate?.kind === "file" && certificate.path === store.currentPath;
  // The keys go first, since the kubeconfig may be all that says where they are.
  for (const folder of new Set([store.folder, settings.certDir])) await removeOwn(system, folder, OWN_CERTIFICATES);
  if (leadsToStore || dirname(kubeconfig.path) === settings.rootDir) {
    for (const suffix of [".previous", ""]) await removeDurably(system.disk, kubeconfig.path + suffix);
  }
  const kept: string[] = [];
  for (const path of [settings.kubeconfig, settings.bootstrapKubeconfig ?? []].flat())
    if (await exists(path)) kept.push(path);
  return kept;
}

/** Safe to repeat. An agent that finds it unfinished finishes it, before it does anything else. */
export async function reset(settings: Settings, system: System, stopsService: boolean): Promise<ResetOutcome> {
  const { rootDir } = settings;
  const runtime = await reachRuntime(settings, system);
  if (stopsService && (await isBooted())) await systemctl(system, "stop", SERVICE);
  if (stopsService) {
    // A device that has not joined cannot pass a trial.
    await controlDeferredTrial(system, "stop");
    await endTrial(system);
    await forgetInstallation(system);
    await removeDurably(system.disk, whyUndoneFile(system.env));
  }
  const unlock = await claimRootFolder(rootDir, system, loadLibc(), new AbortController().signal).catch((error) => {
    if (!hasCode(error, "agent-running")) throw error;
    throw new Error(`an agent is running on ${rootDir}, so nothing was changed. Stop it, and run this again.`);
  });
  try {
    await writeDurably(system.disk, resetMarker(rootDir), "");
    const keptCredentials = await removeIdentity(settings, system);
    const pods = await removePods(settings, system, runtime);
    await removePodNetwork(system, rootDir);
    await removeOwn(system, rootDir, OWN_STATE);
    await removeOwn(system, settings.kubeletDir, OWN_LAST_GOOD);
    for (const folder of [join(rootDir, "pods"), join(rootDir, "pki"), join(settings.kubeletDir, "pki")])
      await rmdir(folder).catch(() => {});
    await removeDurably(system.disk, resetMarker(rootDir));
    return { pods, keptCredentials };
  } finally {
    runtime?.close();
    unlock();
  }
}
