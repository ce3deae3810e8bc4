/** Stands in for environment files that failed their trial. Other services may read those too, so they stay as they are. */
import { orMissing } from "../system/disk.ts";
import { writeDurably } from "../system/durable.ts";
import type { System } from "../system/system.ts";
import { ENVIRONMENT_DROP_IN, LAST_GOOD_ENVIRONMENT, placeText } from "./files.ts";
import { type Installation, readUnitText, stampOf } from "./installation.ts";
import { pathsMatching, reload } from "./service.ts";

/** Lines for a unit's end, which give it the variables that its environment files had. */
export async function lastGoodEnvironment({ disk }: System, good: Installation): Promise<string> {
  await writeDurably(disk, LAST_GOOD_ENVIRONMENT, Buffer.from(good.environment, "base64"));
  return `[Service]\nEnvironmentFile=\nEnvironmentFile=${LAST_GOOD_ENVIRONMENT}\n`;
}

/** A comment that differs once the operator's files, or the lines that name them, have been changed. */
async function markOfOwnFiles(system: System): Promise<string> {
  const stamps: string[] = [];
  for (const [, pattern = ""] of (await readUnitText(system)).matchAll(/^\s*EnvironmentFile\s*=\s*-?(\/.*?)\s*$/gm)) {
    if (pattern === LAST_GOOD_ENVIRONMENT) continue;
    for (const path of await pathsMatching(pattern)) stamps.push(path, await stampOf(path));
  }
  return `# limpet-guard removes this once the environment files have changed (${Bun.hash(stamps.join())}).\n`;
}

export async function overrideEnvironment(system: System, good: Installation): Promise<void> {
  const text = (await markOfOwnFiles(system)) + (await lastGoodEnvironment(system, good));
  await placeText(system.disk, ENVIRONMENT_DROP_IN, text);
  await reload(system);
}

/** Whether the service is given old variables, though the files that failed have been changed since. */
export async function isOverrideOutdated(system: System): Promise<boolean> {
  const text = (await orMissing(system.disk.read(ENVIRONMENT_DROP_IN, 1 << 20)))?.toString();
  return text !== undefined && !text.startsWith(await markOfOwnFiles(system));
}

export async function removeOverride(system: System): Promise<void> {
  if (await placeText(system.disk, ENVIRONMENT_DROP_IN, undefined)) await reload(system);
}
