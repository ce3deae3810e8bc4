import { join } from "node:path";
import * as v from "valibot";
import { writeDurably } from "../system/durable.ts";
import type { System } from "../system/system.ts";
import { formatTime } from "../values/time.ts";
import type { TrustedTime } from "./trusted-time.ts";

const Stored = v.object({ version: v.literal(1), serverTime: v.pipe(v.string(), v.isoTimestamp()) });

const DAY_MS = 86_400_000;
/** The API servers of one cluster may disagree by a little. */
const WENT_BACK_MS = 60_000;
const RETRY_MS = 600_000;

/** The API server's confirmed date, kept in `time.json` for the next boot. It is written at most once a day. */
export class TimeFile {
  #advancedAtMs = Number.NEGATIVE_INFINITY;
  #retryAtMs = 0;

  private constructor(
    private readonly system: Pick<System, "disk" | "clock">,
    private readonly path: string,
    private readonly time: TrustedTime,
    private storedMs: number,
  ) {}

  /** Gives `time` the stored date. A file that is missing or damaged only lowers the floor. */
  static async load(system: Pick<System, "disk" | "clock">, rootDir: string, time: TrustedTime): Promise<TimeFile> {
    const path = join(rootDir, "time.json");
    time.confirmedMs = await system.disk
      .read(path, 4096)
      .then((bytes) => Date.parse(v.parse(Stored, JSON.parse(bytes.toString())).serverTime) || 0)
      .catch(() => 0);
    return new TimeFile(system, path, time, time.confirmedMs);
  }

  /** Writes the file if it is a day old, and at once if it holds a date that the server has since taken back. */
  async update(): Promise<void> {
    const { confirmedMs } = this.time;
    const nowMs = this.system.clock.monotonicMs();
    const isOld = confirmedMs - this.storedMs >= DAY_MS && nowMs - this.#advancedAtMs >= DAY_MS;
    if (nowMs < this.#retryAtMs || !(isOld || this.storedMs - confirmedMs > WENT_BACK_MS)) return;
    // Set before the write, this also keeps two writes from overlapping.
    this.#retryAtMs = nowMs + RETRY_MS;
    const content: v.InferOutput<typeof Stored> = { version: 1, serverTime: formatTime(confirmedMs) };
    await writeDurably(this.system.disk, this.path, `${JSON.stringify(content)}\n`);
    this.#retryAtMs = 0;
    this.storedMs = confirmedMs;
    if (isOld) this.#advancedAtMs = nowMs;
  }
}
