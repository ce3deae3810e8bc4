/** The config that goes back with the previous binary. By the time of an upgrade, the file may be written for the new one. */
import { constants, open, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { parseDocument } from "yaml";
import { parseArguments } from "../config/arguments.ts";
import { DEFAULT_CONFIG_FILE, type Settings, settingsFrom } from "../config/settings.ts";
import { orMissing } from "../system/disk.ts";
import type { System } from "../system/system.ts";
import { isRecord } from "../values/json.ts";
import { decodeText, MAX_FILE_BYTES } from "../values/yaml.ts";
import { LAST_GOOD_CONFIG } from "./files.ts";
import { attempt, LOCK_FOLDER, SERVICE, systemctl } from "./service.ts";

export interface PreviousConfig {
  /** Undefined if the config file is that config already. */
  bytes: Buffer | undefined;
  settings: Settings;
}

const CANDIDATE = join(LOCK_FOLDER, "config.yaml");

async function lastGood(system: System): Promise<Buffer | undefined> {
  // Under a unit that does not name it, the file is left from before a downgrade.
  if (!(await systemctl(system, "show", "--property=Environment", SERVICE)).includes(LAST_GOOD_CONFIG))
    return undefined;
  // The unprivileged agent owns that folder, so root follows no link there.
  const flags = constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK;
  await using file = await open(LAST_GOOD_CONFIG, flags).catch(() => undefined);
  const stats = await file?.stat();
  return stats?.isFile() && stats.size <= MAX_FILE_BYTES ? await file?.readFile() : undefined;
}

/** False if the config file has been edited since the agent was last Ready, or if that is not known. */
export async function isConfigProven(system: System): Promise<boolean> {
  const current = await orMissing(system.disk.read(DEFAULT_CONFIG_FILE, MAX_FILE_BYTES));
  return (await lastGood(system))?.equals(current ?? Buffer.alloc(0)) ?? false;
}

/** The binary's complaint about a config, from the key on, or undefined if it has none. Every version exits 2 for one. */
async function complaintOf(system: System, binary: string, config: Buffer): Promise<string | undefined> {
  await writeFile(CANDIDATE, config, { mode: 0o600 });
  try {
    const { exit, stderr } = await attempt(system, [binary, "wait", "--timeout=0s", `--config=${CANDIDATE}`]);
    return exit === 2 ? stderr.split(`${CANDIDATE}: `)[1] : undefined;
  } finally {
    await rm(CANDIDATE);
  }
}

/** The keys that lead to the value which a complaint names. A key may have dots of its own. */
function pathNamed(complaint: string, value: unknown): string[] {
  if (!isRecord(value)) return [];
  const key = Object.keys(value).find((it) => complaint.startsWith(it) && /^[.:[]/.test(complaint.slice(it.length)));
  return key === undefined ? [] : [key, ...pathNamed(complaint.slice(key.length + 1), value[key])];
}

/** For a version that stored no last good config, as 0.1.0 did not. Comments and the other keys stay. */
async function withoutRefusedKeys(system: System, binary: string, config: Buffer): Promise<Buffer> {
  const complaint = await complaintOf(system, binary, config);
  const document = parseDocument(decodeText(config), { schema: "failsafe" });
  const path = pathNamed(complaint ?? "", document.toJS());
  if (path.length === 0 || !document.deleteIn(path)) return config;
  return withoutRefusedKeys(system, binary, Buffer.from(document.toString({ lineWidth: 0 })));
}

/** `binary` is the one that runs now. `settings` are those of the config file. */
export async function previousConfig(system: System, binary: string, settings: Settings): Promise<PreviousConfig> {
  const current = (await orMissing(system.disk.read(DEFAULT_CONFIG_FILE, MAX_FILE_BYTES))) ?? Buffer.alloc(0);
  const bytes = await withoutRefusedKeys(system, binary, (await lastGood(system)) ?? current);
  if (bytes.equals(current)) return { bytes: undefined, settings };
  try {
    return { bytes, settings: settingsFrom(parseArguments([], {}), system, { path: DEFAULT_CONFIG_FILE, bytes }) };
  } catch {
    // This version is older than the one that runs, and lacks one of its keys.
    return { bytes, settings };
  }
}
