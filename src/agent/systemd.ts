import { open } from "node:fs";
import type { HealthSource, StatusReport } from "../health/status-report.ts";
import { sleep } from "../system/async.ts";
import type { Notify } from "../system/notify.ts";
import type { System } from "../system/system.ts";

const STATUS_EVERY_MS = 10_000;

/** The kernel closes this file however the process ends, which limpet-guard.path notices even if the unit is unusable. */
export function holdRunMarker({ env }: System): void {
  if (env.RUNTIME_DIRECTORY === "/run/limpet") open("/run/limpet/running", "w", () => {});
}

function statusLine({ node, ready, problems: [first] }: StatusReport): string {
  const state = `Node ${node.name} is ${ready ? "Ready" : "not Ready"}`;
  return first ? `${state}; ${first.code}: ${first.message}` : state;
}

/** Keeps the line in `systemctl status` current. Call the result whenever it may have changed. */
export function statusPublisher(notify: Notify, health: HealthSource): () => void {
  let shown = "";
  return () => {
    const line = statusLine(health.report());
    if (line !== shown) notify([`STATUS=${line}`]);
    shown = line;
  };
}

/** Feeds systemd's watchdog, unless one of the agent's loops is stuck. */
export async function feedWatchdog(
  notify: Notify,
  health: HealthSource,
  { clock, env }: System,
  onTick: () => void,
  signal: AbortSignal,
): Promise<never> {
  const watchdogMs = Number(env.WATCHDOG_USEC) / 1000;
  for (;;) {
    if (watchdogMs > 0 && health.liveness().every(({ failure }) => !failure)) notify(["WATCHDOG=1"]);
    onTick();
    await sleep(clock, Math.min(STATUS_EVERY_MS, watchdogMs / 3 || STATUS_EVERY_MS), signal);
  }
}
