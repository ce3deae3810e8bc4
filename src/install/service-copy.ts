/** Runs `limpet --once` in a copy of the service's unit, so that it has the same user, sandbox, flags and environment. */
import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { basename, join } from "node:path";
import { SERVICE_CHECK } from "../doctor/once.ts";
import { type CheckResult, failed } from "../problems/checklist.ts";
import { problem } from "../problems/problem.ts";
import { abortable } from "../system/async.ts";
import type { System } from "../system/system.ts";
import { attempt, SERVICE, systemctl } from "./service.ts";

const TIMEOUT_SECONDS = 600;
/** What makes the service a lasting one, or would disturb the one that runs. */
const LEFT_OUT = /^(Exec(Start(Post)?|Stop(Post)?|Reload)|Type|Restart\w*|Watchdog\w+|RuntimeDirectory\w*|PIDFile)\s*=/;
/** These make systemd hand the state folder to that user, and move it, whatever else runs on it. */
const STATE_OWNER = /^(User|Group|DynamicUser|StateDirectory\w*)\s*=/;
/** The commands that come before limpet print to the same file. */
const PRINTED_CHECKS = /^\{\n {2}"ok":.*?\n\}\n/ms;

type Flags = [flag: string, uses: string[]][];

interface CopyRequest {
  binary: string;
  /** A unit followed by its drop-ins, in place of the service's. */
  unitText?: string;
  /** These follow the service's own. */
  flags: Flags;
  /** The service's own, if its unit starts a wrapper script. That is not run, since it might not pass `--once` on. */
  wrappedFlags: Flags;
  write: boolean;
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

export function runsAsRoot(unitText: string): boolean {
  return /^User\s*=\s*(root|0)?$/.test(serviceLines(unitText).findLast((line) => /^User\s*=/.test(line)) ?? "User=");
}

/** The lines of another unit than the service's, changed so that the state folder stays as the service has it. */
function besideService(unitText: string, own: string[]): string[] {
  const lines = serviceLines(unitText);
  if (runsAsRoot(unitText)) return lines.filter((line) => !line.startsWith("StateDirectory"));
  return [...lines.filter((line) => !STATE_OWNER.test(line)), ...own.filter((line) => STATE_OWNER.test(line))];
}

/** systemd reads JSON's escapes, and expands what follows a single % or $. */
function asWords(flags: Flags): string {
  const words = flags.flatMap(([flag, uses]) => uses.map((value) => JSON.stringify(`--${flag}=${value}`)));
  return words.join(" ").replace(/[%$]/g, "$&$&");
}

async function copyText(system: System, request: CopyRequest, output: string): Promise<string> {
  const { binary, unitText, flags, wrappedFlags, write } = request;
  const own = serviceLines(await systemctl(system, "cat", SERVICE));
  const lines = unitText ? besideService(unitText, own) : own;
  const command = lines.findLast((line) => /^ExecStart\s*=/.test(line))?.replace(/^[^=]*=\s*/, "") ?? "";
  const [isLimpet, privileges = "", ownFlags = ""] = /^-?([+!]*)\S*\/limpet(\s.*|$)/.exec(command) ?? [];
  const added = asWords(isLimpet ? flags : [...wrappedFlags, ...flags]);
  return [
    "[Service]",
    ...lines.filter((line) => !LEFT_OUT.test(line)),
    "Type=oneshot",
    `ExecStart=-${privileges}${binary}${ownFlags} ${added} --once --output=json --write=${write}`,
    `Environment=${SERVICE_CHECK}=${isLimpet ? "unit" : "wrapper"}`,
    `TimeoutStartSec=${TIMEOUT_SECONDS}`,
    `StandardOutput=file:${output}`,
    `StandardError=file:${output}.errors`,
    "",
  ].join("\n");
}

export async function checkInCopy(system: System, request: CopyRequest, signal: AbortSignal): Promise<CheckResult[]> {
  const folder = await mkdtemp("/run/limpet-once-");
  const [unit, output] = [`${basename(folder)}.service`, join(folder, "checks")];
  const unitFile = join("/run/systemd/system", unit);
  try {
    await writeFile(unitFile, await copyText(system, request, output), { mode: 0o600 });
    const started = await abortable(attempt(system, ["systemctl", "start", unit], 2000 * TIMEOUT_SECONDS), signal);
    const printed = PRINTED_CHECKS.exec(await readFile(output, "utf8").catch(() => ""));
    if (printed) return JSON.parse(printed[0]).checks;
    const errors = (await readFile(`${output}.errors`, "utf8").catch(() => "")).trim();
    const remedy = `Correct the unit or its drop-ins: systemctl cat ${SERVICE}`;
    // The exit code of limpet itself does not fail the unit.
    if (started.exit === 0 && errors)
      return [failed("config", problem("config-invalid", `limpet does not run under its unit: ${errors}`, remedy), 0)];
    const why = `the unit does not get as far as starting limpet: ${errors || "see its ExecStartPre and its sandbox"}`;
    return [failed("agent", problem("service-failing", why, remedy), 0)];
  } finally {
    for (const verb of ["stop", "reset-failed"]) await attempt(system, ["systemctl", verb, unit]);
    await rm(unitFile, { force: true });
    await rm(folder, { recursive: true });
  }
}
