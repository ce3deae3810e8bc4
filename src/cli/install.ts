/** `limpet install`: the first installation, an upgrade, and the way back from a bad one. */
import { isOn, lastUse, parseArguments, refusePositionals } from "../config/arguments.ts";
import { ConfigError, checked } from "../config/config-error.ts";
import { duration } from "../config/kinds.ts";
import { DEFAULT_ROOT } from "../config/options.ts";
import { DEFAULT_CONFIG_FILE } from "../config/places.ts";
import { SETTING_FLAGS } from "../config/settings.ts";
import { planChange } from "../config/settings-change.ts";
import { finishTrial } from "../install/deferred-trial.ts";
import { BINARY, exists, installedBinary, PODS_DROP_IN, PREVIOUS_BINARY } from "../install/files.ts";
import { runGuard } from "../install/guard.ts";
import { install } from "../install/installer.ts";
import type { InstallOutcome, InstallProgress } from "../install/job.ts";
import { askAgent, existingNodeAdvice, taintAdvice } from "../install/node-advice.ts";
import { serviceSettings } from "../install/previous-config.ts";
import { UNDONE_CONFIG } from "../install/rollback.ts";
import { causeOf } from "../install/service.ts";
import type { System } from "../system/system.ts";
import { VERSION } from "../system/version.ts";
import { formatDuration } from "../values/duration.ts";

export const HELP = `Usage: sudo limpet install [--timeout 2m] [--no-start] [settings]

Copies this binary to ${BINARY}, writes its systemd unit, and enables and starts it.
The settings given (limpet help settings) are stored in ${DEFAULT_CONFIG_FILE}. It is safe to repeat.

Once the node has been Ready, a new binary or new settings are on trial: if it does not return, the old ones are put back.

  --timeout DURATION  How long the node may take to be Ready again (2m)
  --only-on-trial     Change nothing unless the node is Ready now
  --no-start          Only put the files in place, as when making a disk image
  --finish-trial      For limpet-trial.service: wait for the outcome of a trial that began with the service
  --guard             For limpet-guard.service: keep or undo what was changed without this command

Examples:
  sudo ./limpet-linux-arm64 install --container-runtime-endpoint unix:///run/containerd/containerd.sock
  sudo ${PREVIOUS_BINARY} install    # go back to the version before
`;

const JOIN = "sudo limpet join HOST:PORT --token TOKEN --discovery-token-ca-cert-hash sha256:HEX";

const SUCCESSES: Partial<Record<InstallOutcome, string>> = {
  "not-started": "It will run after a reboot, or after: sudo systemctl restart limpet",
  "left-running": "It is running, and nothing has changed.",
  started: "It is running. Next: limpet wait --ready",
  "started-unjoined": `It is running. Next: ${JOIN}`,
  "passed-trial": "The node is Ready.",
};

const FAILURES: Partial<Record<InstallOutcome, string>> = {
  undone: "The node is Ready again. The change was undone.",
  "undone-not-ready":
    "The change was undone. The node is still not Ready, so the cause may lie elsewhere. Run: sudo limpet --once",
};

const SANDBOXED = `With no runtime the service can write only in ${DEFAULT_ROOT}. To use that, run: sudo limpet install --root-dir ${DEFAULT_ROOT}
For /var/lib/NAME, add StateDirectory=NAME under [Service] with: sudo systemctl edit limpet
`;

function show(progress: InstallProgress, { stdout, stderr }: System): void {
  switch (progress.step) {
    case "kept-previous":
      stdout(`Kept the old binary as ${PREVIOUS_BINARY}.\n`);
      break;
    case "no-trial":
      stdout("The node is not known to have been Ready, so this upgrade will not be undone.\n");
      break;
    case "trial-deferred":
      stdout("The change is on trial until the node has been Ready with it. See: journalctl -u limpet-trial\n");
      break;
    case "installed": {
      const mode = progress.runsPods ? "with the rights to run pods" : "unprivileged, for a node without pods";
      stdout(`limpet ${VERSION} is ${progress.already ? "already " : ""}installed, ${mode}.\n`);
      break;
    }
    case "timer-added":
      stdout("limpet-upgrade.timer checks daily for a signed release.\n");
      break;
    case "timer-refused":
      stderr("upgrade.from has no effect: limpet is installed from a package, so upgrade it with dpkg.\n");
      break;
    case "not-stored":
      stderr(`limpet install: warning: no copy was kept with which to undo a later change: ${progress.why}\n`);
      break;
    case "timer-faulty":
      stderr(`limpet install: warning: ${progress.why}\n`);
      break;
    case "on-trial":
      stdout(`Waiting up to ${formatDuration(progress.timeoutMs)} for the node to be Ready again.\n`);
      break;
    case "failed":
      stderr(`limpet install: ${progress.why}\n${progress.log}`);
      break;
    case "going-back":
      stderr("Going back to what ran before.\n");
      break;
    case "config-restored":
      stderr(`Put back the previous config. The one that was on trial is ${UNDONE_CONFIG}.\n`);
  }
}

export async function run(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, {
    ...SETTING_FLAGS,
    timeout: "value",
    "no-start": "switch",
    "only-on-trial": "switch",
    "finish-trial": "switch",
    guard: "switch",
  });
  refusePositionals(args);
  const timeoutMs = checked("--timeout", duration(1000, 86_400_000).schema, lastUse(args, "timeout") ?? "2m");
  if (isOn(args, "finish-trial")) {
    const failure = await finishTrial(system, timeoutMs);
    system.stdout(failure ? `With limpet ${VERSION}, ${failure}\n` : "No change is on trial any more.\n");
    return failure ? 1 : 0;
  }
  if (isOn(args, "guard")) {
    await runGuard(system, timeoutMs);
    return 0;
  }
  const start = !isOn(args, "no-start");
  const onlyOnTrial = isOn(args, "only-on-trial");
  // Settings that this version refuses end the command here, before anything has changed.
  const other = ["config", "config-dir"].find((flag) => args.flags.has(flag));
  if (other)
    throw new ConfigError(`--${other}`, `the service reads only ${DEFAULT_CONFIG_FILE}`, "Put the settings there.");
  const change = await planChange(args, system, DEFAULT_CONFIG_FILE);
  const settings = await serviceSettings(system, change.bytes);
  try {
    const hadNoRuntime = (await installedBinary()) !== undefined && !(await exists(PODS_DROP_IN));
    const wasRegistered = (await askAgent(settings))?.node.registered;
    const report = (progress: InstallProgress): void => show(progress, system);
    const outcome = await install({
      system,
      settings,
      timeoutMs,
      start,
      onlyOnTrial,
      report,
      change,
    });
    if (SUCCESSES[outcome]) system.stdout(change.summary);
    for (const sentence of change.dropped) system.stdout(`${sentence}.\n`);
    if (!SUCCESSES[outcome] && !settings.containerRuntimeEndpoint && settings.rootDir !== DEFAULT_ROOT)
      system.stderr(SANDBOXED);
    if (SUCCESSES[outcome] && wasRegistered && args.flags.has("register-with-taints"))
      system.stdout(existingNodeAdvice(settings.nodeName, settings.registerWithTaints));
    if (SUCCESSES[outcome]) system.stdout(await taintAdvice(settings, system, hadNoRuntime, start));
    if (FAILURES[outcome]) system.stderr(`${FAILURES[outcome]}\n`);
    if (SUCCESSES[outcome]) system.stdout(`${SUCCESSES[outcome]}\n`);
    return SUCCESSES[outcome] ? 0 : 1;
  } catch (error) {
    if (error instanceof ConfigError) throw error;
    system.stderr(`limpet install: ${causeOf(error)}\n`);
    return 1;
  }
}
