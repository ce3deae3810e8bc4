import type { Arguments } from "../config/arguments.ts";
import { ConfigError } from "../config/config-error.ts";
import { loadAgentSettings, namesSettings } from "../config/running-agent.ts";
import type { Settings } from "../config/settings.ts";
import type { System } from "../system/system.ts";
import { readLastGood, serviceSettings } from "./previous-config.ts";

/** The settings of the agent that a command means. A service whose config is bad runs on its last good one. */
export async function deviceSettings(args: Arguments, system: System): Promise<Settings> {
  try {
    return (await loadAgentSettings(args, system)).settings;
  } catch (error) {
    const meansService = error instanceof ConfigError && !namesSettings(args) && !system.env.LIMPET_PREFIX;
    const lastGood = meansService && (await readLastGood(system));
    if (!lastGood) throw error;
    return serviceSettings(system, lastGood);
  }
}
