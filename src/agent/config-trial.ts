/** Judges changed settings on a node that was Ready before the change. */
import type { StatusReport } from "../health/status-report.ts";
import { sleep } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";

const FIRST_PROBE_MS = 20_000;
const LONGEST_PAUSE_MS = 3_600_000;
/** The last good settings may work only because an outage has just ended. The agent gets this long to notice that too. */
const GRACE_MS = 45_000;

/**
 * Just after a start, the Node's Ready may be left from the run before. And a node that has just been given a runtime
 * cannot be Ready until the cluster has sent it a CNI plugin.
 */
export function hasReturned({ ready, heartbeat, problems }: StatusReport): boolean {
  const errors = problems.filter(({ severity }) => severity === "error").map(({ code }) => code);
  if (errors.includes("runtime-unreachable") || errors.includes("runtime-not-set")) return false;
  return ready || (heartbeat.renewals > 0 && errors.join() === "pod-network-not-ready");
}

/**
 * Resolves once the last good settings reach the cluster, and the grace has passed. The caller aborts it when the node
 * returns. During an outage no settings work, so the changed ones stay in use.
 */
export async function untilTrialFails(
  lastGoodWorks: (signal: AbortSignal) => Promise<boolean>,
  clock: Clock,
  signal: AbortSignal,
): Promise<void> {
  for (let pauseMs = FIRST_PROBE_MS; ; pauseMs = Math.min(LONGEST_PAUSE_MS, 2 * pauseMs)) {
    await sleep(clock, pauseMs, signal);
    if (!(await lastGoodWorks(signal))) continue;
    await sleep(clock, GRACE_MS, signal);
    if (await lastGoodWorks(signal)) return;
  }
}
