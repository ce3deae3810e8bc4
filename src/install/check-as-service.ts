/** Runs `limpet --once` in a copy of the service's unit, so that it has the same user, sandbox, flags and environment. */
import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { basename, join } from "node:path";
import type { Arguments } from "../config/arguments.ts";
import { findAgent, namesSettings } from "../config/running-agent.ts";
import { type CheckResult, failed } from "../problems/checklist.ts";
import { problem } from "../problems/problem.ts";
import { abortable } from "../system/async.ts";
import type { System } from "../system/system.ts";
import { installedBinary } from "./files.ts";
import { attempt, isBooted, recentLog, SERVICE, systemctl } from "./service.ts";

/** Set in the copy, which must not make another. */
const MARK = "LIMPET_IS_SERVICE_CHECK";
const TIMEOUT_SECONDS = 600;
/** What makes the service a lasting one, or would disturb the one that runs. */
const LEFT_OUT =
  /^(Exec(Condition|Start(Pre|Post)?|Stop(Post)?|Reload)|Type|Restart\w*|Watchdog\w+|RuntimeDirectory\w*|PIDFile)\s*=/;

export async function meansTheService(args: Arguments, system: System): Promise<boolean> {
  const { env } = system;
  if (env[MARK] || env.LIMPET_PREFIX || namesSettings(args) || process.geteuid?.() !== 0) return false;
  if (!(await isBooted()) || !(await installedBinary())) return false;
  return (await findAgent(args, system))?.invokedAs !== "kubelet";
}

/** `text` is the unit followed by its drop-ins. */
function serviceLines(text: string): string[] {
  let section = "";
  return text
    .replace(/^\s*[#;].*\n/gm, "")
    .replaceAll("\\\n", " ")
    .split("\n")
    .map((line) => line.trim())
    .filter((line) => {
      if (line.startsWith("[")) section = line;
      return section === "[Service]" && line.includes("=");
    });
}

async function unitText(system: System, flags: string, output: string): Promise<string> {
  const lines = serviceLines(await systemctl(system, "cat", SERVICE));
  const command = lines.findLast((line) => /^ExecStart\s*=/.test(line))?.replace(/^[^=]*=\s*/, "") ?? "";
  // A wrapper script might not pass the flags on. The binary then takes those that the running agent has announced.
  const program = /^\S*\/limpet(\s|$)/.test(command) ? command : await installedBinary();
  return [
    "[Service]",
    ...lines.filter((line) => !LEFT_OUT.test(line)),
    "Type=oneshot",
    `ExecStart=${program} ${flags}`,
    `Environment=${MARK}=1`,
    "SuccessExitStatus=1 2",
    `TimeoutStartSec=${TIMEOUT_SECONDS}`,
    `StandardOutput=file:${output}`,
    `StandardError=file:${output}.errors`,
    "",
  ].join("\n");
}

async function runCopy(system: System, write: boolean, signal: AbortSignal): Promise<CheckResult[]> {
  const folder = await mkdtemp("/run/limpet-once-");
  const [unit, output] = [`${basename(folder)}.service`, join(folder, "checks")];
  const unitFile = join("/run/systemd/system", unit);
  try {
    await writeFile(unitFile, await unitText(system, `--once --output=json --write=${write}`, output), { mode: 0o600 });
    const started = await abortable(attempt(system, ["systemctl", "start", unit], 2000 * TIMEOUT_SECONDS), signal);
    const printed = await readFile(output, "utf8").catch(() => "");
    if (printed.startsWith("{")) return JSON.parse(printed).checks;
    const why = (await readFile(`${output}.errors`, "utf8").catch(() => "")) || started.stderr;
    const remedy = `Correct the unit or its drop-ins: systemctl cat ${SERVICE}`;
    return [
      failed("config", problem("config-invalid", `limpet does not run under its unit: ${why.trim()}`, remedy), 0),
    ];
  } finally {
    for (const verb of ["stop", "reset-failed"]) await attempt(system, ["systemctl", verb, unit]);
    await rm(unitFile, { force: true });
    await rm(folder, { recursive: true });
  }
}

export async function checkAsService(system: System, write: boolean, signal: AbortSignal): Promise<CheckResult[]> {
  const checks = await runCopy(system, write, signal);
  if (checks.some(({ status }) => status === "fail")) return checks;
  const state = await systemctl(system, "show", "--value", "--property=SubState", SERVICE);
  if (state !== "auto-restart" && state !== "failed") return checks;
  const message = `the service does not stay up: ${(await recentLog(system)).trim().split("\n").slice(-4).join("")}`;
  return [...checks, failed("agent", problem("service-failing", message), 0)];
}
