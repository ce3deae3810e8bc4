import type { ProblemBoard } from "../../problems/board.ts";
import { sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Host } from "./host.ts";
import { cgroupProblems, programProblems } from "./host-problems.ts";

const RECHECK_MS = 60_000;

/**
 * Readies the device for pods, and reports what it lacks. Resolves after the first attempt, which must come before any
 * volume is mounted. While something is lacking it keeps trying, so that a mended device needs no restart.
 */
export async function prepareHost(
  host: Pick<Host, "features" | "mounts">,
  podsFolder: string,
  problems: ProblemBoard,
  clock: Clock,
  signal: AbortSignal,
): Promise<void> {
  const isSound = async (): Promise<boolean> => {
    const features = await host.features();
    const unshared = await host.mounts.share(podsFolder);
    const found = [...cgroupProblems(features), ...programProblems(features), ...(unshared ? [unshared] : [])];
    problems.reportAll("host", found);
    return found.length === 0;
  };
  const keepTrying = async (): Promise<void> => {
    do await sleep(clock, RECHECK_MS, signal);
    while (!(await isSound()));
  };
  // Only the agent's stop makes it fail.
  if (!(await isSound())) keepTrying().catch(() => {});
}
