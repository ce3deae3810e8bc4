/**
 * Judges a change that nobody waits for: one that was installed with `--no-start` or during an outage, or that dpkg had
 * only unpacked. The change stays on trial through reboots, and an outage undoes nothing.
 */
import { untilTrialFails } from "../agent/config-trial.ts";
import { lastGoodArguments } from "../agent/last-good-config.ts";
import { NO_ARGUMENTS } from "../config/arguments.ts";
import { type HealthAddress, healthAddressOf } from "../config/running-agent.ts";
import { wouldBeReady } from "../doctor/once.ts";
import { scoped, sleep } from "../system/async.ts";
import type { System } from "../system/system.ts";
import { exists, LAST_GOOD_CONFIG } from "./files.ts";
import { binaryOf, endTrial, PREVIOUS_CONFIG, rollbackProgram } from "./rollback.ts";
import { prepareToAdminister, serviceProperty } from "./service.ts";
import { checkInCopy } from "./service-copy.ts";
import { becomesReady, stateOf, statusLine } from "./trial.ts";

/** An agent that keeps exiting runs no pods, so that fails the trial with no cluster to ask. One exit may be bad luck. */
const MAX_RESTARTS = 3;
/** An outage may last for weeks, so the pause between looks grows. */
const PAUSE_MS = { first: 500, longest: 30_000, growth: 1.05 };
/** The status line then speaks for the agent. */
const NO_HEALTH_PORT: HealthAddress = { healthzBindAddress: "127.0.0.1", healthzPort: 0 };

/**
 * Whether the node would be Ready after a rollback. The previous binary is asked, with the previous config, since a
 * new one that cannot reach the cluster would take its own fault for an outage.
 */
export async function rollbackWouldHelp(system: System, signal: AbortSignal): Promise<boolean> {
  const program = await rollbackProgram(system);
  if (!program) return false;
  const lastGood = await lastGoodArguments({ ...system, env: { LIMPET_LAST_GOOD_CONFIG: LAST_GOOD_CONFIG } });
  // Given no setting at all, it would take those of the running agent.
  const flag: [string, string[]] = (await exists(PREVIOUS_CONFIG)) ? ["config", [PREVIOUS_CONFIG]] : ["v", ["0"]];
  const request = {
    binary: binaryOf(program),
    flags: [flag],
    wrappedFlags: [...(lastGood?.flags ?? [])],
    write: false,
  };
  const checks = await checkInCopy(system, request, signal).catch(() => []);
  return wouldBeReady(checks);
}

function* pauses(): Generator<number, never> {
  for (let ms = PAUSE_MS.first; ; ms = Math.min(PAUSE_MS.longest, PAUSE_MS.growth * ms)) yield ms;
}

/** Resolves to why the agent has failed, or to undefined once the trial is over in any other way. */
async function watchAgent(system: System, signal: AbortSignal): Promise<string | undefined> {
  let restartsBefore = Number.POSITIVE_INFINITY;
  for (const pause = pauses(); await rollbackProgram(system); await sleep(system.clock, pause.next().value, signal)) {
    const restarts = Number(await serviceProperty(system, "NRestarts"));
    restartsBefore = Math.min(restartsBefore, restarts);
    if (restarts - restartsBefore >= MAX_RESTARTS) return "the service does not stay up";
    const address = await healthAddressOf(NO_ARGUMENTS, system).catch(() => NO_HEALTH_PORT);
    const state = await stateOf(system, address);
    if (state === "fallen-back") return `the agent cannot use its settings: ${await statusLine(system)}`;
    if (state === "ready" && (await becomesReady(system, address, PAUSE_MS.first, signal))) break;
  }
  return undefined;
}

async function untilOnlyPreviousWorks(system: System, timeoutMs: number, signal: AbortSignal): Promise<string> {
  // A service that the operator has stopped fails nothing.
  const previousWorks = async (own: AbortSignal): Promise<boolean> =>
    (await serviceProperty(system, "ActiveState")) !== "inactive" && rollbackWouldHelp(system, own);
  await Promise.all([untilTrialFails(previousWorks, system.clock, signal), sleep(system.clock, timeoutMs, signal)]);
  return `the node is not Ready, though what ran before reaches the cluster: ${await statusLine(system)}`;
}

/** Resolves to why the change must be undone, which is left to the caller. Otherwise the trial has ended. */
export async function finishTrial(system: System, timeoutMs: number): Promise<string | undefined> {
  prepareToAdminister(system, "install");
  const never = new AbortController().signal;
  const hasStarted = async (): Promise<boolean> =>
    !["", system.env.LIMPET_RUN_BEFORE].includes(await serviceProperty(system, "InvocationID"));
  for (const pause = pauses(); (await rollbackProgram(system)) && !(await hasStarted()); )
    await sleep(system.clock, pause.next().value, never);
  let probing: Promise<unknown> = Promise.resolve();
  const failure = await scoped(never, (signal) => {
    const fails = untilOnlyPreviousWorks(system, timeoutMs, signal);
    probing = fails.catch(() => {});
    return Promise.race([watchAgent(system, signal), fails]);
  });
  // A check that is under way has a unit to remove.
  await probing;
  if (!failure) await endTrial(system);
  return failure;
}
