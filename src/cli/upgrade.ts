import { stat } from "node:fs/promises";
import { dirname, resolve } from "node:path";
import { type Arguments, isOn, lastUse, parseArguments, refusePositionals } from "../config/arguments.ts";
import { at, ConfigError, checked, readConfigFile } from "../config/config-error.ts";
import { duration, releaseUrl } from "../config/kinds.ts";
import { DEFAULT_CONFIG_FILE } from "../config/places.ts";
import { loadSettings, type Settings } from "../config/settings.ts";
import { parsePublicKeys } from "../pki/pem.ts";
import type { System } from "../system/system.ts";
import { checkForRelease, type UpgradeRequest } from "../upgrade/command.ts";
import { quote } from "../values/invalid.ts";
import { downloadProgress } from "./download-progress.ts";

export const HELP = `Usage: sudo limpet upgrade [--from URL] [--key FILE] [--download-only PATH]

Fetches a signed release, as a delta if there is one, verifies it, and installs it.
If the node was Ready and does not return, the old version is put back. A cut download resumes.

  --from URL            The folder that holds release.json (upgrade.from in ${DEFAULT_CONFIG_FILE})
  --key FILE            The Ed25519 public key that signs releases, in PEM (upgrade.key)
  --download-only PATH  Write the verified binary there, and install nothing. It needs no root.
  --timeout DURATION    How long the node may take to be Ready again (2m)
  --unattended          As the timer does: only on trial, only within the release's share of the
                        fleet, and never to a version that has failed here

Exit codes: 0 upgraded or nothing to do, 1 refused or failed, 2 bad usage or configuration.
`;

const FLAGS = {
  from: "value",
  key: "value",
  "download-only": "value",
  timeout: "value",
  config: "value",
  unattended: "switch",
} as const;

/** The binary is renamed into place, which would destroy a device or a pipe. */
async function canBeReplaced(path: string): Promise<boolean> {
  const [file, folder] = await Promise.all([path, dirname(path)].map((each) => stat(each).catch(() => undefined)));
  return /[^/]$/.test(path) && (file?.isFile() ?? true) && (folder?.isDirectory() ?? false);
}

async function readRequest(args: Arguments, settings: Settings, system: System): Promise<UpgradeRequest> {
  const from = lastUse(args, "from");
  const folder = from === undefined ? settings["upgrade.from"] : checked("--from", releaseUrl.schema, from);
  const keyFile = lastUse(args, "key") ?? settings["upgrade.key"];
  const missing = (name: string, what: string): ConfigError =>
    new ConfigError(`--${name}`, "it is missing", `Give ${what}, or set upgrade.${name} in ${DEFAULT_CONFIG_FILE}.`);
  if (!folder) throw missing("from", "the URL of the release's folder");
  if (!keyFile) throw missing("key", "the file with the public key");
  const keyName = args.flags.has("key") ? "--key" : "upgrade.key";
  const keyBytes = await readConfigFile(system.disk, keyName, keyFile);
  const output = lastUse(args, "download-only");
  if (output !== undefined && !(await canBeReplaced(output))) {
    const fault = `${quote(output)} cannot be written`;
    throw new ConfigError("--download-only", fault, "Name a file in a folder that exists.");
  }
  return {
    folder,
    keyFile,
    output: output && resolve(output),
    unattended: isOn(args, "unattended"),
    progress: downloadProgress(system),
    keys: at(`${keyName} (${keyFile})`, () => parsePublicKeys(keyBytes)),
    timeoutMs: checked("--timeout", duration(1000, 86_400_000).schema, lastUse(args, "timeout") ?? "2m"),
  };
}

export async function run(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, FLAGS);
  refusePositionals(args);
  const config = lastUse(args, "config");
  const settings = await loadSettings(parseArguments(config ? ["--config", config] : [], { config: "value" }), system);
  const mode = { installs: !args.flags.has("download-only"), unattended: isOn(args, "unattended") };
  const failure = await checkForRelease(() => readRequest(args, settings, system), mode, settings, system);
  if (failure) system.stderr(`limpet upgrade: ${failure}\n`);
  return failure ? 1 : 0;
}
