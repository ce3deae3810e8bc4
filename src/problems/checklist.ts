import { withDeadline } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { formatDuration } from "../values/duration.ts";
import { type Problem, ProblemError, problemOf } from "./problem.ts";

export interface CheckResult {
  name: string;
  status: "ok" | "warn" | "fail" | "skipped";
  durationMs: number;
  /** What was found, or why the check was skipped. For people: its wording may change. */
  detail?: string;
  problem?: Pick<Problem, "code" | "message" | "remedy">;
}

/** A check that fails throws. */
export interface Finding {
  detail: string;
  warning?: Problem | undefined;
  skipped?: true;
  /** For a step that was timed elsewhere. */
  durationMs?: number;
}

export type Check = (signal: AbortSignal) => Promise<Finding>;

/**
 * The time limit of each check. The first failure skips the rest, so a server that never answers costs this only once.
 */
export const CHECK_TIMEOUT_MS = 18_000;

export function skip(detail: string): Finding {
  return { detail, skipped: true };
}

export function failed(name: string, { code, message, remedy }: Problem, durationMs: number): CheckResult {
  return { name, status: "fail", durationMs, problem: { code, message, remedy } };
}

/** Runs and times checks. After a failure the rest of a chain is skipped, so only the root cause fails. */
export class Checklist {
  constructor(
    private readonly clock: Clock,
    private readonly signal: AbortSignal,
  ) {}

  async chain(checks: Record<string, Check>, failedBefore?: string, timeoutMs?: number): Promise<CheckResult[]> {
    const results: CheckResult[] = [];
    for (const [name, check] of Object.entries(checks)) {
      const cause = failedBefore ?? results.find(({ status }) => status === "fail")?.name;
      results.push(
        cause
          ? { name, status: "skipped", durationMs: 0, detail: `needs ${cause}` }
          : await this.run(name, check, timeoutMs),
      );
    }
    return results;
  }

  async run(name: string, check: Check, timeoutMs = CHECK_TIMEOUT_MS): Promise<CheckResult> {
    const startedMs = this.clock.monotonicMs();
    const elapsedMs = (): number => Math.round(this.clock.monotonicMs() - startedMs);
    const late = (): Error =>
      new ProblemError("connection-timeout", `the ${name} check got no answer in ${formatDuration(timeoutMs)}`);
    try {
      const { detail, warning, skipped, durationMs } = await withDeadline(
        this.clock,
        timeoutMs,
        this.signal,
        late,
        check,
      );
      const timed = { durationMs: Math.round(durationMs ?? elapsedMs()), detail };
      if (warning) return { ...failed(name, warning, 0), status: "warn", ...timed };
      return { name, status: skipped ? "skipped" : "ok", ...timed };
    } catch (error) {
      return failed(name, problemOf(error), elapsedMs());
    }
  }
}

export function raise({ code, message, remedy }: Problem): never {
  throw new ProblemError(code, message, remedy);
}
