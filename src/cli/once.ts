import { type Arguments, isOn } from "../config/arguments.ts";
import { checkDevice } from "../install/check-as-service.ts";
import type { CheckResult } from "../problems/checklist.ts";
import { describe, problem } from "../problems/problem.ts";
import { oneLine } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { aligned, type Colour, type Paint, painter, wantsJson } from "./output.ts";
import { untilStopped } from "./stop-signal.ts";

export const HELP = `Usage: sudo limpet --once [--write] [--output json] [settings]

Takes the agent's steps to the cluster, stops at the first that fails, and names its remedy.
It runs as the installed service does: with its user, sandbox, flags and environment, and any settings given.
With a --root-dir, --config or --kubeconfig that is not the service's, it runs as you.

  --write        Register and bootstrap for real. Otherwise every write is a dry run.
  --output json  For programs

Exit codes: 0 passed, 1 a check failed, 2 bad usage or configuration.
`;

const COLOUR: Record<CheckResult["status"], Colour> = { ok: "green", warn: "yellow", fail: "red", skipped: "dim" };

function render(checks: CheckResult[], paint: Paint): string {
  const rows = checks.map(({ name, status, durationMs, detail, problem }) => [
    status,
    name,
    status === "skipped" ? "" : `${durationMs} ms`.padStart(8),
    problem ? `${problem.code}: ${problem.message}` : (detail ?? ""),
  ]);
  const lines = aligned(rows).flatMap(([status = "", name = "", time = "", text], at) => {
    const { status: result = "ok", problem } = checks[at] ?? {};
    const line = `${paint(COLOUR[result], status)}  ${name}  ${time}  ${text}`;
    return problem
      ? [line, `${" ".repeat(status.length + name.length + time.length + 6)}${oneLine(problem.remedy)}`]
      : [line];
  });
  const failure = checks.find(({ status }) => status === "fail");
  const warned = checks.some(({ status }) => status === "warn");
  const verdict = failure
    ? `The ${failure.name} check failed.`
    : `All checks passed${warned ? ", with warnings" : ""}.`;
  return `${lines.join("\n")}\n\n${verdict}\n`;
}

/** `limpet --once`: one diagnostic pass. */
export async function runOnce(args: Arguments, system: System): Promise<number> {
  const json = wantsJson(args);
  const write = isOn(args, "write");
  // An SSH session that drops must not leave a plugin running.
  const { signal, stop } = untilStopped(1, "SIGHUP");
  const checks = await checkDevice(args, system, write, signal).finally(stop);
  const failure = checks.find(({ status }) => status === "fail");
  if (failure?.name === "config" && failure.problem) {
    const { code, message, remedy } = failure.problem;
    system.stderr(`limpet: ${describe(problem(code, message, remedy))}\n`);
  }
  system.stdout(json ? `${JSON.stringify({ ok: !failure, checks }, null, 2)}\n` : render(checks, painter(system)));
  if (!failure) return 0;
  return failure.problem?.code === "config-invalid" ? 2 : 1;
}
