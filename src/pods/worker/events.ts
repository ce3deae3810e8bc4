import type { PodHandle } from "../managed-pod.ts";
import { endingOf, type Lifecycle } from "../plan/lifecycle.ts";
import type { Observed } from "../plan/runtime-state.ts";
import type { SyncInput } from "../plan/sync-input.ts";
import { containerNamed } from "../spec/traits.ts";
import { waitingOf } from "../status/generate.ts";

/** Records an Event for each container that, since `before`, has crashed, run out of memory or begun to back off. */
export function recordExits(handle: PodHandle, before: Observed, input: SyncInput): void {
  for (const { id, name, state, reason, exitCode, lost, interrupted } of input.observed.runs) {
    const container = containerNamed(input.pod, name);
    const isKnown = before.runs.some((run) => run.id === id && run.state === "exited" && run.reason === reason);
    if (state !== "exited" || isKnown || !container) continue;
    const wasStopped = lost || interrupted || input.lifecycle.state !== "running" || input.containersToKill.has(id);
    if (reason === "OOMKilled") handle.recordEvent("Warning", "OOMKilled", `Container ${name} ran out of memory`, name);
    else if (exitCode !== 0 && !wasStopped)
      handle.recordEvent("Warning", "Crashed", `Container ${name} exited with code ${exitCode}`, name);
    if (waitingOf(input, container)?.reason === "CrashLoopBackOff")
      handle.recordEvent("Warning", "BackOff", `Back-off restarting failed container ${name}`, name);
  }
}

/** Records an Event if the node has just decided to end the pod. */
export function recordEnding(handle: PodHandle, before: Lifecycle, after: Lifecycle): void {
  const failure = !endingOf(before) && endingOf(after)?.failure;
  if (failure)
    handle.recordEvent(failure.reason === "DeadlineExceeded" ? "Normal" : "Warning", failure.reason, failure.message);
}
