import { sleep, Topic } from "./async.ts";
import type { Clock } from "./clock.ts";

const CHECK_EVERY_MS = 2000;
const JUMP_MS = 2000;

/** Notices when the wall clock jumps against the monotonic one: it was set, or the device slept. */
export class ClockWatch {
  /** Published with the size of the jump. A suspend is a jump forward. */
  readonly jumped = new Topic<number>();

  constructor(private readonly clock: Clock) {}

  async run(signal: AbortSignal): Promise<never> {
    const offset = (): number => this.clock.wallMs() - this.clock.monotonicMs();
    for (let before = offset(); ; ) {
      await sleep(this.clock, CHECK_EVERY_MS, signal);
      const jumpMs = offset() - before;
      before += jumpMs;
      if (Math.abs(jumpMs) >= JUMP_MS) this.jumped.publish(jumpMs);
    }
  }
}
