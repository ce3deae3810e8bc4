/** The timer that checks daily for a release. */
import { basename } from "node:path";
import upgradeUnit from "../../build/limpet-upgrade.service" with { type: "text" };
import timerUnit from "../../build/limpet-upgrade.timer" with { type: "text" };
import { at, readConfigFile } from "../config/config-error.ts";
import type { Settings } from "../config/settings.ts";
import { parsePublicKeys } from "../pki/pem.ts";
import { problemOf } from "../problems/problem.ts";
import type { System } from "../system/system.ts";
import { exists, placeText, UPGRADE_TIMER, UPGRADE_UNIT } from "./files.ts";
import { enable, isBooted, reload, systemctl } from "./service.ts";

const TIMER = basename(UPGRADE_TIMER);

/** What is wrong with the upgrade settings, for the person who is still at the device. */
export async function faultInSettings({ disk }: System, settings: Settings): Promise<string | undefined> {
  const { "upgrade.from": from, "upgrade.key": keyFile } = settings;
  if (!from) return undefined;
  if (!keyFile) return "there is no timer for upgrades, since upgrade.from needs upgrade.key. Set both.";
  try {
    const bytes = await readConfigFile(disk, "upgrade.key", keyFile);
    at(`upgrade.key (${keyFile})`, () => parsePublicKeys(bytes));
    return undefined;
  } catch (error) {
    const { message, remedy } = problemOf(error);
    return `the timer cannot upgrade this device: ${message}. ${remedy}`;
  }
}

/** `start` false leaves the start to the next boot. */
export async function addTimer(system: System, start: boolean): Promise<void> {
  await placeText(system.disk, UPGRADE_UNIT, upgradeUnit);
  await placeText(system.disk, UPGRADE_TIMER, timerUnit);
  await enable(system, TIMER, "/etc/systemd/system/timers.target.wants");
  await reload(system);
  if (start && (await isBooted())) await systemctl(system, "start", "--no-block", TIMER);
}

/** A check that is under way is left to end: this may be its own trial. */
export async function removeTimer(system: System): Promise<void> {
  if (!(await exists(UPGRADE_UNIT))) return;
  if (await exists(UPGRADE_TIMER)) {
    if (await isBooted()) await systemctl(system, "stop", TIMER);
    await systemctl(system, "disable", "--no-reload", TIMER);
  }
  for (const path of [UPGRADE_TIMER, UPGRADE_UNIT]) await placeText(system.disk, path, undefined);
  await reload(system);
}
