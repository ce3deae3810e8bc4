/** Stores the settings that `join` or `install` was given, where the agent will read them. */
import { chown, mkdir, realpath, stat } from "node:fs/promises";
import { dirname } from "node:path";
import { orMissing } from "../system/disk.ts";
import { writeDurably } from "../system/durable.ts";
import { codeOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { decodeText } from "../values/yaml.ts";
import type { Arguments } from "./arguments.ts";
import { editsFor, withEdits } from "./config-edit.ts";
import { ConfigError, readConfigFile } from "./config-error.ts";
import { type ConfigText, checkUnambiguous, parseConfigFiles } from "./config-file.ts";
import { DEFAULT_CONFIG_FILE } from "./places.ts";
import { configPath, loadSettings, readConfig } from "./settings.ts";
import { ownSettingsFile } from "./stored-settings.ts";

export interface SettingsChange extends ConfigText {
  /** The keys of the settings that were given. */
  keys: string[];
  /** Lines that say which of them the file has once it is stored, and which an empty flag has unset. */
  summary: string;
  /** A sentence for each of the kubelet's flags that was given and cannot be honoured, and so is not stored. */
  dropped: string[];
  /** Resolves to whether the file has changed. */
  store(): Promise<boolean>;
}

const EMPTY = Buffer.alloc(0);

/** The file keeps its mode and owner, and a link to it stays a link. */
async function replace({ disk }: System, { path, bytes }: ConfigText): Promise<void> {
  const real = (await orMissing(realpath(path))) ?? path;
  const old = await orMissing(stat(real));
  // The unprivileged service must be able to read it, whatever the operator's umask.
  const umask = process.umask(0);
  try {
    if (path === DEFAULT_CONFIG_FILE) await mkdir(dirname(path), { recursive: true, mode: 0o755 });
    await writeDurably(disk, real, bytes, old ? old.mode & 0o777 : 0o644);
    if (old && process.geteuid?.() === 0) await chown(real, old.uid, old.gid);
  } finally {
    process.umask(umask);
  }
}

/** The config file, unless `--root-dir` alone names another agent than the one which that file describes. */
export async function fileForJoin(args: Arguments, system: System): Promise<string> {
  if (args.flags.has("config") || !args.flags.has("root-dir")) return configPath(args, system.env);
  const { rootDir } = await loadSettings(args, system);
  const text = await readConfig(args, system);
  const isDescribed = text && parseConfigFiles([text]).values.get("rootDir")?.value === rootDir;
  return (!isDescribed && ownSettingsFile(rootDir)) || configPath(args, system.env);
}

/** Writes nothing yet. Throws if the flags are wrong, or would make the file so. */
export async function planChange(args: Arguments, system: System, path: string): Promise<SettingsChange> {
  const given = await loadSettings(args, system);
  const old = await readConfigFile(system.disk, "--config", path).catch((error: Error) =>
    ["ENOENT", "ENOTDIR"].includes(codeOf(error.cause) ?? "") ? EMPTY : Promise.reject(error),
  );
  const before = parseConfigFiles([{ path, bytes: old }]);
  const { values } = before;
  const edits = editsFor(args, before, given).filter(
    ([[key]]) => key !== "rootDir" || path !== ownSettingsFile(given.rootDir),
  );
  if (edits.length > 0) checkUnambiguous({ path, bytes: old });
  const bytes = edits.length > 0 ? withEdits(old, edits) : old;
  const keys = edits.map(([parts]) => parts.join("."));
  const now = parseConfigFiles([{ path, bytes }]).values;
  const aliased = [...values.keys()].find(
    (key) => !keys.includes(key) && JSON.stringify(values.get(key)?.value) !== JSON.stringify(now.get(key)?.value),
  );
  if (aliased)
    throw new ConfigError(`${path}: ${aliased}`, "it is an alias, and would change too", "Write its value out.");
  const store = async (): Promise<boolean> => {
    if (bytes === old) return false;
    // The edit cannot keep bytes that are not UTF-8, as in a comment in Latin-1.
    if (decodeText(old).includes("\ufffd")) await writeDurably(system.disk, `${path}.original`, old);
    await replace(system, { path, bytes });
    return true;
  };
  const dropped = given.notHonoured.filter((message) => message.startsWith("--"));
  const line = (verb: string, names: string[]): string =>
    names.length > 0 ? `${path} ${verb} ${names.join(", ")}.\n` : "";
  const held = keys.filter((key) => now.get(key)?.value !== undefined);
  const unset = keys.filter((key) => !held.includes(key));
  return { path, bytes, keys, summary: line("has", held) + line("has no", unset), dropped, store };
}
