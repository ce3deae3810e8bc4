/** The environments that an agent has, had or would get. A stopped one's values are still in its log and its history. */
import { join } from "node:path";
import { lastGoodVariables } from "../agent/last-good-config.ts";
import type { Settings } from "../config/settings.ts";
import { LAST_GOOD_CONFIG } from "../install/files.ts";
import { environmentFiles, systemctl } from "../install/service.ts";
import type { System } from "../system/system.ts";

function unquote(text: string): string {
  return text.replace(/^(["'])(.*)\1$/s, "$2").replace(/\\(["\\$`])/g, "$1");
}

function variablesOf(assignments: string[]): System["env"][] {
  return assignments.flatMap((each) => {
    const [, name, value = ""] = /^\s*(\w+)\s*=(.*)/s.exec(each) ?? [];
    return name ? [{ [name]: unquote(value.trim()) }] : [];
  });
}

/** Those of its `Environment=` and `EnvironmentFile=` lines. */
export async function environmentsOfUnit(unit: string, system: System): Promise<System["env"][]> {
  const shown = await systemctl(system, "show", "--value", "--property=Environment", unit).catch(() => "");
  const assignments = (shown.match(/"(\\.|[^"\\])*"|\S+/g) ?? []).map(unquote);
  for (const bytes of await environmentFiles(system, unit).catch(() => []))
    assignments.push(...bytes.toString().split("\n"));
  return variablesOf(assignments);
}

/** An agent that has fallen back runs with these, and not with those of its process. */
export function lastGoodEnvironments(settings: Settings | undefined, system: System): Promise<System["env"][]> {
  const files = settings ? [join(settings.kubeletDir, "last-good-config.yaml")] : [];
  if (!system.env.LIMPET_PREFIX) files.push(LAST_GOOD_CONFIG);
  return Promise.all(files.map((file) => lastGoodVariables(system, file)));
}
