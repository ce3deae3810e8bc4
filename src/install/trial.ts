/** Judges an upgrade by the agent's own /readyz. */
import type { Settings } from "../config/settings.ts";
import { LocalAgent } from "../health/local-agent.ts";
import { sleep } from "../system/async.ts";
import type { System } from "../system/system.ts";
import { mainPid } from "./service.ts";

/** A version that is Ready for a moment and then crashes must not pass. */
const STEADY_MS = 5000;
const POLL_MS = 250;

export async function isReady(settings: Settings): Promise<boolean> {
  if (settings.healthzPort === 0) return false;
  return new LocalAgent(settings).passes("/readyz", 5000).catch(() => false);
}

/** An agent that has fallen back on an older config is Ready, and proves nothing about the one on trial. */
async function usesItsConfig(settings: Settings): Promise<boolean> {
  const status = await new LocalAgent(settings).status(5000).catch(() => undefined);
  return status?.report.problems.every(({ code }) => code !== "config-invalid") ?? false;
}

/** Whether one process of the service becomes Ready within `timeoutMs` and stays so. An abort counts as no. */
export async function becomesReady(
  system: System,
  settings: Settings,
  timeoutMs: number,
  signal: AbortSignal,
): Promise<boolean> {
  const { clock } = system;
  const deadline = clock.monotonicMs() + timeoutMs;
  let streak: { pid: number; since: number } | undefined;
  while (!signal.aborted && (streak?.since ?? clock.monotonicMs()) < deadline) {
    const pid = (await isReady(settings)) && (await usesItsConfig(settings)) ? await mainPid(system) : 0;
    if (pid !== streak?.pid) streak = pid === 0 ? undefined : { pid, since: clock.monotonicMs() };
    if (streak && clock.monotonicMs() - streak.since >= STEADY_MS) return true;
    await sleep(clock, POLL_MS, signal).catch(() => {});
  }
  return false;
}
