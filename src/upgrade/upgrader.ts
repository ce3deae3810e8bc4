/** Decides whether a release is to be installed, and sees it through. The timer holds back where a person need not. */
import { mkdir } from "node:fs/promises";
import { basename, join } from "node:path";
import {
  type Attempts,
  failureOf,
  HISTORY_FILE,
  isPausedByBadFiles,
  readHistory,
  UPGRADE_FOLDER,
  updateHistory,
} from "../agent/upgrade-history.ts";
import { BINARY, exists, PACKAGED_UNIT, PREVIOUS_BINARY, SELF } from "../install/files.ts";
import { isRollbackArmed } from "../install/rollback.ts";
import { execute, mainPid, prepareToAdminister } from "../install/service.ts";
import { isReady } from "../install/trial.ts";
import { loadLibc } from "../system/libc.ts";
import { lockFolder } from "../system/lock.ts";
import type { System } from "../system/system.ts";
import { type Handover, handOver, type Verdict } from "./handover.ts";
import { isInRollout } from "./manifest.ts";
import type { DownloadProgress, Release } from "./release.ts";
import { BadFile } from "./release-server.ts";

export type Upgrade = Omit<Handover, "path" | "onlyOnTrial"> & { unattended: boolean; progress: DownloadProgress };
export type UpgradeOutcome = Verdict | { state: "held-back"; why: string };

const STAGED = join(UPGRADE_FOLDER, "limpet");

export async function refusePackaged(): Promise<void> {
  if (!(await exists(PACKAGED_UNIT))) return;
  throw new Error("limpet is installed from a package, so dpkg upgrades it. Run: sudo dpkg -i limpet_VERSION_ARCH.deb");
}

/** Readies this process to upgrade the service, alone. Resolves to the version that is installed. */
export async function beginUpgrade(system: System): Promise<string> {
  prepareToAdminister(system, "upgrade");
  if (!(await exists(BINARY))) {
    throw new Error(
      "limpet is not installed. To only get the binary, give --download-only PATH. Or run: sudo limpet install",
    );
  }
  await mkdir(UPGRADE_FOLDER, { recursive: true });
  if (!(await lockFolder(loadLibc(), UPGRADE_FOLDER))) throw new Error("another upgrade is running. Wait for it.");
  // Every version begins its help so. `--version` gives whatever the config has the Node report.
  return /^limpet (\S+)/.exec(await execute(system, [BINARY, "--help"]))?.[1] ?? "0.0.0";
}

/** Removes all that earlier runs left, but for the download at `kept`. */
export async function tidyUp({ disk }: System, kept = ""): Promise<void> {
  for (const name of await disk.list(UPGRADE_FOLDER)) {
    if (![HISTORY_FILE, kept].some((path) => basename(path) === name)) await disk.remove(join(UPGRADE_FOLDER, name));
  }
}

async function whyHeldBack(
  { system, settings }: Upgrade,
  release: Release,
  attempts: Attempts,
): Promise<string | undefined> {
  const failure = failureOf(attempts);
  if (failure) return `it has failed on this device: ${failure}`;
  if (attempts.state === "installed") return "this device has been taken back from it by hand";
  if (!isInRollout(release.manifest, settings.nodeName)) {
    return `it is for ${release.manifest.rolloutPercent}% of the fleet, and this device is not among them yet`;
  }
  const canTry = (await mainPid(system)) !== 0 && !(await isRollbackArmed()) && (await isReady(system, settings));
  return canTry
    ? undefined
    : "the node is not known to be Ready on its config file, so a bad version could not be undone";
}

/** The caller owes that the release is newer than what is installed. */
export async function upgradeTo(release: Release, upgrade: Upgrade): Promise<UpgradeOutcome> {
  const { system, unattended, progress } = upgrade;
  const { sha256, size } = release.build;
  const known = (await readHistory(system.disk)).release;
  let attempts: Attempts =
    known?.sha256 === sha256
      ? known
      : { version: release.manifest.version, sha256, state: "new", trials: 0, badFiles: 0, why: "" };
  const note = (change: Partial<Attempts>): Promise<void> => {
    attempts = { ...attempts, ...change };
    return updateHistory(system.disk, { release: attempts });
  };

  const why = unattended ? await whyHeldBack(upgrade, release, attempts) : undefined;
  if (why) return { state: "held-back", why };
  if (unattended && isPausedByBadFiles(attempts)) {
    await note({ badFiles: attempts.badFiles + 1 });
    throw new Error(
      `the download of ${attempts.version} was bad several times, so it is tried once a week. Upload the release again.`,
    );
  }

  if (attempts !== known) {
    await tidyUp(system);
    await note({});
  }
  await system.disk.remove(STAGED);
  // `install` copies the new binary and keeps the old, which takes the place of the one kept before.
  const spareBytes = 2 * size - Math.min(size, Bun.file(PREVIOUS_BINARY).size);
  const download = await release
    .fetch({ path: STAGED, bases: [SELF, BINARY], spareBytes }, progress)
    .catch(async (error: unknown) => {
      if (error instanceof BadFile) await note({ badFiles: attempts.badFiles + 1 });
      throw error;
    });

  // The download may have taken hours.
  const whyNow = unattended ? await whyHeldBack(upgrade, release, attempts) : undefined;
  if (whyNow) {
    await tidyUp(system, download);
    return { state: "held-back", why: whyNow };
  }
  await note({ state: "lost", trials: attempts.trials + 1, badFiles: 0, why: "the device went off during it" });
  const verdict = await handOver({ ...upgrade, path: STAGED, onlyOnTrial: unattended });
  await note({ why: "", ...verdict });
  await tidyUp(system, verdict.state === "lost" && !failureOf(attempts) ? download : "");
  return verdict;
}
