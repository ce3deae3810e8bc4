/** The health ports. HTTP and the routes are loaded at the first connection, which many devices never get. */
import { ConfigError } from "../config/config-error.ts";
import type { Settings } from "../config/settings.ts";
import type { FrontEnd } from "../http/front-end.ts";
import { type InboundConnection, listen } from "../http/listener.ts";
import type { Clock } from "../system/clock.ts";
import { reasonOf } from "../system/errors.ts";
import type { HealthSource } from "./status-report.ts";

export const HEALTH_LIMITS = { maxConnections: 256, firstDeadlineMs: 10_000 };

/** Opens the healthz port and the read-only port, those that are set, until the signal aborts. */
export async function serveHealth(
  settings: Settings,
  source: HealthSource,
  clock: Clock,
  signal: AbortSignal,
): Promise<void> {
  const listeners = [
    ["--healthz-port", settings.healthzBindAddress, settings.healthzPort],
    ["--read-only-port", settings.address, settings.readOnlyPort],
  ] as const;
  for (const [flag, host, port] of listeners) {
    if (port === 0) continue;
    let frontEnd: Promise<FrontEnd> | undefined;
    const serve = (connection: InboundConnection): void => {
      frontEnd ??= import("./routes.ts").then((it) => it.healthFrontEnd(source, flag === "--read-only-port"));
      void frontEnd.then((it) => it.accept(connection));
    };
    try {
      await listen({ host, port, ...HEALTH_LIMITS }, clock, serve, signal);
    } catch (error) {
      if (signal.aborted) return;
      const remedy = "Stop what holds the port (a kubelet?), or choose another port or address.";
      throw new ConfigError(flag, `cannot listen on ${host} port ${port}: ${reasonOf(error)}`, remedy);
    }
  }
}
