import { join } from "node:path";
import * as v from "valibot";
import { diskRemedy } from "../problems/disk-remedy.ts";
import { type Problem, problem } from "../problems/problem.ts";
import type { Clock } from "../system/clock.ts";
import { reasonOf } from "../system/errors.ts";
import { StateFile } from "../system/state-file.ts";
import type { System } from "../system/system.ts";
import { formatTime } from "../values/time.ts";

const Stored = v.object({ version: v.literal(1), serverTime: v.pipe(v.string(), v.isoTimestamp()) });

const DAY_MS = 86_400_000;
/** The API servers of one cluster may disagree by a little. */
const WENT_BACK_MS = 60_000;
const RETRY_MS = 30_000;

/** The API server's confirmed date, kept in `time.json` for the next boot. It is written at most once a day. */
export class TimeFile {
  /** Set while the date cannot be stored. */
  problem: Problem | undefined;
  #advancedAtMs = Number.NEGATIVE_INFINITY;
  #retryAtMs = 0;

  private constructor(
    private readonly clock: Clock,
    private readonly file: StateFile<v.InferOutput<typeof Stored>>,
    public storedMs: number,
  ) {}

  /** A file that is missing or damaged only lowers the floor. */
  static async load({ disk, clock }: Pick<System, "disk" | "clock">, rootDir: string): Promise<TimeFile> {
    const file = new StateFile(disk, join(rootDir, "time.json"), Stored);
    const stored = await file.read().catch(() => undefined);
    return new TimeFile(clock, file, Date.parse(stored?.serverTime ?? "") || 0);
  }

  /** Writes the file if it is a day old, and at once if it holds a date that the server has since taken back. */
  async update(confirmedMs: number): Promise<void> {
    const nowMs = this.clock.monotonicMs();
    const isOld = confirmedMs - this.storedMs >= DAY_MS && nowMs - this.#advancedAtMs >= DAY_MS;
    const isDue = isOld || this.storedMs - confirmedMs > WENT_BACK_MS;
    if (!isDue) this.problem = undefined;
    if (!isDue || nowMs < this.#retryAtMs) return;
    this.#retryAtMs = nowMs + RETRY_MS;
    try {
      await this.file.write({ version: 1, serverTime: formatTime(confirmedMs) });
    } catch (error) {
      const message = `cannot store the date in ${this.file.path}: ${reasonOf(error)}`;
      this.problem = { ...problem("state-unwritable", message, diskRemedy(error)), severity: "warning" };
      return;
    }
    this.problem = undefined;
    this.#retryAtMs = 0;
    this.storedMs = confirmedMs;
    if (isOld) this.#advancedAtMs = nowMs;
  }
}
