/**
 * Asks the file systems that hold claims and hostPath volumes. One may hang, as a NAS that has gone does, and a call
 * from this process would then hold one of the few threads that all its file work shares. So a child process asks.
 */
import { abortable, withDeadline } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { FsCounts } from "./host.ts";

const PATIENCE_MS = 5000;

export class FileSystems {
  /** By path. A child that hangs may be impossible to end, so no second one is started beside it. */
  readonly #asking = new Map<string, { answer: Promise<FsCounts | undefined>; untilMs: number }>();

  constructor(
    private readonly clock: Clock,
    private readonly output: (argv: string[]) => Promise<string>,
    private readonly stopping: AbortSignal,
  ) {}

  async counts(path: string): Promise<FsCounts | undefined> {
    const { clock } = this;
    const asking = this.#asking.get(path) ?? {
      answer: this.#ask(path).finally(() => this.#asking.delete(path)),
      untilMs: clock.monotonicMs() + PATIENCE_MS,
    };
    this.#asking.set(path, asking);
    const late = (): Error => new Error(`the file system of ${path} does not answer. Look for a hung disk or mount`);
    const waitMs = Math.max(0, asking.untilMs - clock.monotonicMs());
    return withDeadline(clock, waitMs, this.stopping, late, (signal) => abortable(asking.answer, signal));
  }

  async #ask(path: string): Promise<FsCounts | undefined> {
    const text = await this.output(["stat", "-f", "-c", "%S %b %f %a %c %d", "--", path]).catch(() => "");
    const figures = text.match(/\d+/g)?.map(Number);
    const [bsize = 0, blocks = 0, bfree = 0, bavail = 0, files = 0, ffree = 0] = figures ?? [];
    return figures && { bsize, blocks, bfree, bavail, files, ffree };
  }
}
