/** Judges a change by what the agent itself reports. */
import { hasReturned } from "../agent/config-trial.ts";
import type { HealthAddress } from "../config/running-agent.ts";
import { LocalAgent } from "../health/local-agent.ts";
import { sleep } from "../system/async.ts";
import type { System } from "../system/system.ts";
import { mainPid, serviceProperty } from "./service.ts";

/** A version that is Ready for a moment and then crashes must not pass. */
export const STEADY_MS = 5000;
const POLL_MS = 250;
/** How long a version that has been Ready may take to be so again. */
const RETURN_MS = 120_000;

/** The message of another problem may quote an earlier status line. */
const FALLEN_BACK = /^[^;]*; config-invalid:/;

/** An agent that has fallen back on an older config is Ready, and proves nothing about the present one. */
type NodeState = "ready" | "not-ready" | "fallen-back";

/** The line of `systemctl status`. systemd keeps that of a process which has gone. */
export async function statusLine(system: System): Promise<string> {
  if ((await mainPid(system)) === 0) return "";
  return serviceProperty(system, "StatusText");
}

export async function hasFallenBack(system: System): Promise<boolean> {
  return FALLEN_BACK.test(await statusLine(system));
}

export async function stateOf(system: System, address: HealthAddress): Promise<NodeState> {
  const hasPort = address.healthzPort !== 0;
  const report = hasPort && (await new LocalAgent(address).status(5000).catch(() => undefined))?.report;
  if (report) {
    if (report.problems.some(({ code }) => code === "config-invalid")) return "fallen-back";
    return hasReturned(report) ? "ready" : "not-ready";
  }
  // The older config may have another health port.
  const line = await statusLine(system);
  if (FALLEN_BACK.test(line)) return "fallen-back";
  return !hasPort && /^Node \S+ is Ready/.test(line) ? "ready" : "not-ready";
}

/** Whether the node is Ready on its config file. */
export async function isReady(system: System, address: HealthAddress): Promise<boolean> {
  return (await stateOf(system, address)) === "ready";
}

/** Whether the node is Ready, if only on its last good config. */
export async function isUp(system: System, address: HealthAddress): Promise<boolean> {
  const state = await stateOf(system, address);
  return state === "ready" || (state === "fallen-back" && /^Node \S+ is Ready/.test(await statusLine(system)));
}

/** Whether one process of the service becomes Ready within `timeoutMs` and stays so. An abort counts as no. */
export async function becomesReady(
  system: System,
  address: HealthAddress,
  timeoutMs: number,
  signal: AbortSignal,
): Promise<boolean> {
  const { clock } = system;
  const deadline = clock.monotonicMs() + timeoutMs;
  let streak: { pid: number; since: number } | undefined;
  while (!signal.aborted && (streak?.since ?? clock.monotonicMs()) < deadline) {
    const state = await stateOf(system, address);
    if (state === "fallen-back") return false;
    const pid = state === "ready" ? await mainPid(system) : 0;
    if (pid !== streak?.pid) streak = pid === 0 ? undefined : { pid, since: clock.monotonicMs() };
    if (streak && clock.monotonicMs() - streak.since >= STEADY_MS) return true;
    await sleep(clock, POLL_MS, signal).catch(() => {});
  }
  return false;
}

/**
 * Whether the node is Ready again after a rollback. `timeoutMs` is what the change was given, and says nothing of how
 * fast the device is. So once it has passed, the wait ends only if the agent names a problem.
 */
export async function returnsAfterRollback(
  system: System,
  address: HealthAddress,
  timeoutMs: number,
): Promise<boolean> {
  const { clock } = system;
  const startedMs = clock.monotonicMs();
  while (!(await isUp(system, address))) {
    const hasProblem = (await statusLine(system)).includes("; ");
    if (clock.monotonicMs() - startedMs >= (hasProblem ? timeoutMs : Math.max(timeoutMs, RETURN_MS))) return false;
    await sleep(clock, POLL_MS, new AbortController().signal);
  }
  return true;
}
