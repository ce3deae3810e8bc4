import { ConfigError } from "../config/config-error.ts";
import type { Settings } from "../config/settings.ts";
import { onAbort } from "../system/async.ts";
import { reasonOf } from "../system/errors.ts";
import { healthRoutes } from "./routes.ts";
import type { HealthSource } from "./status-report.ts";

const IDLE_SECONDS = 10;
const MAX_BODY_BYTES = 4096;

/** Opens the healthz port and the read-only port, those that are set, until the signal aborts. */
export function serveHealth(settings: Settings, source: HealthSource, signal: AbortSignal): void {
  const { fetch } = healthRoutes(source);
  const listeners = [
    ["--healthz-port", settings.healthzBindAddress, settings.healthzPort],
    ["--read-only-port", settings.address, settings.readOnlyPort],
  ] as const;
  for (const [flag, hostname, port] of listeners) {
    if (port === 0) continue;
    try {
      const limits = { idleTimeout: IDLE_SECONDS, maxRequestBodySize: MAX_BODY_BYTES };
      const server = Bun.serve({ hostname, port, fetch, development: false, reusePort: false, ...limits });
      onAbort(signal, () => void server.stop(true));
    } catch (error) {
      const remedy = "Stop what holds the port (a kubelet?), or choose another port or address.";
      throw new ConfigError(flag, `cannot listen on ${hostname} port ${port}: ${reasonOf(error)}`, remedy);
    }
  }
}
