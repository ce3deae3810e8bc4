/** The trials that the guard holds. */
import type { HealthAddress } from "../config/running-agent.ts";
import type { System } from "../system/system.ts";
import { OWN_UNITS, PODS_DROP_IN, PODS_USER_DROP_IN } from "./files.ts";
import { type Installation, readUnitFiles } from "./installation.ts";
import type { UnattendedTrial } from "./judge.ts";
import { lastGoodInstallation } from "./last-good.ts";
import { restoringWouldHelp } from "./previous-works.ts";
import { rollbackProgram } from "./rollback.ts";
import { isInstallerAtWork } from "./service.ts";
import type { Look } from "./service-watch.ts";
import { isUp } from "./trial.ts";

export type Rules = Omit<UnattendedTrial, "watch" | "timeoutMs">;

export function isRunning({ activity }: Look): boolean {
  return activity === "active" || activity === "starting";
}

/** The node may be Ready under what is left of limpet's own files, with no sandbox, no restarts or no rights for pods. */
function damagedFile(good: Installation, files: Installation["files"]): string | undefined {
  if (files[PODS_USER_DROP_IN] && good.files[PODS_DROP_IN] && !files[PODS_DROP_IN]) return PODS_DROP_IN;
  return OWN_UNITS.find((path) => {
    const [before, now] = [good.files[path], files[path]].map((file) => file && atob(file.base64).trimEnd());
    return now !== undefined && before !== now && before?.startsWith(now);
  });
}

/** Of `present` against `good`. `firstRun` is the one under way: a later run of other files gets a trial of its own. */
export async function changeTrial(
  system: System,
  good: Installation,
  present: Installation,
  firstRun: string,
): Promise<Rules> {
  const stored = await lastGoodInstallation(system);
  const isOtherChange = ({ run, startedFrom = present }: Look): boolean =>
    run !== firstRun && !Bun.deepEquals([startedFrom.binary, startedFrom.files], [present.binary, present.files]);
  const isLeftToGuard = async (): Promise<boolean> =>
    !(await isInstallerAtWork(system)) &&
    !(await rollbackProgram(system)) &&
    Bun.deepEquals(stored, await lastGoodInstallation(system));
  return {
    isOpen: async (look) => look.activity !== "stopped" && !isOtherChange(look) && isLeftToGuard(),
    async hasReturned(address: HealthAddress): Promise<boolean | string> {
      const damaged = damagedFile(good, await readUnitFiles(system));
      return damaged ? `${damaged} is cut short or gone` : isUp(system, address);
    },
    previousWorks: (signal) => restoringWouldHelp(system, good, signal),
  };
}

/** Until the node has been Ready there is nothing to go back to, and whatever starts is kept. */
export function firstStartTrial(system: System): Rules {
  return {
    isOpen: async (look) => isRunning(look) && !(await isInstallerAtWork(system)),
    hasReturned: async () => true,
    previousWorks: async () => false,
  };
}
