/** `limpet upgrade`: fetches a signed release, verifies it, and installs it on trial. */
import { stat } from "node:fs/promises";
import { dirname, resolve } from "node:path";
import { noteMissedCheck, updateHistory } from "../agent/upgrade-history.ts";
import { type Arguments, isOn, lastUse, parseArguments, refusePositionals } from "../config/arguments.ts";
import { at, ConfigError, checked, readConfigFile } from "../config/config-error.ts";
import { duration, releaseUrl } from "../config/kinds.ts";
import { DEFAULT_CONFIG_FILE, loadSettings, type Settings } from "../config/settings.ts";
import { Identity } from "../identity/identity.ts";
import { SELF } from "../install/files.ts";
import { causeOf } from "../install/service.ts";
import { isReady } from "../install/trial.ts";
import { parsePublicKeys } from "../pki/pem.ts";
import { hasCode, ProblemError } from "../problems/problem.ts";
import { oneLine } from "../system/errors.ts";
import { loadLibc } from "../system/libc.ts";
import type { System } from "../system/system.ts";
import { VERSION } from "../system/version.ts";
import { realNetwork } from "../transport/real-network.ts";
import { Downloader, isOutage } from "../upgrade/downloader.ts";
import { downloadEnvironment, withServiceProxy } from "../upgrade/proxy.ts";
import { Release } from "../upgrade/release.ts";
import { ReleaseServer } from "../upgrade/release-server.ts";
import { beginUpgrade, refusePackaged, tidyUp, upgradeTo } from "../upgrade/upgrader.ts";
import { quote } from "../values/invalid.ts";
import { downloadProgress } from "./download-progress.ts";

const HELP = `Usage: sudo limpet upgrade [--from URL] [--key FILE] [--download-only PATH]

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
  help: "switch",
} as const;

interface Request {
  folder: URL;
  keyFile: string;
  keys: ReturnType<typeof parsePublicKeys>;
  timeoutMs: number;
  unattended: boolean;
  /** Set by `--download-only`. */
  output: string | undefined;
}

/** The binary is renamed into place, which would destroy a device or a pipe. */
async function canBeReplaced(path: string): Promise<boolean> {
  const [file, folder] = await Promise.all([path, dirname(path)].map((each) => stat(each).catch(() => undefined)));
  return /[^/]$/.test(path) && (file?.isFile() ?? true) && (folder?.isDirectory() ?? false);
}

async function readRequest(args: Arguments, settings: Settings, system: System): Promise<Request> {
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
    ...{ folder, keyFile, output: output && resolve(output), unattended: isOn(args, "unattended") },
    keys: at(`${keyName} (${keyFile})`, () => parsePublicKeys(keyBytes)),
    timeoutMs: checked("--timeout", duration(1000, 86_400_000).schema, lastUse(args, "timeout") ?? "2m"),
  };
}

/** The dialer's remedies speak of the API server. */
function explain(error: unknown): string {
  if (!(error instanceof ProblemError)) return oneLine(causeOf(error));
  const remedy = hasCode(error, "server-untrusted")
    ? "Add the server's CA to the system's store, or use http://, since the signature protects a release either way."
    : "Check the URL and the device's link, and run it again. What has been downloaded is kept.";
  return `${error.message}. ${remedy}`;
}

async function upgrade(request: Request, present: string, settings: Settings, system: System): Promise<void> {
  const { folder, keys, keyFile, output, unattended, timeoutMs } = request;
  const { clock, disk, stdout } = system;
  const interruption = new AbortController();
  const { signal } = interruption;
  // A trial that is interrupted must be seen to its rollback.
  for (const name of ["SIGINT", "SIGTERM"]) {
    process.on(name, () => interruption.abort(new ProblemError("connection-lost", `stopped by ${name}`)));
  }
  const network = realNetwork(clock, loadLibc());
  const identity = await Identity.open({ settings, system, network, signal });
  const env = await downloadEnvironment(system, identity);
  const server = new ReleaseServer({ folder, network, clock, time: identity.time, env });
  const release = await Release.read(new Downloader(server, system, signal), disk, keys, keyFile);
  const { version } = release.manifest;
  const order = Bun.semver.order(version, present);
  if (order < 0 && !unattended) {
    throw new Error(
      `the release is ${version}, which is older than ${present}. To go back, install that binary by hand.`,
    );
  }
  if (order <= 0) {
    if (!output) await tidyUp(system);
    stdout(`limpet ${present} is up to date.\n`);
    return;
  }
  stdout(`limpet ${version} is available, and its signature is good. This is ${present}.\n`);
  const progress = downloadProgress(system);
  if (output) {
    await disk.remove(await release.fetch({ path: output, bases: [SELF], spareBytes: 0 }, progress));
    stdout(`Verified limpet ${version}, and wrote it to ${oneLine(output)}.\n`);
    return;
  }
  const outcome = await upgradeTo(release, { system, settings, identity, timeoutMs, unattended, progress, signal });
  if (outcome.state === "installed") stdout(`Upgraded from ${present} to ${version}.\n`);
  else if (outcome.state === "held-back") stdout(`Not upgrading, since ${outcome.why}.\n`);
  else throw new UpgradeUndone(`the upgrade to ${version} did not succeed: ${outcome.why}.`);
}

/** The history has this one already, under its release. */
class UpgradeUndone extends Error {}

export async function runUpgrade(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, FLAGS);
  if (args.flags.has("help")) {
    system.stdout(HELP);
    return 0;
  }
  refusePositionals(args);
  const config = lastUse(args, "config");
  const settings = await loadSettings(parseArguments(config ? ["--config", config] : [], { config: "value" }), system);
  const installs = !args.flags.has("download-only");
  // Nobody reads what the timer prints, so the agent reports it. Without root, or with a full disk, it is only printed.
  const remember = (fault: string | undefined): Promise<void> =>
    updateHistory(system.disk, { fault, missedChecks: undefined }).catch(() => {});
  try {
    if (installs) await refusePackaged();
    const request = await readRequest(args, settings, system);
    const present = installs ? await beginUpgrade(system) : VERSION;
    await upgrade(request, present, settings, await withServiceProxy(system));
    if (installs) await remember(undefined);
    return 0;
  } catch (error) {
    const text = error instanceof ConfigError ? error.message : explain(error);
    if (installs && isOn(args, "unattended")) {
      if (!isOutage(error)) await remember(error instanceof UpgradeUndone ? undefined : text);
      else if (await isReady(settings)) await noteMissedCheck(system.disk, text).catch(() => {});
    }
    if (error instanceof ConfigError) throw error;
    system.stderr(`limpet upgrade: ${text}\n`);
    return 1;
  }
}
