/** The timer has none of the operator's environment, so an upgrade also finds the proxy where the agent does. */
import { NO_ARGUMENTS } from "../config/arguments.ts";
import { environmentOf, findAgent } from "../config/running-agent.ts";
import type { NodeClient } from "../identity/node-client.ts";
import { SERVICE, systemctl } from "../install/service.ts";
import type { System } from "../system/system.ts";

/** The running agent's include those of an `EnvironmentFile=`, but only root can read them. */
async function serviceVariables(system: System): Promise<string[]> {
  const agent = await findAgent(NO_ARGUMENTS, system);
  const running = agent?.isRunning ? Object.entries(await environmentOf(system, agent.pid)) : [];
  if (running.length > 0 || system.env.LIMPET_PREFIX) return running.map((entry) => entry.join("="));
  const line = await systemctl(system, "show", "--value", "--property=Environment", SERVICE).catch(() => "");
  return [...line.matchAll(/"([^"]*)"|\S+/g)].map(([word, quoted]) => quoted ?? word);
}

/** Adds the service's proxy variables. They are in lower case, so this process's own win in either. */
export async function withServiceProxy(system: System): Promise<System> {
  const proxies = (await serviceVariables(system)).flatMap((variable) => {
    const [, name, value] = /^((?:https?|no)_proxy)=(.*)/i.exec(variable) ?? [];
    return name ? [[name.toLowerCase(), value]] : [];
  });
  return { ...system, env: { ...Object.fromEntries(proxies), ...system.env } };
}

/** For downloads, the kubeconfig's `proxy-url` comes after the variables. */
export async function downloadEnvironment({ env }: System, client: NodeClient): Promise<System["env"]> {
  const proxy = (await client.files.kubeconfig.load().catch(() => undefined))?.config.cluster.proxy?.href;
  return { http_proxy: proxy, https_proxy: proxy, ...env };
}
