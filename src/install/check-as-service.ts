/** Decides whether `limpet --once` is about the installed service, and then adds what only systemd knows of it. */
import { resolve } from "node:path";
import { type Arguments, lastUse, NO_ARGUMENTS } from "../config/arguments.ts";
import { DEFAULT_CONFIG_FILE } from "../config/places.ts";
import { findAgent, portableFlags } from "../config/running-agent.ts";
import { SETTING_FLAGS } from "../config/settings.ts";
import { checkOnce, SERVICE_CHECK } from "../doctor/once.ts";
import { CATALOGUE, type Code } from "../problems/catalogue.ts";
import { type CheckResult, failed } from "../problems/checklist.ts";
import { type Problem, problem } from "../problems/problem.ts";
import type { System } from "../system/system.ts";
import { deviceSettings } from "./device-settings.ts";
import { installedBinary } from "./files.ts";
import { serviceSettings } from "./previous-config.ts";
import { isBooted, recentLog, serviceProperty } from "./service.ts";
import { checkInCopy } from "./service-copy.ts";
import { statusLine } from "./trial.ts";

/** The service's binary, if this process can start a copy of its unit and is not in one. */
async function serviceBinary(system: System): Promise<string | undefined> {
  const { env } = system;
  if (env[SERVICE_CHECK] || env.LIMPET_PREFIX || process.geteuid?.() !== 0 || !(await isBooted())) return undefined;
  return (await findAgent(NO_ARGUMENTS, system))?.invokedAs === "kubelet" ? undefined : installedBinary();
}

/** The flag by which the command means another agent than the service, whose sandbox may hide that agent's files. */
async function flagOfOtherAgent(args: Arguments, system: System): Promise<string | undefined> {
  const own = await deviceSettings(NO_ARGUMENTS, system).catch(() => serviceSettings(system, Buffer.alloc(0)));
  const paths = { "root-dir": own.rootDir, config: own.configFile ?? DEFAULT_CONFIG_FILE, kubeconfig: own.kubeconfig };
  return Object.entries(paths).find(([flag, path]) => resolve(lastUse(args, flag) ?? path) !== path)?.[0];
}

/** The status line also tells of an agent that has no health port. It has an error first, if there is one. */
async function serviceError(system: System): Promise<Problem | undefined> {
  if (["auto-restart", "failed"].includes(await serviceProperty(system, "SubState"))) {
    const log = (await recentLog(system)).trim().split("\n").slice(-4).join("");
    return problem("service-failing", `the service does not stay up: ${log}`);
  }
  const [, code = "", message] = /; ([\w-]+): (.*)/.exec(await statusLine(system)) ?? [];
  const found = Object.hasOwn(CATALOGUE, code) && problem(code as Code, `the running agent reports: ${message}`);
  return found && found.severity === "error" ? found : undefined;
}

export async function checkDevice(
  args: Arguments,
  system: System,
  write: boolean,
  signal: AbortSignal,
): Promise<CheckResult[]> {
  const binary = await serviceBinary(system);
  if (!binary) return checkOnce(args, system, write, signal);
  const other = await flagOfOtherAgent(args, system);
  if (other) system.stderr(`That --${other} is not the service's, so the checks run as you, and not as the service.\n`);
  const flags = portableFlags(args).filter(([flag]) => Object.hasOwn(SETTING_FLAGS, flag));
  // Given no flag, the copy takes the environment of a wrapped agent too.
  const wrappedFlags = flags.length > 0 ? ((await findAgent(NO_ARGUMENTS, system))?.flags ?? []) : [];
  const checks = await (other
    ? checkOnce(args, system, write, signal)
    : checkInCopy(system, { binary, flags, wrappedFlags, write }, signal));
  // An agent with a state folder of its own has nothing to do with the service.
  if (other === "root-dir" || checks.some(({ status }) => status === "fail")) return checks;
  const asked = checks.some(({ name, status }) => name === "agent" && status === "ok");
  const error = asked ? undefined : await serviceError(system);
  return error ? [...checks.filter(({ name }) => name !== "agent"), failed("agent", error, 0)] : checks;
}
