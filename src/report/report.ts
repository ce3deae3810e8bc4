/** `limpet report`: all that is needed to find a fault. A part that cannot be had says why, and the rest is still there. */
import type { Arguments } from "../config/arguments.ts";
import { OPTIONS } from "../config/options.ts";
import { environmentOf, findAgent } from "../config/running-agent.ts";
import type { Settings } from "../config/settings.ts";
import { checkRuntime } from "../cri/client.ts";
import { checkDevice } from "../install/check-as-service.ts";
import { deviceSettings } from "../install/device-settings.ts";
import { isService } from "../install/reset.ts";
import { execute, SERVICE } from "../install/service.ts";
import { messageOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { VERSION } from "../system/version.ts";
import { readHistory, readStatus } from "./device-state.ts";
import { environmentsOfUnit, lastGoodEnvironments } from "./environments.ts";
import { redactor } from "./secrets.ts";

const LOG_LINES = 1000;

/** Durations are in milliseconds, and sizes in bytes. */
function settingsInForce(settings: Settings): object {
  const values = Object.entries(settings).filter(([key]) => OPTIONS.has(key));
  return {
    file: settings.configFile,
    given: [...settings.given],
    ignored: settings.ignored,
    values: Object.fromEntries(values),
  };
}

async function versions(settings: Settings | undefined, system: System, signal: AbortSignal): Promise<object> {
  const { kernelVersion, osImage, architecture } = await system.machine.facts();
  const socket = settings?.containerRuntimeEndpoint;
  const runtime = socket ? await checkRuntime(socket, system.clock, signal).catch(messageOf) : "none";
  const systemd = (await execute(system, ["systemctl", "--version"]).catch(() => "none")).split("\n")[0];
  return { limpet: VERSION, bun: Bun.version, kernelVersion, osImage, architecture, runtime, systemd };
}

async function onceResult(args: Arguments, system: System, signal: AbortSignal): Promise<object> {
  const checks = await checkDevice(args, system, false, signal);
  return { ok: checks.every(({ status }) => status !== "fail"), checks };
}

async function recentLog(unit: string | undefined, system: System): Promise<string> {
  if (!unit) return "This agent is not a systemd service, so its log is wherever its standard error goes.";
  const argv = ["journalctl", "--unit", unit, `--lines=${LOG_LINES}`, "--output=short-iso", "--no-pager"];
  return execute(system, argv).catch((error) => `The journal cannot be read: ${messageOf(error)}`);
}

/** The text of each file, by its name. */
export async function gatherReport(
  args: Arguments,
  system: System,
  signal: AbortSignal,
): Promise<Record<string, string>> {
  const loading = deviceSettings(args, system);
  const settings = await loading.catch(() => undefined);
  const agent = await findAgent(args, system);
  const agentEnv = agent?.isRunning ? await environmentOf(system, agent.pid) : {};
  const ownUnit = !settings || (await isService(settings, system)) ? SERVICE : undefined;
  const unit = agent?.invokedAs === "kubelet" ? "kubelet.service" : ownUnit;
  const unitEnvs = unit ? await environmentsOfUnit(unit, system) : [];
  const lastGoodEnvs = await lastGoodEnvironments(settings, system);
  const redact = await redactor(settings, [agentEnv, ...unitEnvs, ...lastGoodEnvs, system.env], system);
  const json = async (work: Promise<unknown>): Promise<string> => {
    const value = await work.catch((error: unknown) => ({ error: messageOf(error) }));
    return `${JSON.stringify(value, (_, each) => (typeof each === "string" ? redact(each) : each), 2)}\n`;
  };
  return {
    "status.json": await json(readStatus(args, system).then(({ raw }) => raw)),
    "events.json": await json(readHistory(args, system)),
    "once.json": await json(onceResult(args, system, signal)),
    "settings.json": await json(loading.then(settingsInForce)),
    "versions.json": await json(versions(settings, system, signal)),
    "agent.log": `${redact(await recentLog(unit, system))}\n`,
  };
}
