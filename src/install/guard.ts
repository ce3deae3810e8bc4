/**
 * Puts on trial what was changed without `limpet install`: a binary that was moved into place, the unit, a drop-in or an
 * environment file. The agent cannot undo those itself, since it may never start under them.
 */
import { basename } from "node:path";
import { GUARD_FAULT_FILE, whyUndoneFile } from "../agent/undone-change.ts";
import { sleep } from "../system/async.ts";
import { removeDurably, writeDurably } from "../system/durable.ts";
import type { System } from "../system/system.ts";
import {
  ENVIRONMENT_DROP_IN,
  exists,
  GUARD_UNIT,
  isSameFile,
  LAST_GOOD_BINARY,
  LAST_GOOD_CONFIG,
  ROLLBACK_UNIT,
  SELF,
} from "./files.ts";
import { changeTrial, firstStartTrial, isRunning, type Rules } from "./guard-trials.ts";
import { type Installation, readInstallation } from "./installation.ts";
import { judge, type Verdict } from "./judge.ts";
import {
  changesSince,
  endBootTrial,
  keepUntilBoot,
  keptBeforeBoot,
  lastGoodInstallation,
  restoreInstallation,
  storeInstallation,
} from "./last-good.ts";
import { isOverrideOutdated, removeOverride } from "./last-good-environment.ts";
import { controlDeferredTrial, isRollbackArmed, rollbackProgram } from "./rollback.ts";
import {
  faultOf,
  isInstallerAtWork,
  prepareToAdminister,
  reload,
  SERVICE,
  serviceProperty,
  systemctl,
  tryLock,
  unitProperties,
} from "./service.ts";
import { ServiceWatch } from "./service-watch.ts";
import { hasFallenBack } from "./trial.ts";

const NEVER = new AbortController().signal;
const POLL_MS = 3000;
const RETRY_MS = 60_000;
/** An installer lets go of its lock for a moment when it starts the rollback. */
const ABANDONED_MS = 30_000;
const UNDONE_BY_GUARD = "After a change to";

interface Guard {
  system: System;
  watch: ServiceWatch;
  timeoutMs: number;
}

/** `again` follows an installer, which may have changed anything, or a trial that has given way to another. */
type Outcome = "done" | "again";

/** The unit is ordered before the service, so a run that they were started for together is the younger. */
async function runBeforeGuard(system: System): Promise<string> {
  const began = "InactiveExitTimestampMonotonic";
  const service = await unitProperties(system, SERVICE, ["InvocationID", began]);
  const own = await unitProperties(system, basename(GUARD_UNIT), [began]);
  return Number(service[began]) < Number(own[began]) ? service.InvocationID : "";
}

/** Resolves to the run that is under way then. */
async function untilNoInstaller({ system, watch }: Guard): Promise<string> {
  const { clock } = system;
  for (let seenMs = clock.monotonicMs(); ; await sleep(clock, POLL_MS, NEVER)) {
    const { run } = await watch.look();
    if (await isInstallerAtWork(system)) seenMs = clock.monotonicMs();
    else if (!(await isRollbackArmed()) || clock.monotonicMs() - seenMs >= ABANDONED_MS) return run;
  }
}

/** Does what the next boot would do for a trial whose installer was killed. */
async function endAbandonedTrial(system: System): Promise<Outcome> {
  const rollback = basename(ROLLBACK_UNIT);
  if ((await serviceProperty(system, "ActiveState", rollback)) !== "inactive") return "done";
  system.stdout("The installer ended in the middle of its trial, so the change is undone.\n");
  await reload(system);
  await systemctl(system, "restart", "--no-block", rollback, SERVICE);
  return "done";
}

async function alone(system: System, work: () => Promise<unknown>): Promise<Outcome> {
  const unlock = await tryLock(system);
  if (!unlock) return "again";
  await work().finally(unlock);
  return "done";
}

async function hold(guard: Guard, rules: Rules, act: (verdict: Verdict) => Promise<void>): Promise<Outcome> {
  const { system, watch, timeoutMs } = guard;
  const verdict = await judge(system, { ...rules, watch, timeoutMs });
  if (verdict.state !== "closed") return alone(system, () => act(verdict));
  return isRunning(await watch.look()) || (await isInstallerAtWork(system)) ? "again" : "done";
}

async function undo(system: System, good: Installation, why: string): Promise<void> {
  const present = await readInstallation(system);
  const changes = await changesSince(good, present);
  if (changes.length === 0) return;
  const [told, file] = [`${UNDONE_BY_GUARD} ${changes.join(" and ")}, ${why}`, whyUndoneFile(system.env)];
  // It is written first, for a power cut in between. A full disk must not keep the node from returning.
  await writeDurably(system.disk, file, `${told}\n`, 0o644).catch(() => {});
  await restoreInstallation(system, good, present).catch(async (error: unknown) => {
    await removeDurably(system.disk, file);
    throw error;
  });
  system.stdout(`${told}. The change is undone.\n`);
  await systemctl(system, "reset-failed", SERVICE);
  await systemctl(system, "restart", "--no-block", SERVICE);
}

async function keep(system: System, good: Installation, proven: Installation): Promise<void> {
  // An agent that has gone back to its last good flags or variables is Ready in spite of the change.
  if ((await hasFallenBack(system)) || (await changesSince(good, proven)).length === 0) return;
  await keepUntilBoot(system, good);
  await storeInstallation(system, proven);
  system.stdout("The node is Ready with the change, which stays.\n");
  const file = whyUndoneFile(system.env);
  const why = await system.disk.read(file, 64 << 10).catch(() => "");
  if (why.toString().startsWith(UNDONE_BY_GUARD) && !(await exists(ENVIRONMENT_DROP_IN)))
    await removeDurably(system.disk, file);
}

/** A drop-in may rely on something that a reboot takes away. The files before it may be months old, so only the cluster fails it. */
async function tryBoot(guard: Guard, before: Installation, present: Installation, run: string): Promise<Outcome> {
  const { system } = guard;
  const rules = { ...(await changeTrial(system, before, present, run)), ignoresExits: true };
  return hold(guard, rules, async (verdict) => {
    if (verdict.state === "failed") {
      await undo(system, before, `and a reboot, ${verdict.why}`);
      await storeInstallation(system, await readInstallation(system));
    }
    await endBootTrial(system);
  });
}

async function whenUnchanged(guard: Guard, good: Installation, present: Installation, run: string): Promise<Outcome> {
  const { system } = guard;
  // The binary may have a new stamp, an image was made with no systemd to ask, and a copy that does not run is mended.
  const same = { ...good, binary: present.binary, unitText: good.unitText || present.unitText };
  if (!Bun.deepEquals(same, good) || !(await isSameFile(SELF, LAST_GOOD_BINARY)))
    await alone(system, () => storeInstallation(system, same));
  const before = await keptBeforeBoot(system, present);
  if (!before) return "done";
  const isOnTrial = (await changesSince(before, present)).length > 0;
  return isOnTrial ? tryBoot(guard, before, present, run) : alone(system, () => endBootTrial(system));
}

async function round(guard: Guard, run: string): Promise<Outcome> {
  const { system } = guard;
  if (await isRollbackArmed()) return endAbandonedTrial(system);
  // A service that cannot be loaded has not brought its judge along.
  if (await rollbackProgram(system)) return alone(system, () => controlDeferredTrial(system, "start"));
  if (await isOverrideOutdated(system)) {
    await alone(system, () =>
      removeOverride(system).then(() => systemctl(system, "try-restart", "--no-block", SERVICE)),
    );
    return "again";
  }

  const [good, present] = [await lastGoodInstallation(system), await readInstallation(system)];
  if (good && (await changesSince(good, present)).length === 0) return whenUnchanged(guard, good, present, run);
  if (!good || !(await exists(LAST_GOOD_CONFIG))) {
    return hold(guard, firstStartTrial(system), async (verdict) => {
      const proven = verdict.state === "passed" && (verdict.proven ?? (good ? undefined : present));
      if (proven) await storeInstallation(system, proven);
    });
  }
  return hold(guard, await changeTrial(system, good, present, run), async (verdict) => {
    if (verdict.state === "failed") await undo(system, good, verdict.why);
    else if (verdict.state === "passed" && verdict.proven) await keep(system, good, verdict.proven);
  });
}

/** What fails is tried again, and the agent reports it meanwhile. */
export async function runGuard(system: System, timeoutMs: number): Promise<void> {
  prepareToAdminister(system, "install");
  const guard = { system, timeoutMs, watch: new ServiceWatch(system, await runBeforeGuard(system)) };
  for (;;) {
    try {
      const run = await untilNoInstaller(guard);
      // systemd starts no second guard for a run that begins meanwhile.
      if ((await round(guard, run)) === "done" && (await guard.watch.look()).run === run) return;
      await system.disk.remove(GUARD_FAULT_FILE);
    } catch (error) {
      system.stderr(`${faultOf(error)}\n`);
      await Bun.write(GUARD_FAULT_FILE, faultOf(error)).catch(() => {});
      await sleep(system.clock, RETRY_MS, NEVER);
    }
  }
}
