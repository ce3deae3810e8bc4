import type { ProblemBoard } from "../problems/board.ts";
import { problem } from "../problems/problem.ts";
import { sleep } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { messageOf } from "../system/errors.ts";

export interface Chore {
  /** Completes "cannot ...". */
  what: string;
  everyMs: number;
  canBegin?: () => boolean;
  work(signal: AbortSignal): Promise<unknown>;
}

const RETRY_MS = 10_000;

/** Does a chore again and again. Once it has failed twice in a row, that is a problem until it works. */
export async function repeatChore(
  { clock, problems }: { clock: Clock; problems: ProblemBoard },
  { what, everyMs, canBegin = (): boolean => true, work }: Chore,
  signal: AbortSignal,
): Promise<never> {
  for (let hasFailed = false; ; ) {
    while (!canBegin()) await sleep(clock, RETRY_MS, signal);
    try {
      await work(signal);
      hasFailed = false;
      problems.report(what, undefined);
    } catch (error) {
      signal.throwIfAborted();
      if (hasFailed) problems.report(what, problem("housekeeping-failing", `cannot ${what}: ${messageOf(error)}`));
      hasFailed = true;
    }
    await sleep(clock, hasFailed ? Math.min(everyMs, RETRY_MS) : everyMs, signal);
  }
}

/** One item that fails must not keep a chore from the others. Throws the first failure at the end. */
export async function forEachDespiteFailures<T>(
  items: Iterable<T>,
  work: (item: T) => Promise<unknown>,
): Promise<void> {
  const failures: unknown[] = [];
  for (const item of items) await work(item).catch((error) => failures.push(error));
  if (failures.length > 0) throw failures[0];
}

/** Callers that come while `work` is under way share its outcome. */
export function shared(work: (signal: AbortSignal) => Promise<void>): (signal: AbortSignal) => Promise<void> {
  let running: Promise<void> | undefined;
  return (signal) => {
    running ??= work(signal).finally(() => {
      running = undefined;
    });
    return running;
  };
}
