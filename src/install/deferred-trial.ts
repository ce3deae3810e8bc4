/**
 * The trial of a change that was installed with `--no-start` or during an outage, or that dpkg had only unpacked.
 * It lasts through reboots.
 */
import type { HealthAddress } from "../config/running-agent.ts";
import { sleep } from "../system/async.ts";
import type { System } from "../system/system.ts";
import { judge, pauses } from "./judge.ts";
import { storeInstallation } from "./last-good.ts";
import { rollbackWouldHelp } from "./previous-works.ts";
import { endTrial, rollbackProgram } from "./rollback.ts";
import { prepareToAdminister, startGuard } from "./service.ts";
import { ServiceWatch } from "./service-watch.ts";
import { stateOf, statusLine } from "./trial.ts";

/** Resolves to why the change must be undone, which is left to the caller. Otherwise the trial has ended. */
export async function finishTrial(system: System, timeoutMs: number): Promise<string | undefined> {
  prepareToAdminister(system, "install");
  const runBefore = system.env.LIMPET_RUN_BEFORE ?? "";
  const watch = new ServiceWatch(system, runBefore);
  const isOpen = async (): Promise<boolean> => (await rollbackProgram(system)) !== undefined;
  for (const pause = pauses(); await isOpen(); ) {
    const { run, activity } = await watch.look();
    const isRunBefore = run !== "" && run === runBefore;
    if (activity === "stuck" || (activity !== "stopped" && !isRunBefore)) break;
    await sleep(system.clock, pause.next().value, new AbortController().signal);
  }
  const verdict = await judge(system, {
    watch,
    timeoutMs,
    isOpen,
    async hasReturned(address: HealthAddress): Promise<boolean | string> {
      const state = await stateOf(system, address);
      if (state === "fallen-back") return `the agent cannot use its settings: ${await statusLine(system)}`;
      return state === "ready";
    },
    previousWorks: (signal) => rollbackWouldHelp(system, signal),
  });
  if (verdict.state === "failed") return verdict.why;
  // The guard keeps away while the trial is laid out. Afterwards it tries again what could not be stored.
  if (verdict.state === "passed" && verdict.proven) await storeInstallation(system, verdict.proven).catch(() => {});
  await endTrial(system);
  await startGuard(system);
  return undefined;
}
