/**
 * Puts on trial what was changed without `limpet install`: a binary that was moved into place, the unit, a drop-in or an
 * environment file. The agent cannot undo those itself, since it may never start under them.
 */
import { basename } from "node:path";
import { GUARD_FAULT_FILE, whyUndoneFile } from "../agent/undone-change.ts";
import { sleep } from "../system/async.ts";
import { writeDurably } from "../system/durable.ts";
import type { System } from "../system/system.ts";
import { exists, GUARD_UNIT, LAST_GOOD_CONFIG, ROLLBACK_UNIT } from "./files.ts";
import { type Installation, readInstallation } from "./installation.ts";
import { judge, type Verdict } from "./judge.ts";
import { changesSince, lastGoodInstallation, restoreInstallation, storeInstallation } from "./last-good.ts";
import { restoringWouldHelp } from "./previous-works.ts";
import { controlDeferredTrial, isRollbackArmed, rollbackProgram } from "./rollback.ts";
import { causeOf, prepareToAdminister, SERVICE, systemctl, tryLock, unitProperties } from "./service.ts";
import { type Look, ServiceWatch } from "./service-watch.ts";
import { isUp } from "./trial.ts";

const NEVER = new AbortController().signal;
const POLL_MS = 3000;
const RETRY_MS = 60_000;
/** An installer lets go of its lock for a moment when it starts the rollback. */
const ABANDONED_MS = 30_000;

/** The unit is ordered before the service, so a run that they were started for together is the younger. */
async function runBeforeGuard(system: System): Promise<string> {
  const began = "InactiveExitTimestampMonotonic";
  const service = await unitProperties(system, SERVICE, ["InvocationID", began]);
  const own = await unitProperties(system, basename(GUARD_UNIT), [began]);
  return Number(service[began]) < Number(own[began]) ? service.InvocationID : "";
}

async function isInstallerAtWork(system: System): Promise<boolean> {
  const unlock = await tryLock(system);
  unlock?.();
  return !unlock;
}

async function untilNoInstaller(system: System, watch: ServiceWatch): Promise<void> {
  const { clock } = system;
  for (let seenMs = clock.monotonicMs(); ; await sleep(clock, POLL_MS, NEVER)) {
    await watch.look();
    if (await isInstallerAtWork(system)) seenMs = clock.monotonicMs();
    else if (!(await isRollbackArmed()) || clock.monotonicMs() - seenMs >= ABANDONED_MS) return;
  }
}

/** Does what the next boot would do for a trial whose installer was killed. */
async function endAbandonedTrial(system: System): Promise<string | undefined> {
  const rollback = basename(ROLLBACK_UNIT);
  if ((await unitProperties(system, rollback, ["ActiveState"])).ActiveState !== "inactive") return undefined;
  await systemctl(system, "daemon-reload");
  await systemctl(system, "restart", "--no-block", rollback, SERVICE);
  return "The installer ended in the middle of its trial, so the change is undone.";
}

function judgeChange(system: System, watch: ServiceWatch, good: Installation, timeoutMs: number): Promise<Verdict> {
  const isOurs = async (): Promise<boolean> =>
    !(await isInstallerAtWork(system)) &&
    !(await rollbackProgram(system)) &&
    Bun.deepEquals(good, await lastGoodInstallation(system));
  return judge(system, {
    watch,
    timeoutMs,
    isOpen: async ({ activity }) =>
      activity !== "stopped" && (await isOurs()) && !Bun.deepEquals(good, await readInstallation(system)),
    hasReturned: (address) => isUp(system, address),
    previousWorks: (signal) => restoringWouldHelp(system, signal),
  });
}

function isRunning({ activity }: Look): boolean {
  return activity === "active" || activity === "starting";
}

/** Until the node has been Ready there is nothing to go back to, and whatever starts is kept. */
function judgeFirstStart(system: System, watch: ServiceWatch, timeoutMs: number): Promise<Verdict> {
  return judge(system, {
    watch,
    timeoutMs,
    isOpen: async (look) => isRunning(look) && !(await isInstallerAtWork(system)),
    hasReturned: async () => true,
    previousWorks: async () => false,
  });
}

async function undo(system: System, good: Installation, why: string): Promise<string | undefined> {
  const present = await readInstallation(system);
  const changes = await changesSince(good, present);
  if (changes.length === 0) return undefined;
  const told = `After a change to ${changes.join(" and ")}, ${why}`;
  // It is written first, for a power cut in between. A full disk must not keep the node from returning.
  await writeDurably(system.disk, whyUndoneFile(system.env), `${told}\n`, 0o644).catch(() => {});
  await restoreInstallation(system, good, present);
  await systemctl(system, "reset-failed", SERVICE);
  await systemctl(system, "restart", "--no-block", SERVICE);
  return `${told}. The change is undone.`;
}

/** What a round ends in. `again` follows an installer, which may have changed anything. */
type Outcome = { told: string | undefined } | "again";

async function alone(system: System, work: () => Promise<string | undefined> | Promise<void>): Promise<Outcome> {
  const unlock = await tryLock(system);
  if (!unlock) return "again";
  try {
    return { told: (await work()) ?? undefined };
  } finally {
    unlock();
  }
}

async function round(system: System, watch: ServiceWatch, timeoutMs: number): Promise<Outcome> {
  await untilNoInstaller(system, watch);
  if (await isRollbackArmed()) return { told: await endAbandonedTrial(system) };
  // A service that cannot be loaded has not brought its judge along.
  if (await rollbackProgram(system)) return alone(system, () => controlDeferredTrial(system, "start"));

  const [good, present] = [await lastGoodInstallation(system), await readInstallation(system)];
  if (Bun.deepEquals(good, present)) return { told: undefined };
  if (good && (await changesSince(good, present)).length === 0)
    return alone(system, () => storeInstallation(system, present));

  const hasWayBack = good && (await exists(LAST_GOOD_CONFIG));
  const verdict = await (hasWayBack
    ? judgeChange(system, watch, good, timeoutMs)
    : judgeFirstStart(system, watch, timeoutMs));
  if (verdict.state === "closed" && isRunning(await watch.look())) return "again";
  return alone(system, async () => {
    if (verdict.state === "failed" && hasWayBack) return undo(system, good, verdict.why);
    const proven = verdict.state === "passed" && (verdict.proven ?? (good ? undefined : present));
    if (!proven) return undefined;
    await storeInstallation(system, proven);
    return hasWayBack ? "The node is Ready with the change, which stays." : undefined;
  });
}

/** Resolves to what it has done, if anything. What fails is tried again, and the agent reports it meanwhile. */
export async function guard(system: System, timeoutMs: number): Promise<string | undefined> {
  prepareToAdminister(system, "install");
  const watch = new ServiceWatch(system, await runBeforeGuard(system));
  for (;;) {
    try {
      const outcome = await round(system, watch, timeoutMs);
      if (outcome !== "again") return outcome.told;
    } catch (error) {
      system.stderr(`${causeOf(error)}\n`);
      await Bun.write(GUARD_FAULT_FILE, causeOf(error)).catch(() => {});
      await sleep(system.clock, RETRY_MS, NEVER);
    }
  }
}
