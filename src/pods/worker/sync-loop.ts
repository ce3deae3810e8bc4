import type { ProblemBoard } from "../../problems/board.ts";
import { type Problem, problem } from "../../problems/problem.ts";
import { Wakeup } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { PodHandle } from "../managed-pod.ts";
import { RESYNC_MS } from "../runtime/observer.ts";
import { fullName } from "../spec/traits.ts";

const RETRY_MS = 2000;
/** This many in a row are a problem. Fewer may only mean that the runtime has just gone down. */
const FAILED_SYNCS = 3;

interface Syncing {
  isOver(): boolean;
  /** Says when it is next needed, unless something changes. */
  sync(signal: AbortSignal): Promise<number>;
}

/** Decides when one pod is synced, and shows the pod's problem. */
export class SyncLoop {
  readonly wakeup = new Wakeup();

  constructor(
    private readonly parts: { clock: Clock; problems: ProblemBoard },
    private readonly handle: PodHandle,
  ) {}

  async run({ isOver, sync }: Syncing, signal: AbortSignal): Promise<void> {
    const { clock } = this.parts;
    for (let failures = 0; !isOver(); ) {
      let wakeAtMs = clock.monotonicMs() + RETRY_MS;
      try {
        wakeAtMs = await sync(signal);
        failures = 0;
      } catch (error) {
        signal.throwIfAborted();
        if (++failures === FAILED_SYNCS) this.#reportFailedSync(error);
      }
      await this.wakeup.wait(clock, Math.ceil(Math.min(wakeAtMs - clock.monotonicMs(), RESYNC_MS)), signal);
    }
  }

  report(found: Problem | undefined): void {
    this.parts.problems.report(`pod ${this.handle.pod.metadata.uid}`, found);
  }

  #reportFailedSync(error: unknown): void {
    const message = `cannot look after the pod ${fullName(this.handle.pod)}: ${messageOf(error)}`;
    this.report(problem("pod-sync-failing", message));
    this.handle.recordEvent("Warning", "FailedSync", message);
  }
}
