/** What only an administrator can do to a Node that exists already. */
import { NO_RUNTIME_TAINT, type Taint } from "../values/taints.ts";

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
