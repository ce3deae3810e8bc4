/**
 * Whether the node would be Ready with what ran before a change. The previous binary is asked, since a new one that
 * cannot reach the cluster would take its own fault for an outage.
 */
import { lastGoodArguments } from "../agent/last-good-config.ts";
import { wouldBeReady } from "../doctor/once.ts";
import type { System } from "../system/system.ts";
import { exists, LAST_GOOD_BINARY, LAST_GOOD_CONFIG } from "./files.ts";
import { type Installation, readInstallation } from "./installation.ts";
import { lastGoodInstallation } from "./last-good.ts";
import { lastGoodEnvironment } from "./last-good-environment.ts";
import { binaryOf, PREVIOUS_CONFIG, rollbackProgram } from "./rollback.ts";
import { checkInCopy } from "./service-copy.ts";

interface Candidate {
  binary: string;
  /** In place of the service's config file. */
  config?: string;
  /** In place of the service's unit and drop-ins. */
  unitText?: string;
}

async function works(system: System, { binary, config, unitText }: Candidate, signal: AbortSignal): Promise<boolean> {
  const lastGood = await lastGoodArguments({ ...system, env: { LIMPET_LAST_GOOD_CONFIG: LAST_GOOD_CONFIG } });
  // Given no setting at all, it would take those of the running agent.
  const flag: [string, string[]] = config ? ["config", [config]] : ["v", ["0"]];
  const request = { binary, unitText, flags: [flag], wrappedFlags: [...(lastGood?.flags ?? [])], write: false };
  return wouldBeReady(await checkInCopy(system, request, signal).catch(() => []));
}

async function unitTextOf(system: System, good: Installation): Promise<string> {
  return `${good.unitText}\n${await lastGoodEnvironment(system, good).catch(() => "")}`;
}

/** A rollback leaves the operator's drop-ins, which the guard undoes in its turn. */
export async function rollbackWouldHelp(system: System, signal: AbortSignal): Promise<boolean> {
  const program = await rollbackProgram(system);
  if (!program) return false;
  const previous = { binary: binaryOf(program), config: (await exists(PREVIOUS_CONFIG)) ? PREVIOUS_CONFIG : undefined };
  if (await works(system, previous, signal)) return true;
  const [good, present] = [await lastGoodInstallation(system), await readInstallation(system)];
  if (!good || (good.unitText === present.unitText && good.environment === present.environment)) return false;
  return works(system, { ...previous, unitText: await unitTextOf(system, good) }, signal);
}

/** The agent would go back to its last good config by itself, should that have been changed as well. */
export async function restoringWouldHelp(system: System, good: Installation, signal: AbortSignal): Promise<boolean> {
  const unitText = await unitTextOf(system, good);
  for (const config of [undefined, LAST_GOOD_CONFIG])
    if (await works(system, { binary: LAST_GOOD_BINARY, config, unitText }, signal)) return true;
  return false;
}
