/** What the commands that look at a device ask of its agent, or of its disk. */
import { type Arguments, lastUse, NO_ARGUMENTS } from "../config/arguments.ts";
import { ConfigError } from "../config/config-error.ts";
import { checksumOf } from "../config/resolve.ts";
import { findAgent, type HealthAddress, healthAddressOf } from "../config/running-agent.ts";
import { readWritten, settingsOf } from "../config/settings.ts";
import { LocalAgent } from "../health/local-agent.ts";
import type { StatusReport } from "../health/status-report.ts";
import { type HistoryReport, HistoryReportSchema, historyFile, reportOf } from "../history/history-file.ts";
import { deviceSettings } from "../install/device-settings.ts";
import { problem } from "../problems/problem.ts";
import { codeOf, reasonOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { formatTime } from "../values/time.ts";

const REQUEST_MS = 5000;

/** An agent whose config file is bad runs on, with its last good one. Flags then say where it is, or else it does itself. */
async function addressDespiteConfig(args: Arguments, system: System): Promise<HealthAddress> {
  const announced = args.flags.has("healthz-port") ? undefined : (await findAgent(NO_ARGUMENTS, system))?.health;
  return announced ?? settingsOf({ args, config: undefined, dropIns: [] }, system);
}

export async function askAgent<T>(args: Arguments, system: System, ask: (agent: LocalAgent) => Promise<T>): Promise<T> {
  let address: HealthAddress;
  try {
    address = await healthAddressOf(args, system);
  } catch (error) {
    if (!(error instanceof ConfigError)) throw error;
    return ask(new LocalAgent(await addressDespiteConfig(args, system))).catch(() => Promise.reject(error));
  }
  return ask(new LocalAgent(address));
}

/** False too if this user may not read the files. */
async function hasConfigChanged({ config, problems }: StatusReport, system: System): Promise<boolean> {
  if (!config || problems.some(({ code }) => code === "config-invalid")) return false;
  const flags = new Map<string, string[]>();
  if (config.file) flags.set("config", [config.file]);
  if (config.folder) flags.set("config-dir", [config.folder]);
  return readWritten({ flags, positionals: [] }, system).then(
    (written) => checksumOf(written) !== config.checksum,
    (error: Error) => codeOf(error.cause) === "ENOENT",
  );
}

/** The agent's status, with the one problem that only a look at the disk shows. `raw` keeps a newer agent's fields. */
export async function readStatus(args: Arguments, system: System): Promise<{ report: StatusReport; raw: unknown }> {
  const { report, raw } = await askAgent(args, system, (agent) => agent.status(REQUEST_MS));
  if (!(await hasConfigChanged(report, system))) return { report, raw };
  const message = `${report.config?.file ?? "the config"} has changed since the agent started, and the change is not in use`;
  const problems = [
    ...report.problems,
    { ...problem("restart-needed", message), since: formatTime(system.clock.wallMs()) },
  ];
  return { report: { ...report, problems }, raw: Object.assign({}, raw, { problems }) };
}

/** The running agent may know more than it has written yet, and can be asked without root. */
export async function readHistory(args: Arguments, system: System): Promise<HistoryReport> {
  // A state folder alone, such as that of a card from another device, is not that of the agent on the usual port.
  const isFolderAlone = lastUse(args, "root-dir") && !args.flags.has("healthz-port") && !args.flags.has("config");
  const ask = (agent: LocalAgent): Promise<{ report: HistoryReport }> =>
    agent.read("/events", HistoryReportSchema, REQUEST_MS);
  const live = isFolderAlone ? undefined : await askAgent(args, system, ask).catch(() => undefined);
  if (live) return live.report;
  const file = historyFile(system.disk, (await deviceSettings(args, system)).rootDir);
  const stored = await file.read().catch((error: unknown) => {
    throw new Error(`cannot read ${file.path}: ${reasonOf(error)}${codeOf(error) === "EACCES" ? ". Use sudo." : ""}`);
  });
  return reportOf(stored?.boots ?? [], stored?.entries ?? []);
}
