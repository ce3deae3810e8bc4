/** Reports what the units that judge a change have to say, since nobody was there to see it. */
import { dirname, join } from "node:path";
import { placesOf } from "../config/places.ts";
import { describe, problem } from "../problems/problem.ts";
import { sleep } from "../system/async.ts";
import { oneLine } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import type { Agent } from "./agent.ts";

const RECHECK_MS = 5000;
const GUARD_RECHECK_MS = 30_000;

/** Holds why limpet-guard.service cannot do its work, and goes when that service ends. */
export const GUARD_FAULT_FILE = "/run/limpet-guard/fault";

/** A unit writes it before it restarts the service, and the next `limpet install` removes it. */
export function whyUndoneFile(env: System["env"]): string {
  return join(dirname(placesOf(env).configFile), ".why-undone");
}

/** Resolves once there is no such change to report. */
export async function reportUndoneChange(
  { problems, events }: Pick<Agent, "problems" | "events">,
  nodeName: string,
  { clock, disk, env }: System,
  signal: AbortSignal,
): Promise<void> {
  const read = (): Promise<Buffer | undefined> => disk.read(whyUndoneFile(env), 64 << 10).catch(() => undefined);
  const why = await read();
  if (!why) return;
  const undone = problem(
    "change-undone",
    `a change failed its trial, and was undone. ${oneLine(why.toString().trim())}`,
  );
  problems.report("undone change", undone);
  events.record({ kind: "Node", name: nodeName, uid: nodeName }, "Warning", "ChangeUndone", describe(undone));
  while (await read()) await sleep(clock, RECHECK_MS, signal);
  problems.report("undone change", undefined);
}

export async function reportGuardFault(
  { problems }: Pick<Agent, "problems">,
  { clock, disk }: System,
  signal: AbortSignal,
): Promise<never> {
  for (;;) {
    const why = await disk.read(GUARD_FAULT_FILE, 64 << 10).catch(() => undefined);
    const message = `limpet-guard cannot keep or undo a change: ${oneLine(why?.toString() ?? "")}`;
    problems.report("guard", why && problem("guard-failing", message));
    await sleep(clock, GUARD_RECHECK_MS, signal);
  }
}
