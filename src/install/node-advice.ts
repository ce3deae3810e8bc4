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
export function existingNodeAdvice(nodeName: string, taints: Taint[]): string {
  const words = taints.map(({ key, value, effect }) => `${key}${value ? `=${value}` : ""}:${effect}`).join(" ");
  return (
    words &&
    `The Node exists already, so have an administrator run:\n  kubectl taint node ${nodeName} --overwrite ${words}\n`
  );
}

/** A node may not read DaemonSets, so limpet cannot tell whether this has been done. */
export const DAEMON_SET_ADVICE = `This node runs no pods. A DaemonSet that tolerates every taint, as kubeadm's kube-proxy does, still gets a pod here,
which stalls its rollouts. Once for each cluster, have an administrator run:
  kubectl -n kube-system patch daemonset kube-proxy --patch '{"spec":{"template":{"spec":{"affinity":{"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"limpet/runtime","operator":"NotIn","values":["none"]}]}]}}}}}}}'
`;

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
