/** What only an administrator can do to a Node that exists already. */
import type { Settings } from "../config/settings.ts";
import { LocalAgent } from "../health/local-agent.ts";
import type { StatusReport } from "../health/status-report.ts";
import type { System } from "../system/system.ts";
import { NO_RUNTIME_TAINT, type Taint } from "../values/taints.ts";
import { exists } from "./files.ts";

const NODE_WAIT_MS = 5000;

export function untaintAdvice(nodeName: string, isCertain: boolean): string {
  const { key, effect } = NO_RUNTIME_TAINT;
  const why = isCertain
    ? "The Node registered without a runtime, and its taint keeps pods away."
    : "If the Node has registered without a runtime, its taint keeps pods away.";
  return `${why} Have an administrator run:\n  kubectl taint node ${nodeName} ${key}:${effect}-\n`;
}

/** Empty if there is nothing to add. */
export function existingNodeAdvice(nodeName: string, labels: Record<string, string>, taints: Taint[]): string {
  const words = {
    label: Object.entries(labels).map(([key, value]) => `${key}=${value}`),
    taint: taints.map(({ key, value, effect }) => `${key}${value ? `=${value}` : ""}:${effect}`),
  };
  const commands = Object.entries(words)
    .filter(([, all]) => all.length > 0)
    .map(([verb, all]) => `  kubectl ${verb} node ${nodeName} --overwrite ${all.join(" ")}\n`);
  return commands.length > 0 ? `The Node exists already, so have an administrator run:\n${commands.join("")}` : "";
}

export async function askAgent(settings: Settings): Promise<StatusReport | undefined> {
  if (settings.healthzPort === 0) return undefined;
  return (await new LocalAgent(settings).status(2000).catch(() => undefined))?.report;
}

/** The agent knows for certain once it has seen its Node. Offline, that it has just gained a runtime must do. */
export async function taintAdvice(
  settings: Settings,
  system: System,
  hadNoRuntime: boolean,
  isStarted: boolean,
): Promise<string> {
  if (!settings.containerRuntimeEndpoint || !(await exists(settings.kubeconfig))) return "";
  const { clock } = system;
  const endMs = clock.monotonicMs() + (isStarted ? NODE_WAIT_MS : 0);
  let report = await askAgent(settings);
  while (!report?.node.registered && clock.monotonicMs() < endMs) {
    await Bun.sleep(200);
    report = await askAgent(settings);
  }
  const isCertain = isStarted && report?.node.registered === true;
  const isTainted = isCertain ? report?.problems.some(({ code }) => code === "no-runtime-taint") : hadNoRuntime;
  return isTainted ? untaintAdvice(settings.nodeName, isCertain) : "";
}
