/** `limpet --once`: one diagnostic pass, in this process. */
import { claimRootFolder, isRootFolderClaimed } from "../agent/root-folder.ts";
import { type Arguments, NO_ARGUMENTS } from "../config/arguments.ts";
import { ConfigError } from "../config/config-error.ts";
import { refuseToDropPods } from "../config/damage.ts";
import { findAgent, type HealthAddress, loadAgentSettings } from "../config/running-agent.ts";
import { loadSettings, type Settings } from "../config/settings.ts";
import { settingWarnings } from "../config/warnings.ts";
import { LocalAgent } from "../health/local-agent.ts";
import { nodeIpProblem } from "../node/addresses.ts";
import { CATALOGUE, type Code } from "../problems/catalogue.ts";
import { Checklist, type CheckResult, type Finding, failed, skip } from "../problems/checklist.ts";
import { type Problem, ProblemError } from "../problems/problem.ts";
import { scoped } from "../system/async.ts";
import { messageOf } from "../system/errors.ts";
import { loadLibc } from "../system/libc.ts";
import type { System } from "../system/system.ts";
import { realNetwork } from "../transport/real-network.ts";
import { CHECK_NAMES, type DiagnosisParts, diagnose } from "./diagnosis.ts";

/** Set in a copy of the service's unit: to "unit", or to "wrapper" if that unit starts limpet through another program. */
export const SERVICE_CHECK = "LIMPET_SERVICE_CHECK";

/** A check has room for one problem, so all go under the code of the first. */
async function configWarning(settings: Settings, { disk, machine }: System): Promise<Problem | undefined> {
  const all = [nodeIpProblem(settings.nodeIP, machine) ?? [], await settingWarnings(settings, disk)].flat();
  const message = all.map((it) => it.message).join("; ");
  return all[0] && { ...all[0], message, remedy: [...new Set(all.map((it) => it.remedy))].join(" ") };
}

function walk(
  settings: Settings,
  system: System,
  { write, inspectRoot }: Pick<DiagnosisParts, "write" | "inspectRoot">,
  signal: AbortSignal,
): Promise<CheckResult[]> {
  const network = realNetwork(system.clock, loadLibc());
  return diagnose({ settings, system, network, write, inspectRoot }, signal);
}

/** Whether an agent with those results would renew the Lease, and reach its runtime. */
export function wouldBeReady(checks: CheckResult[]): boolean {
  const renews = checks.some(({ name, status }) => name === "lease" && status === "ok");
  // What the running agent reports is about its own settings.
  return renews && checks.every(({ name, problem }) => name === "agent" || problem?.code !== "runtime-unreachable");
}

/** For the running agent, about other settings than its own. */
export async function wouldWork(settings: Settings, system: System, signal: AbortSignal): Promise<boolean> {
  const dryRun = { write: false, inspectRoot: async () => ({ agentRunning: true }) };
  return wouldBeReady(await scoped(signal, (own) => walk(settings, system, dryRun, own)).catch(() => []));
}

/** The agent may meet what these checks do not: it has read its files at another time, and it runs the pods. */
async function checkRunningAgent(address: HealthAddress): Promise<Finding> {
  if (address.healthzPort === 0) return skip("it has no health port; see: systemctl status limpet");
  const { report } = await new LocalAgent(address).status(5000).catch((error: unknown) => {
    throw new ProblemError("loop-stuck", `an agent holds the state folder, but ${messageOf(error)}`);
  });
  const error = report.problems.find(({ severity }) => severity === "error");
  if (!error) return { detail: "runs, and has no error" };
  const code = Object.hasOwn(CATALOGUE, error.code) ? (error.code as Code) : "internal-error";
  throw new ProblemError(code, `the running agent reports: ${error.message}`, error.remedy);
}

export async function checkOnce(
  args: Arguments,
  system: System,
  write: boolean,
  signal: AbortSignal,
): Promise<CheckResult[]> {
  const { clock } = system;
  const startedMs = clock.monotonicMs();
  const elapsedMs = (): number => Math.round(clock.monotonicMs() - startedMs);
  try {
    // The unit may have changed since the running agent was started, and it is the unit that is to be checked.
    const { settings, env } =
      system.env[SERVICE_CHECK] === "unit"
        ? { settings: await loadSettings(args, system), env: system.env }
        : await loadAgentSettings(args, system);
    await refuseToDropPods(settings, system.disk);
    const detail = `node ${settings.nodeName}, ${settings.configFile ?? "no config file"}`;
    const problem = await configWarning(settings, system);
    const checks: CheckResult[] = [
      { name: "config", status: problem ? "warn" : "ok", durationMs: elapsedMs(), detail, problem },
    ];
    let agentRunning = false;
    const inspectRoot = async (): Promise<{ agentRunning: boolean }> => {
      if (write) await claimRootFolder(settings.rootDir, system, loadLibc(), signal);
      else agentRunning = await isRootFolderClaimed(settings.rootDir, loadLibc());
      return { agentRunning };
    };
    checks.push(...(await walk(settings, { ...system, env }, { write, inspectRoot }, signal)));
    if (!agentRunning || checks.some(({ status }) => status === "fail")) return checks;
    const address = (await findAgent(system.env[SERVICE_CHECK] ? NO_ARGUMENTS : args, system))?.health ?? settings;
    return [...checks, await new Checklist(clock, signal).run("agent", () => checkRunningAgent(address))];
  } catch (error) {
    if (!(error instanceof ConfigError)) throw error;
    const skipped = CHECK_NAMES.map(
      (name): CheckResult => ({ name, status: "skipped", durationMs: 0, detail: "needs config" }),
    );
    return [failed("config", error.problem, elapsedMs()), ...skipped];
  }
}
