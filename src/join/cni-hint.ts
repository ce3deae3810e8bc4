import type { Settings } from "../config/settings.ts";
import { checkRuntime } from "../cri/client.ts";
import { hasCode } from "../problems/problem.ts";
import type { System } from "../system/system.ts";

/** Whether the runtime answers and has no pod network, and limpet is not set to make one. */
export async function lacksCniConfig(settings: Settings, system: System, signal: AbortSignal): Promise<boolean> {
  if (!settings.containerRuntimeEndpoint || settings.podNetwork === "device") return false;
  return checkRuntime(settings.containerRuntimeEndpoint, system.clock, signal).then(
    () => false,
    (error) => hasCode(error, "pod-network-not-ready"),
  );
}
