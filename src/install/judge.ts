/** Judges a change that nobody waits for. An outage undoes nothing, so that may take weeks. */
import { untilTrialFails } from "../agent/config-trial.ts";
import { NO_ARGUMENTS } from "../config/arguments.ts";
import { type HealthAddress, healthAddressOf } from "../config/running-agent.ts";
import { scoped, sleep } from "../system/async.ts";
import type { System } from "../system/system.ts";
import type { Installation } from "./installation.ts";
import { attempt, SERVICE } from "./service.ts";
import type { Look, ServiceWatch } from "./service-watch.ts";
import { STEADY_MS, statusLine } from "./trial.ts";

/** An agent that keeps exiting runs no pods, so that fails the trial with no cluster to ask. One exit may be bad luck. */
const MAX_RESTARTS = 3;
/** As the unit's own. */
const RESTART_PAUSE_MS = 10_000;
/** Each look runs systemctl several times, which a small device feels. */
const PAUSE_MS = { first: 2000, longest: 30_000, growth: 1.05 };
/** The status line then speaks for the agent. */
const NO_HEALTH_PORT: HealthAddress = { healthzBindAddress: "127.0.0.1", healthzPort: 0 };

export type Verdict =
  { state: "passed"; proven: Installation | undefined } | { state: "failed"; why: string } | { state: "closed" };

export interface UnattendedTrial {
  watch: ServiceWatch;
  /** How long the node is given before `previousWorks` can fail it. */
  timeoutMs: number;
  /** Only `previousWorks` can fail it. */
  ignoresExits?: boolean;
  /** Whether there is still something to judge. */
  isOpen(look: Look): Promise<boolean>;
  /** Whether the node has returned. A text says why it never will. */
  hasReturned(address: HealthAddress): Promise<boolean | string>;
  /** Whether the node would be Ready if the change were undone. */
  previousWorks(signal: AbortSignal): Promise<boolean>;
}

export function* pauses(): Generator<number, never> {
  for (let ms = PAUSE_MS.first; ; ms = Math.min(PAUSE_MS.longest, PAUSE_MS.growth * ms)) yield ms;
}

function healthAddress(system: System): Promise<HealthAddress> {
  return healthAddressOf(NO_ARGUMENTS, system).catch(() => NO_HEALTH_PORT);
}

async function watchRuns(system: System, trial: UnattendedTrial, signal: AbortSignal): Promise<Verdict> {
  const { clock } = system;
  const pause = pauses();
  let restartsBefore = Number.POSITIVE_INFINITY;
  let ownStarts = 0;
  let streak: { run: string; sinceMs: number } | undefined;
  for (;;) {
    const look = await trial.watch.look();
    if (!(await trial.isOpen(look))) return { state: "closed" };
    restartsBefore = Math.min(restartsBefore, look.restarts);
    if (!trial.ignoresExits && look.restarts - restartsBefore >= MAX_RESTARTS)
      return { state: "failed", why: "the service does not stay up" };
    if (!trial.ignoresExits && look.activity === "stuck") {
      if (++ownStarts > MAX_RESTARTS) return { state: "failed", why: "systemd does not start the service" };
      await attempt(system, ["systemctl", "start", "--no-block", SERVICE]);
      await sleep(clock, RESTART_PAUSE_MS, signal);
      continue;
    }
    const returned = look.activity === "active" && (await trial.hasReturned(await healthAddress(system)));
    if (typeof returned === "string") return { state: "failed", why: returned };
    if (!returned) streak = undefined;
    else if (streak?.run !== look.run) streak = { run: look.run, sinceMs: clock.monotonicMs() };
    else if (clock.monotonicMs() - streak.sinceMs >= STEADY_MS) return { state: "passed", proven: look.startedFrom };
    await sleep(clock, streak ? PAUSE_MS.first : pause.next().value, signal);
  }
}

async function untilOnlyPreviousWorks(system: System, trial: UnattendedTrial, signal: AbortSignal): Promise<Verdict> {
  const previousWorks = async (own: AbortSignal): Promise<boolean> =>
    (await trial.watch.look()).activity !== "stopped" && trial.previousWorks(own);
  const { clock } = system;
  await Promise.all([untilTrialFails(previousWorks, clock, signal), sleep(clock, trial.timeoutMs, signal)]);
  const line = (await statusLine(system)) || "the service has not started";
  return { state: "failed", why: `the node is not Ready, though what ran before reaches the cluster: ${line}` };
}

export async function judge(system: System, trial: UnattendedTrial): Promise<Verdict> {
  let probing: Promise<unknown> = Promise.resolve();
  try {
    return await scoped(new AbortController().signal, (signal) => {
      const fails = untilOnlyPreviousWorks(system, trial, signal);
      probing = fails.catch(() => {});
      return Promise.race([watchRuns(system, trial, signal), fails]);
    });
  } finally {
    // A check that is under way has a unit to remove.
    await probing;
  }
}
