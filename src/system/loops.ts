import { sleep } from "./async.ts";
import type { Clock } from "./clock.ts";
import { messageOf } from "./errors.ts";
import type { Log } from "./log.ts";

/**
 * A loop calls this to say that it will call again within `withinMs`. If it does not, `/healthz` fails and systemd
 * restarts the agent.
 */
export type Pulse = (withinMs: number) => void;

export interface LoopHealth {
  name: string;
  /** Why the loop counts as stuck, if it does. */
  failure: string | undefined;
}

interface LoopState {
  dueMs: number;
  crashes: number;
  lastCrashMs: number;
}

/** Allows for a loaded device whose timers fire late. */
const SLACK_MS = 10_000;
const RESTART_MS = 2_000;
const CRASHES_UNTIL_STUCK = 5;
const CRASH_MEMORY_MS = 60_000;

/** Runs the agent's loops, restarts one that throws, and knows which are stuck. */
export class Loops {
  readonly #states = new Map<string, LoopState>();
  readonly #running: Promise<void>[] = [];

  constructor(
    private readonly clock: Clock,
    private readonly log: Log,
    private readonly signal: AbortSignal,
  ) {}

  /** `body` runs until the signal aborts. A body that never calls `pulse` is not watched for hangs. */
  start(name: string, body: (signal: AbortSignal, pulse: Pulse) => Promise<void>): void {
    const state: LoopState = { dueMs: Number.POSITIVE_INFINITY, crashes: 0, lastCrashMs: 0 };
    this.#states.set(name, state);
    const pulse: Pulse = (withinMs) => {
      state.dueMs = this.clock.monotonicMs() + withinMs + SLACK_MS;
    };
    const supervise = async (): Promise<void> => {
      while (!this.signal.aborted) {
        try {
          await body(this.signal, pulse);
          this.#states.delete(name);
          return;
        } catch (error) {
          if (this.signal.aborted) return;
          state.crashes = this.#recentCrashes(state) + 1;
          state.lastCrashMs = this.clock.monotonicMs();
          const cause = (error instanceof Error && error.stack) || messageOf(error);
          this.log.error("a loop failed and will start again", { loop: name, cause });
          await sleep(this.clock, RESTART_MS, this.signal).catch(() => {});
        }
      }
    };
    this.#running.push(supervise());
  }

  health(): LoopHealth[] {
    return [...this.#states].map(([name, state]) => ({ name, failure: this.#failure(state) }));
  }

  /** Which loops are stuck and why, if any is. */
  whyStuck(): string | undefined {
    const stuck = this.health().flatMap(({ name, failure }) =>
      failure ? `the ${name} loop is stuck: ${failure}` : [],
    );
    return stuck.join("; ") || undefined;
  }

  /** Resolves once every loop has ended, after the signal aborts. */
  async stopped(): Promise<void> {
    await Promise.all(this.#running);
  }

  #recentCrashes(state: LoopState): number {
    return this.clock.monotonicMs() - state.lastCrashMs < CRASH_MEMORY_MS ? state.crashes : 0;
  }

  #failure(state: LoopState): string | undefined {
    const lateMs = this.clock.monotonicMs() - state.dueMs;
    if (lateMs > 0) return `its turn is ${Math.round((lateMs + SLACK_MS) / 1000)} s overdue`;
    const crashes = this.#recentCrashes(state);
    return crashes >= CRASHES_UNTIL_STUCK ? `it failed ${crashes} times in a row` : undefined;
  }
}
