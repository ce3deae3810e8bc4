import { claimRootFolder, isRootFolderClaimed } from "../agent/root-folder.ts";
import { type Arguments, isOn } from "../config/arguments.ts";
import { ConfigError } from "../config/config-error.ts";
import { loadAgentSettings } from "../config/running-agent.ts";
import type { Settings } from "../config/settings.ts";
import { settingWarnings } from "../config/warnings.ts";
import { type CheckResult, failed } from "../doctor/checklist.ts";
import { CHECK_NAMES, diagnose } from "../doctor/diagnosis.ts";
import { nodeIpProblem } from "../node/addresses.ts";
import { describe, type Problem } from "../problems/problem.ts";
import { oneLine } from "../system/errors.ts";
import { loadLibc } from "../system/libc.ts";
import type { System } from "../system/system.ts";
import { realNetwork } from "../transport/real-network.ts";
import { aligned, type Colour, type Paint, painter, wantsJson } from "./output.ts";
import { untilStopped } from "./stop-signal.ts";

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

/** A check has room for one problem, so all go under the code of the first. */
async function configWarning(settings: Settings, { disk, machine }: System): Promise<Problem | undefined> {
  const all = [nodeIpProblem(settings.nodeIP, machine) ?? [], await settingWarnings(settings, disk)].flat();
  const message = all.map((it) => it.message).join("; ");
  return all[0] && { ...all[0], message, remedy: [...new Set(all.map((it) => it.remedy))].join(" ") };
}

async function walk(settings: Settings, system: System, write: boolean, signal: AbortSignal): Promise<CheckResult[]> {
  const libc = loadLibc();
  const socket = settings.containerRuntimeEndpoint;
  const checkRuntime = async (own: AbortSignal): Promise<string> =>
    (await import("../cri/client.ts")).checkRuntime(socket ?? "", system.clock, own);
  const inspectRoot = async (): Promise<{ agentRunning: boolean }> => {
    if (write) await claimRootFolder(settings.rootDir, system, libc, signal);
    return { agentRunning: !write && (await isRootFolderClaimed(settings.rootDir, libc)) };
  };
  const network = realNetwork(system.clock, libc);
  return diagnose(
    { settings, system, network, write, inspectRoot, checkRuntime: socket ? checkRuntime : undefined },
    signal,
  );
}

/** `limpet --once`: one diagnostic pass. */
export async function runOnce(args: Arguments, system: System): Promise<number> {
  const json = wantsJson(args);
  const write = isOn(args, "write");
  // An SSH session that drops must not leave a plugin running.
  const { signal, stop } = untilStopped(1, "SIGHUP");
  const startedMs = system.clock.monotonicMs();
  const elapsedMs = (): number => Math.round(system.clock.monotonicMs() - startedMs);
  let checks: CheckResult[];
  try {
    const { settings, env } = await loadAgentSettings(args, system);
    const detail = `node ${settings.nodeName}, ${settings.configFile ?? "no config file"}`;
    const problem = await configWarning(settings, system);
    checks = [
      { name: "config", status: problem ? "warn" : "ok", durationMs: elapsedMs(), detail, problem },
      ...(await walk(settings, { ...system, env }, write, signal)),
    ];
  } catch (error) {
    if (!(error instanceof ConfigError)) throw error;
    system.stderr(`limpet: ${describe(error.problem)}\n`);
    const skipped = CHECK_NAMES.map(
      (name): CheckResult => ({ name, status: "skipped", durationMs: 0, detail: "needs config" }),
    );
    checks = [failed("config", error.problem, elapsedMs()), ...skipped];
  } finally {
    stop();
  }
  const failure = checks.find(({ status }) => status === "fail");
  system.stdout(json ? `${JSON.stringify({ ok: !failure, checks }, null, 2)}\n` : render(checks, painter(system)));
  if (!failure) return 0;
  return failure.problem?.code === "config-invalid" ? 2 : 1;
}
