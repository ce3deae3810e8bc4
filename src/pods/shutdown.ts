/** Stops the pods before the device goes down. It is loaded only then. */

import type { Settings } from "../config/settings.ts";
import type { Reachability } from "../kube/reachability.ts";
import { isReady, type NodeView } from "../node/node-view.ts";
import { sleep } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { isAlive } from "./plan/runtime-state.ts";
import { isStart } from "./plan/steps.ts";
import type { RuntimeMonitor } from "./runtime/runtime-monitor.ts";
import type { Pod } from "./spec/pod.ts";
import { hasCriticalPriority } from "./spec/traits.ts";
import type { PodWorker } from "./worker/worker.ts";

interface ShutdownParts {
  settings: Pick<Settings, "shutdownGracePeriod" | "shutdownGracePeriodCriticalPods">;
  clock: Clock;
  view: Pick<NodeView, "node">;
  reachability: Reachability;
  runtimeMonitor: Pick<RuntimeMonitor, "state">;
  stopping: AbortSignal;
}

const POLL_MS = 50;
/** A container has 2 s after SIGTERM however long its hook took, and then the runtime must kill it. */
const OVERTIME_MS = 4000;
/** A network plugin may need the network to give an address back. The next boot does what is left. */
const SANDBOXES_MS = 2000;
/** From the start, so it adds nothing where a pod takes longer than this. */
const REPORT_MS = 1000;

/** Nothing works out the priority of a static pod from its class. */
function isCritical(pod: Pod): boolean {
  return hasCriticalPriority(pod) || /^system-(node|cluster)-critical$/.test(pod.spec.priorityClassName ?? "");
}

function hasContainers(worker: PodWorker): boolean {
  const { observed, progress, isFresh } = worker.syncInput();
  return !isFresh || observed.runs.some(isAlive) || [...progress.busy.values()].some(isStart);
}

function hasSandbox({ handle }: PodWorker): boolean {
  return handle.observed.sandboxes.some(({ ready }) => ready);
}

/** Takes at most the grace period and 12 s, whatever the runtime, the disk and the network do. */
export async function stopPods(parts: ShutdownParts, workers: PodWorker[]): Promise<void> {
  const { settings, clock, view, reachability, runtimeMonitor, stopping } = parts;
  const waitWhile = async (holds: () => boolean, untilMs: number): Promise<void> => {
    while (holds() && clock.monotonicMs() < untilMs) await sleep(clock, POLL_MS, stopping);
  };
  const reportByMs = clock.monotonicMs() + REPORT_MS;
  const totalMs = settings.shutdownGracePeriod;
  const criticalMs = Math.min(totalMs, settings.shutdownGracePeriodCriticalPods ?? Math.min(10_000, totalMs / 3));
  for (const critical of [false, true]) {
    const graceMs = critical ? criticalMs : totalMs - criticalMs;
    const group = workers.filter(({ handle }) => isCritical(handle.pod) === critical);
    const anyHas = (what: (worker: PodWorker) => boolean) => (): boolean =>
      runtimeMonitor.state.kind !== "down" && group.some(what);
    for (const worker of group) worker.suspend(graceMs / 1000);
    await waitWhile(anyHas(hasContainers), clock.monotonicMs() + graceMs + OVERTIME_MS);
    await waitWhile(anyHas(hasSandbox), clock.monotonicMs() + SANDBOXES_MS);
  }
  await waitWhile(() => reachability.isReachable && isReady(view.node), reportByMs);
}
