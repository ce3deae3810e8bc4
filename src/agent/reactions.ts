/** What the core's parts do on each other's news. */
import type { NodeClient } from "../identity/node-client.ts";
import { clockProblem, expiryProblem } from "../identity/problems.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { problem } from "../problems/problem.ts";
import { sleep } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import type { ClockWatch } from "../system/clock-watch.ts";
import type { Log } from "../system/log.ts";
import type { Loops } from "../system/loops.ts";
import { formatDuration } from "../values/duration.ts";
import type { NodeLoops } from "./node-loops.ts";

const STUCK_CHECK_MS = 10_000;

export function followCredentials(client: NodeClient, { heartbeat }: NodeLoops, problems: ProblemBoard): void {
  const { credentials } = client;
  let wasValid = true;
  credentials.changed.subscribe(() => {
    problems.reportAll("identity", credentials.problems());
    problems.report("expiry", expiryProblem(client));
    problems.report("clock", clockProblem(client));
    if (credentials.isValid && !wasValid) heartbeat.retryNow();
    wasValid = credentials.isValid;
  });
}

/** A connection that broke may have had the old address. */
export function followLink({ link }: NodeClient, { reporter }: NodeLoops): void {
  link.reconnected.subscribe((cause) => {
    if (cause === "closed" || cause === "unresponsive") reporter.reconcile();
  });
}

export function followClock(watch: ClockWatch, { credentials }: NodeClient, node: NodeLoops, log: Log): void {
  watch.jumped.subscribe((jumpMs) => {
    log.info("the clock jumped, or the device slept", { by: `${jumpMs < 0 ? "-" : "+"}${formatDuration(jumpMs)}` });
    credentials.clockJumped();
    node.heartbeat.beatNow();
    node.reporter.rereadNode();
  });
}

export async function reportStuckLoops(
  loops: Loops,
  clock: Clock,
  problems: ProblemBoard,
  signal: AbortSignal,
): Promise<never> {
  for (;;) {
    await sleep(clock, STUCK_CHECK_MS, signal);
    const why = loops.whyStuck();
    problems.report("loops", why ? problem("loop-stuck", why) : undefined);
  }
}
