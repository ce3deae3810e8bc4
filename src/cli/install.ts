/** `limpet install`: the first installation, an upgrade, and the way back from a bad one. */
import unit from "../../build/limpet.service" with { type: "text" };
import podsDropIn from "../../build/limpet-pods.conf" with { type: "text" };
import { isOn, lastUse, parseArguments, refusePositionals } from "../config/arguments.ts";
import { checked } from "../config/config-error.ts";
import { duration } from "../config/kinds.ts";
import { DEFAULT_CONFIG_FILE, loadSettings, type Settings } from "../config/settings.ts";
import {
  BINARY,
  copyProgram,
  exists,
  isSameFile,
  PACKAGED_BINARY,
  PACKAGED_UNIT,
  PODS_DROP_IN,
  PREVIOUS_BINARY,
  placeText,
  ROLLBACK_UNIT,
  refuseMounts,
  SELF,
  STATE,
  UNIT,
} from "../install/files.ts";
import {
  administer,
  armRollback,
  causeOf,
  disarmRollback,
  enable,
  execute,
  isBooted,
  mainPid,
  recentLog,
  reload,
  SERVICE,
  systemctl,
} from "../install/service.ts";
import { becomesReady, isReady } from "../install/trial.ts";
import type { System } from "../system/system.ts";
import { VERSION } from "../system/version.ts";
import { formatDuration } from "../values/duration.ts";

const HELP = `Usage: sudo limpet install [--timeout 2m] [--no-start]

Copies this binary to ${BINARY}, writes its systemd unit, and enables and starts it.
The service takes its settings from ${DEFAULT_CONFIG_FILE}. It is safe to repeat.

Run from a new binary, it upgrades. The old one is kept as ${PREVIOUS_BINARY},
and is put back if the node was Ready and does not return.

  --timeout DURATION  How long an upgraded node may take to be Ready again (2m)
  --no-start          Only put the files in place, as when making a disk image

Examples:
  sudo ./limpet-linux-arm64 install
  sudo ${PREVIOUS_BINARY} install    # go back by hand
`;

interface Job {
  system: System;
  settings: Settings;
  start: boolean;
  timeoutMs: number;
  /** The .deb owns the binary and the unit, which leaves only the drop-in and the start. */
  packaged: boolean;
  unlock(): void;
}

export async function runInstall(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, { help: "switch", timeout: "value", "no-start": "switch" });
  if (args.flags.has("help")) {
    system.stdout(HELP);
    return 0;
  }
  refusePositionals(args);
  const timeoutMs = checked("--timeout", duration(1000, 86_400_000).schema, lastUse(args, "timeout") ?? "2m");
  const noStart = isOn(args, "no-start");
  // Settings that this version refuses end the command here, before anything has changed.
  const settings = await loadSettings(parseArguments([], {}), system);

  return administer(system, "install", async (unlock) => {
    if (!Bun.main.startsWith("/$bunfs/")) throw new Error("this is not the compiled binary. Run npm run build first.");
    const packaged = await exists(PACKAGED_UNIT);
    if (packaged && !(await isSameFile(SELF, PACKAGED_BINARY))) {
      throw new Error("limpet is installed from a package. Upgrade that, or first run: sudo dpkg --remove limpet");
    }
    // Without the drop-in, systemd gives all that is in the state folder to the unprivileged user.
    if (settings.containerRuntimeEndpoint === undefined && (await exists(PODS_DROP_IN))) await refuseMounts([STATE]);
    return install({ system, settings, timeoutMs, packaged, unlock, start: !noStart && (await isBooted()) });
  });
}

async function install(job: Job): Promise<number> {
  const { system, settings } = job;
  const pid = await mainPid(system);
  const isNew = !job.packaged && !(await isSameFile(SELF, BINARY));
  // After an interrupted upgrade the installed binary is unproven, and the previous one is still the one to keep.
  const interrupted = await exists(ROLLBACK_UNIT);
  const replacesProven = isNew && !interrupted && (await exists(BINARY));
  const onTrial = job.start && (interrupted || (replacesProven && pid !== 0 && (await isReady(settings))));

  if (replacesProven) {
    await copyProgram(system.disk, BINARY, PREVIOUS_BINARY);
    system.stdout(`Kept the old binary as ${PREVIOUS_BINARY}.\n`);
    if (job.start && !onTrial)
      system.stdout("The node is not known to be Ready, so this upgrade will not be undone.\n");
  }
  if (onTrial) return upgrade(job, isNew);

  const changed = await placeFiles(job, isNew);
  await disarmRollback(system);
  if (!job.start) {
    system.stdout("It will run after a reboot, or after: sudo systemctl restart limpet\n");
    return 0;
  }
  if (!changed && pid !== 0 && (await isSameFile(SELF, `/proc/${pid}/exe`))) {
    system.stdout("It is running. To apply changed settings: sudo systemctl restart limpet\n");
    return 0;
  }
  return restart(job);
}

/** Returns whether anything changed. */
async function placeFiles({ system, settings, packaged }: Job, isNew: boolean): Promise<boolean> {
  const runsPods = settings.containerRuntimeEndpoint !== undefined;
  if (isNew) await copyProgram(system.disk, SELF, BINARY);
  const unitChanged = !packaged && (await placeText(system.disk, UNIT, unit));
  const dropInChanged = await placeText(system.disk, PODS_DROP_IN, runsPods ? podsDropIn : undefined);
  await enable(system, SERVICE);
  await reload(system);
  const changed = isNew || unitChanged || dropInChanged;
  const mode = runsPods ? "with the rights to run pods" : "unprivileged, for a node without pods";
  system.stdout(`limpet ${VERSION} is ${changed || packaged ? "" : "already "}installed, ${mode}.\n`);
  return changed;
}

async function restart({ system, settings }: Job): Promise<number> {
  try {
    await systemctl(system, "restart", SERVICE);
  } catch {
    system.stderr(
      `limpet install: the service did not start, and systemd will keep trying:\n${await recentLog(system)}`,
    );
    return 1;
  }
  const hasIdentity = settings.bootstrapKubeconfig !== undefined || (await exists(settings.kubeconfig));
  const join = "sudo limpet join HOST:PORT --token TOKEN --discovery-token-ca-cert-hash sha256:HEX";
  system.stdout(`It is running. Next: ${hasIdentity ? "limpet wait --ready" : join}\n`);
  return 0;
}

async function upgrade(job: Job, isNew: boolean): Promise<number> {
  const { system, settings, timeoutMs } = job;
  const interruption = new AbortController();
  for (const signal of ["SIGINT", "SIGTERM"] as const) process.on(signal, () => interruption.abort());
  let failure: string;
  try {
    await armRollback(system);
    await placeFiles(job, isNew);
    system.stdout(`Waiting up to ${formatDuration(timeoutMs)} for the node to be Ready again.\n`);
    // The old process must be gone before /readyz is believed, and a start that hangs must not outlast the timeout.
    await systemctl(system, "stop", SERVICE);
    await systemctl(system, "start", "--no-block", SERVICE);
    if (await becomesReady(system, settings, timeoutMs, interruption.signal)) {
      await disarmRollback(system);
      system.stdout("The node is Ready.\n");
      return 0;
    }
    failure = interruption.signal.aborted
      ? "interrupted before the node was Ready.\n"
      : `the node is not Ready with ${VERSION}:\n${await recentLog(system)}`;
  } catch (error) {
    if (await isSameFile(BINARY, PREVIOUS_BINARY)) {
      // The binary was never replaced, as on a full disk, so there is nothing to undo.
      await disarmRollback(system);
      throw error;
    }
    failure = `${causeOf(error)}\n`;
  }
  system.stderr(`limpet install: ${failure}`);
  await rollBack(job);
  return 1;
}

/** Each binary carries its own unit, so the previous one is the one to put itself back. */
async function rollBack({ system, settings, timeoutMs, unlock }: Job): Promise<void> {
  system.stderr("Going back to the previous binary.\n");
  unlock();
  const [installed] = (await execute(system, [PREVIOUS_BINARY, "install", "--no-start"])).split("\n");
  system.stderr(`${installed}\n`);
  for (const signal of ["SIGINT", "SIGTERM"] as const) process.removeAllListeners(signal);
  await systemctl(system, "restart", SERVICE);
  const ready = await becomesReady(system, settings, timeoutMs, new AbortController().signal);
  system.stderr(
    ready
      ? "The node is Ready again. The upgrade was undone.\n"
      : "The node is still not Ready, so the cause may not be the upgrade. Run: sudo limpet --once\n",
  );
}
