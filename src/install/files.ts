/** Where an installed limpet lives, and how those files are replaced. */
import type { Stats } from "node:fs";
import { chmod, copyFile, type link, mkdir, open, realpath, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { type Disk, orMissing } from "../system/disk.ts";
import { removeDurably, writeDurably } from "../system/durable.ts";
import { oneLine } from "../system/errors.ts";
import { mountTable } from "../system/mount-table.ts";

export const BINARY = "/usr/local/bin/limpet";
export const PREVIOUS_BINARY = "/usr/local/lib/limpet/previous";
export const LAST_GOOD_BINARY = "/usr/local/lib/limpet/last-good/limpet";
export const LAST_GOOD_ENVIRONMENT = "/usr/local/lib/limpet/last-good/environment";
export const UNIT = "/etc/systemd/system/limpet.service";
export const STARTED_WITH_SERVICE = `${UNIT}.wants`;
export const PODS_DROP_IN = "/etc/systemd/system/limpet.service.d/10-pods.conf";
export const PODS_USER_DROP_IN = "/usr/local/lib/systemd/system/limpet.service.d/zz-pods-user.conf";
/** A name that ends in a dash stands for every unit that starts with it. */
export const CONTAINERD_DROP_IN = "/etc/systemd/system/cri-containerd-.scope.d/10-limpet.conf";
export const CRIO_DROP_IN = "/etc/systemd/system/crio-.scope.d/10-limpet.conf";
export const CLOCK_DROP_IN = "/etc/systemd/system/limpet.service.d/10-set-clock.conf";
export const OLD_SYSTEMD_DROP_IN = "/etc/systemd/system/limpet.service.d/20-old-systemd.conf";
/** Stands in for environment files that failed their trial. It comes last, and a reboot gives those files another try. */
export const ENVIRONMENT_DROP_IN = "/run/systemd/system/limpet.service.d/zz-last-good-environment.conf";
export const GUARD_UNIT = "/etc/systemd/system/limpet-guard.service";
export const GUARD_PATH_UNIT = "/etc/systemd/system/limpet-guard.path";
export const ROLLBACK_UNIT = "/etc/systemd/system/limpet-rollback.service";
export const TRIAL_UNIT = "/etc/systemd/system/limpet-trial.service";
export const UPGRADE_UNIT = "/etc/systemd/system/limpet-upgrade.service";
export const UPGRADE_TIMER = "/etc/systemd/system/limpet-upgrade.timer";
export const STATE = "/var/lib/limpet";
/** The unit names it to the agent. */
export const LAST_GOOD_CONFIG = "/var/lib/limpet/last-good-config.yaml";
/** systemd keeps an unprivileged service's state here, and makes STATE a link to it. */
export const PRIVATE_STATE = "/var/lib/private/limpet";
/** The .deb's binary. That package has a unit of its own, and dpkg looks after both. */
export const PACKAGED_BINARY = "/usr/bin/limpet";
export const PACKAGED_UNIT = "/usr/lib/systemd/system/limpet.service";
/** The service's files that `install` or the package replaces. */
export const OWN_UNITS = [UNIT, PACKAGED_UNIT, PODS_DROP_IN, PODS_USER_DROP_IN, CLOCK_DROP_IN, OLD_SYSTEMD_DROP_IN];
/** The package's preinst leaves this script, which puts back the binary and unit that an upgrade replaces. */
export const RESTORE_PACKAGE = "/usr/local/lib/limpet/restore-package";
/** This process's executable, even after its name has been given to another file. */
export const SELF = "/proc/self/exe";

export async function exists(path: string): Promise<boolean> {
  return (await orMissing(stat(path))) !== undefined;
}

/** Read through one buffer, since a device may have less free memory than the binary is long. */
export async function digest(path: string): Promise<string> {
  const hash = new Bun.CryptoHasher("sha256");
  await using file = await open(path);
  const space = Buffer.alloc(256 << 10);
  for (;;) {
    const { bytesRead } = await file.read(space, 0, space.length);
    if (bytesRead === 0) return hash.digest("hex");
    hash.update(space.subarray(0, bytesRead));
  }
}

/** Reading a binary takes seconds on a slow card, so no state of a file is read twice. */
const digests = new Map<string, string>();

async function digestOnce(path: string, { dev, ino, ctimeMs }: Stats): Promise<string> {
  const key = `${dev} ${ino} ${ctimeMs}`;
  const found = digests.get(key) ?? (await digest(path));
  digests.set(key, found);
  return found;
}

export async function isSameFile(original: string, path: string): Promise<boolean> {
  const [one, other] = [await stat(original), await orMissing(stat(path))];
  if (one.size !== other?.size) return false;
  if (one.dev === other.dev && one.ino === other.ino) return true;
  return (await orMissing(digestOnce(path, other))) === (await digestOnce(original, one));
}

/**
 * Replaces `to` whole or not at all, even across a power cut, and without disturbing a process that runs it.
 * `copy` may be `link`, if neither file is ever written in place.
 */
export async function copyProgram(disk: Disk, from: string, to: string, copy: typeof link = copyFile): Promise<void> {
  const scratch = join(dirname(to), `.${basename(to)}.tmp`);
  await mkdir(dirname(to), { recursive: true });
  try {
    await disk.remove(scratch);
    await copy(from, scratch);
    await chmod(scratch, 0o755);
    await disk.sync(scratch);
    await disk.rename(scratch, to);
  } finally {
    await disk.remove(scratch);
  }
  await disk.sync(dirname(to));
  await disk.sync(dirname(dirname(to)));
}

/** Gives a file that text, or removes it for `undefined`. Returns whether that changed anything. */
export async function placeText(disk: Disk, path: string, text: string | undefined): Promise<boolean> {
  if ((await orMissing(disk.read(path, 1 << 20)))?.toString() === text) return false;
  if (text === undefined) {
    await removeDurably(disk, path);
  } else {
    await mkdir(dirname(path), { recursive: true });
    await writeDurably(disk, path, text, 0o644);
  }
  return true;
}

/** The binary that the service runs, if there is a service. */
export async function installedBinary(): Promise<string | undefined> {
  if (await exists(PACKAGED_UNIT)) return PACKAGED_BINARY;
  return (await exists(UNIT)) && (await exists(BINARY)) ? BINARY : undefined;
}

/** A pod's volume may be a bind mount of the host's own data, which a recursive removal or chown would harm. */
export async function refuseMounts(isInTheWay: (point: string) => boolean): Promise<void> {
  const mounted = (await mountTable()).map(({ point }) => point).find(isInTheWay);
  if (mounted) {
    throw new Error(
      `${oneLine(mounted)} is still mounted. Unmount it, or remove all pods with limpet reset, and run this again.`,
    );
  }
}

export async function refuseMountsBelow(folder: string): Promise<void> {
  const real = await orMissing(realpath(folder));
  if (real) await refuseMounts((point) => point.startsWith(`${real}/`));
}
