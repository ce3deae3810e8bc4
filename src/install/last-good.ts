/** Keeps the installation with which the node was last Ready, and puts it back. Only root may read its texts. */
import { mkdir, rm, statfs } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import guardPath from "../../build/limpet-guard.path" with { type: "text" };
import guardUnit from "../../build/limpet-guard.service" with { type: "text" };
import { removeDurably, writeDurably } from "../system/durable.ts";
import { StateFile } from "../system/state-file.ts";
import type { System } from "../system/system.ts";
import {
  copyProgram,
  ENVIRONMENT_DROP_IN,
  exists,
  GUARD_PATH_UNIT,
  GUARD_UNIT,
  isSameFile,
  LAST_GOOD_BINARY,
  LAST_GOOD_ENVIRONMENT,
  OWN_UNITS,
  placeText,
  refuseMountsBelow,
  STARTED_WITH_SERVICE,
  STATE,
} from "./files.ts";
import { Installation, readEnvironment, stampOf } from "./installation.ts";
import { overrideEnvironment, removeOverride } from "./last-good-environment.ts";
import { enable, isBooted, reload, systemctl } from "./service.ts";
import { runsAsRoot } from "./service-copy.ts";

const FOLDER = dirname(LAST_GOOD_BINARY);
const MAX_BYTES = 16 << 20;
/** Exists from a change by hand until the next boot. */
const CHANGED_THIS_BOOT = "/run/limpet-install/changed";

function recordFile({ disk }: System): StateFile<Installation> {
  return new StateFile(disk, join(FOLDER, "installation.json"), Installation, { maxBytes: MAX_BYTES });
}

/** The installation before the changes by hand that have not been through a boot yet. */
function beforeBootFile({ disk }: System): StateFile<Installation> {
  return new StateFile(disk, join(FOLDER, "before-boot.json"), Installation, { maxBytes: MAX_BYTES });
}

/** A damaged record counts as none, and the next start that works replaces it. */
export async function lastGoodInstallation(system: System): Promise<Installation | undefined> {
  const stored = recordFile(system).read();
  const good = await stored.catch(() => undefined);
  return (await exists(LAST_GOOD_BINARY)) ? good : undefined;
}

export async function keepUntilBoot(system: System, good: Installation): Promise<void> {
  const file = beforeBootFile(system);
  await Bun.write(CHANGED_THIS_BOOT, "");
  if (!(await exists(file.path))) await file.write(good);
}

/** `present` with the operator's files as they were before the changes that this boot is the first to use. */
export async function keptBeforeBoot(system: System, present: Installation): Promise<Installation | undefined> {
  const stored = beforeBootFile(system).read();
  const before = await stored.catch(() => undefined);
  if (!before || (await exists(CHANGED_THIS_BOOT))) return undefined;
  const files = [
    ...Object.entries(before.files).filter(([path]) => !OWN_UNITS.includes(path)),
    ...Object.entries(present.files).filter(([path]) => OWN_UNITS.includes(path)),
  ];
  return { ...before, binary: present.binary, files: Object.fromEntries(files) };
}

export function endBootTrial(system: System): Promise<void> {
  return beforeBootFile(system).remove();
}

/** The texts may hold secrets that the operator has since removed, as before making an image. */
export async function forgetInstallation(system: System): Promise<void> {
  await removeOverride(system);
  await endBootTrial(system);
  await recordFile(system).remove();
  await removeDurably(system.disk, LAST_GOOD_ENVIRONMENT);
}

async function addGuard(system: System): Promise<void> {
  const placed = [
    await placeText(system.disk, GUARD_UNIT, guardUnit),
    await placeText(system.disk, GUARD_PATH_UNIT, guardPath),
  ];
  if (!placed.includes(true) && (await exists(join(STARTED_WITH_SERVICE, basename(GUARD_UNIT))))) return;
  await enable(system, basename(GUARD_UNIT));
  await system.disk.sync(STARTED_WITH_SERVICE);
  await reload(system);
  if (await isBooted()) await systemctl(system, "start", "--no-block", basename(GUARD_PATH_UNIT));
}

export async function removeGuard(system: System): Promise<void> {
  const units = [GUARD_PATH_UNIT, GUARD_UNIT];
  for (const path of units) {
    if (!(await exists(path))) continue;
    if (await isBooted()) await systemctl(system, "stop", basename(path));
    await systemctl(system, "disable", "--no-reload", basename(path));
  }
  for (const path of [...units, ENVIRONMENT_DROP_IN]) await system.disk.remove(path);
  await rm(FOLDER, { recursive: true, force: true });
}

function isRunnable(path: string): boolean {
  return Bun.which(path) !== null;
}

/** A copy, since `cp` onto the installed binary would write through a link. */
async function storeBinary({ disk }: System, path: string): Promise<void> {
  if (isRunnable(LAST_GOOD_BINARY) && (await isSameFile(path, LAST_GOOD_BINARY))) return;
  // A copy that cannot fit would fill the disk under the pods, at every try.
  const { bfree, bsize } = await statfs(FOLDER);
  if (bfree * bsize < Bun.file(path).size) throw Object.assign(new Error(), { code: "ENOSPC", path: FOLDER });
  await copyProgram(disk, path, LAST_GOOD_BINARY);
}

/** Does nothing if the binary has been replaced since `proven` was read. The next run judges that one. */
export async function storeInstallation(system: System, proven: Installation): Promise<void> {
  if ((await stampOf(proven.binary.path)) !== proven.binary.stamp) return;
  await mkdir(FOLDER, { recursive: true });
  await addGuard(system);
  await storeBinary(system, proven.binary.path);
  await recordFile(system).write(proven);
}

function changedFiles(good: Installation, present: Installation): string[] {
  const paths = Object.keys({ ...good.files, ...present.files });
  return paths.filter((path) => good.files[path]?.base64 !== present.files[path]?.base64);
}

async function hasOtherBinary(good: Installation, { binary }: Installation): Promise<boolean> {
  if (binary.stamp === good.binary.stamp) return false;
  return !isRunnable(good.binary.path) || !(await isSameFile(LAST_GOOD_BINARY, good.binary.path));
}

/** What `restoreInstallation` would put back, for a person to read. */
export async function changesSince(good: Installation, present: Installation): Promise<string[]> {
  return [
    ...((await hasOtherBinary(good, present)) ? [good.binary.path] : []),
    ...changedFiles(good, present),
    ...(good.environment === present.environment ? [] : ["the environment files"]),
  ];
}

async function restoreFile({ disk }: System, path: string, good: Installation, present: Installation): Promise<void> {
  const [before, now] = [good.files[path], present.files[path]];
  if (!before) {
    await disk.rename(path, `${path}.undone`);
    return disk.sync(dirname(path));
  }
  // The file is replaced in one step, since a unit that is gone is taken for one that was removed on purpose.
  if (now) await writeDurably(disk, `${path}.undone`, Buffer.from(now.base64, "base64"), now.mode);
  await mkdir(dirname(path), { recursive: true });
  await writeDurably(disk, path, Buffer.from(before.base64, "base64"), before.mode);
}

/** Safe to repeat. Each of the operator's files that gives way stays as NAME.undone. The caller restarts the service. */
export async function restoreInstallation(system: System, good: Installation, present: Installation): Promise<void> {
  const { disk } = system;
  // systemd would give all that is in the state folder to the unprivileged user.
  if (runsAsRoot(present.unitText) && !runsAsRoot(good.unitText)) await refuseMountsBelow(STATE);
  if (await hasOtherBinary(good, present)) {
    // A copy onto a full disk is one way to break it, and leaves no room for a second file.
    await removeDurably(disk, good.binary.path);
    await copyProgram(disk, LAST_GOOD_BINARY, good.binary.path);
  }
  for (const path of changedFiles(good, present)) await restoreFile(system, path, good, present);
  await reload(system);
  if ((await readEnvironment(system)) !== good.environment) await overrideEnvironment(system, good);
}
