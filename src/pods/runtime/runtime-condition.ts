/** What the runtime's state means for the Node's Ready condition. */

import type { RuntimeReport } from "../../node/runtime.ts";
import type { Pleg } from "./pleg.ts";

/** A restart of the runtime that is over within this time does not make the Node, and so its pods, unready. */
const RESTART_GRACE_MS = 10_000;

export function runtimeCondition({ state, facts }: Pleg, wasReady: boolean, nowMs: number): RuntimeReport["condition"] {
  if (state.kind === "unknown") return { state: "unknown" };
  if (state.kind === "down") {
    const brief = wasReady && facts && nowMs - state.sinceMs < RESTART_GRACE_MS;
    return brief ? { state: "ready" } : { state: "not-ready", message: `container runtime is down: ${state.message}` };
  }
  const trouble = state.networkTrouble;
  return trouble
    ? { state: "not-ready", message: `container runtime network not ready: ${trouble}` }
    : { state: "ready" };
}
