/** `limpet install`: the first installation, an upgrade, and the way back from a bad one. */
import { isOn, lastUse, parseArguments, refusePositionals } from "../config/arguments.ts";
import { checked } from "../config/config-error.ts";
import { duration } from "../config/kinds.ts";
import { DEFAULT_CONFIG_FILE, loadSettings } from "../config/settings.ts";
import { BINARY, PREVIOUS_BINARY } from "../install/files.ts";
import { install } from "../install/installer.ts";
import type { Outcome, Progress } from "../install/job.ts";
import { UNDONE_CONFIG } from "../install/rollback.ts";
import { causeOf } from "../install/service.ts";
import type { System } from "../system/system.ts";
import { VERSION } from "../system/version.ts";
import { formatDuration } from "../values/duration.ts";

const HELP = `Usage: sudo limpet install [--timeout 2m] [--no-start]

Copies this binary to ${BINARY}, writes its systemd unit, and enables and starts it.
The service takes its settings from ${DEFAULT_CONFIG_FILE}. It is safe to repeat.

Run from a new binary, it upgrades. The old one is kept as ${PREVIOUS_BINARY},
and is put back, with its config, if the node was Ready and does not return.

  --timeout DURATION  How long an upgraded node may take to be Ready again (2m)
  --no-start          Only put the files in place, as when making a disk image

Examples:
  sudo ./limpet-linux-arm64 install
  sudo ${PREVIOUS_BINARY} install    # go back by hand
`;

const JOIN = "sudo limpet join HOST:PORT --token TOKEN --discovery-token-ca-cert-hash sha256:HEX";

const SUCCESSES: Partial<Record<Outcome, string>> = {
  "not-started": "It will run after a reboot, or after: sudo systemctl restart limpet",
  "left-running": "It is running. To apply changed settings: sudo systemctl restart limpet",
  started: "It is running. Next: limpet wait --ready",
  "started-unjoined": `It is running. Next: ${JOIN}`,
  upgraded: "The node is Ready.",
};

const FAILURES: Partial<Record<Outcome, string>> = {
  undone: "The node is Ready again. The upgrade was undone.",
  "undone-not-ready": "The node is still not Ready, so the cause may not be the upgrade. Run: sudo limpet --once",
};

function show(progress: Progress, { stdout, stderr }: System): void {
  switch (progress.step) {
    case "kept-previous":
      stdout(`Kept the old binary as ${PREVIOUS_BINARY}.\n`);
      break;
    case "no-trial":
      stdout("The node is not known to be Ready, so this upgrade will not be undone.\n");
      break;
    case "installed": {
      const mode = progress.runsPods ? "with the rights to run pods" : "unprivileged, for a node without pods";
      stdout(`limpet ${VERSION} is ${progress.already ? "already " : ""}installed, ${mode}.\n`);
      break;
    }
    case "on-trial":
      stdout(`Waiting up to ${formatDuration(progress.timeoutMs)} for the node to be Ready again.\n`);
      break;
    case "failed":
      stderr(`limpet install: ${progress.why}\n${progress.log}`);
      break;
    case "going-back":
      stderr("Going back to the previous binary.\n");
      break;
    case "config-restored":
      stderr(`Put back the previous config. The one that was on trial is ${UNDONE_CONFIG}.\n`);
      break;
    case "previous-installed":
      stderr(`${progress.itsWords}\n`);
  }
}

export async function runInstall(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, { help: "switch", timeout: "value", "no-start": "switch" });
  if (args.flags.has("help")) {
    system.stdout(HELP);
    return 0;
  }
  refusePositionals(args);
  const timeoutMs = checked("--timeout", duration(1000, 86_400_000).schema, lastUse(args, "timeout") ?? "2m");
  const start = !isOn(args, "no-start");
  // Settings that this version refuses end the command here, before anything has changed.
  const settings = await loadSettings(parseArguments([], {}), system);
  try {
    const outcome = await install({ system, settings, timeoutMs, start, report: (it) => show(it, system) });
    if (FAILURES[outcome]) system.stderr(`${FAILURES[outcome]}\n`);
    if (SUCCESSES[outcome]) system.stdout(`${SUCCESSES[outcome]}\n`);
    return SUCCESSES[outcome] ? 0 : 1;
  } catch (error) {
    system.stderr(`limpet install: ${causeOf(error)}\n`);
    return 1;
  }
}
