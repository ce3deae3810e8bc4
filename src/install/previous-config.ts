/** The config with which the node was last Ready, which a failed trial brings back. */
import { constants, open } from "node:fs/promises";
import { NO_ARGUMENTS } from "../config/arguments.ts";
import { ConfigError } from "../config/config-error.ts";
import { damageIn } from "../config/damage.ts";
import { DEFAULT_CONFIG_FILE } from "../config/places.ts";
import { readConfig, type Settings, settingsOf } from "../config/settings.ts";
import type { System } from "../system/system.ts";
import { MAX_FILE_BYTES } from "../values/yaml.ts";
import { LAST_GOOD_CONFIG } from "./files.ts";
import { attempt, serviceProperty } from "./service.ts";

export async function storesLastGood(system: System): Promise<boolean> {
  return (await serviceProperty(system, "Environment")).includes(LAST_GOOD_CONFIG);
}

export async function readLastGood(system: System): Promise<Buffer | undefined> {
  // Under a unit that does not name it, the file is left from before a downgrade.
  if (!(await storesLastGood(system))) return undefined;
  // The unprivileged agent owns that folder, so root follows no link there.
  const flags = constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK;
  await using file = await open(LAST_GOOD_CONFIG, flags).catch(() => undefined);
  const stats = await file?.stat();
  return stats?.isFile() && stats.size <= MAX_FILE_BYTES ? await file?.readFile() : undefined;
}

export function serviceSettings(system: System, bytes: Buffer): Promise<Settings> {
  return settingsOf({ args: NO_ARGUMENTS, config: { path: DEFAULT_CONFIG_FILE, bytes }, dropIns: [] }, system);
}

/** Why the service would take its config file for a damaged one. */
export async function damageInConfig(system: System): Promise<ConfigError | undefined> {
  const [config, good] = [await readConfig(NO_ARGUMENTS, system), await readLastGood(system)];
  // A later version may have stored keys that this one does not know.
  const isKnown = good && (await serviceSettings(system, good).catch(() => undefined));
  return isKnown ? damageIn(config ?? { path: DEFAULT_CONFIG_FILE, bytes: Buffer.alloc(0) }, good) : undefined;
}

/** With no last good config, the file itself goes back with the running binary, which must therefore accept it. */
export async function refuseConfigUnknownTo(system: System, binary: string): Promise<void> {
  const { exit, stderr } = await attempt(system, [binary, "wait", "--timeout=0s"]);
  if (exit !== 2 || !stderr.includes(DEFAULT_CONFIG_FILE)) return;
  throw new ConfigError(
    DEFAULT_CONFIG_FILE,
    `the running version refuses it (${stderr.trim()}), so a failed upgrade could not be undone`,
    "Upgrade first, and then add the new keys.",
  );
}
