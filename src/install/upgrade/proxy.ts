/** The timer has none of the operator's environment, so a download also finds the proxy where the agent does. */
import type { Identity } from "../../identity/identity.ts";
import type { System } from "../../system/system.ts";
import { SERVICE, systemctl } from "../service.ts";

/** This process's own variables win, then the service's, and then the kubeconfig's `proxy-url`. */
export async function proxyEnvironment(system: System, identity: Identity): Promise<System["env"]> {
  const proxy = (await identity.kubeconfig.profile().catch(() => undefined))?.config.cluster.proxy?.href;
  const service = await systemctl(system, "show", "--value", "--property=Environment", SERVICE).catch(() => "");
  const variables = [...service.matchAll(/\b((?:https?|no)_proxy)=([^\s"]*)/gi)];
  return {
    ...{ http_proxy: proxy, https_proxy: proxy },
    ...Object.fromEntries(variables.map(([, name = "", value]) => [name.toLowerCase(), value])),
    ...system.env,
  };
}
