/** Keeps the history and the unsent Events on disk, at a pace that a memory card can bear. */
import { Dates } from "../history/dates.ts";
import { History } from "../history/history.ts";
import { historyFile, type StoredHistory } from "../history/history-file.ts";
import { unwritable } from "../identity/store.ts";
import type { EventRecorder } from "../kube/events.ts";
import type { TrustedTime } from "../pki/trusted-time.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { IDLE_MS, sleep, Wakeup } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { reasonOf } from "../system/errors.ts";
import type { StateFile } from "../system/state-file.ts";
import type { System } from "../system/system.ts";
import { VERSION } from "../system/version.ts";

/** A burst, and then one in each `refillMs`. The budget is stored too, so an agent that keeps crashing shares one. */
const WRITES = { burst: 30, refillMs: 600_000 };
/** What happens together is written together, and an Event that is sent at once is never written. */
const SETTLE_MS = 1000;
const RETRY_MS = 20_000;
/** A count that has only crept up is written this late. */
const COUNTS_EVERY_MS = 3_600_000;

type Content = Pick<StoredHistory, "entries" | "unsent">;

/** What the agent finds of the one before it. */
export type LastRun =
  | { state: "none" }
  | { state: "unreadable"; why: string }
  | { state: "found"; stored: StoredHistory; isSameBoot: boolean };

export class HistoryStore {
  readonly history: History;
  #budgetFullAtMs: number;

  private constructor(
    private readonly file: StateFile<StoredHistory>,
    private readonly rootDir: string,
    private readonly clock: Clock,
    readonly lastRun: LastRun,
    dates: Dates,
  ) {
    const found = lastRun.state === "found" ? lastRun : undefined;
    this.history = new History(dates, found?.stored.entries ?? [], found?.stored.outage);
    this.#budgetFullAtMs = found?.isSameBoot ? found.stored.budgetFullAtMs : 0;
  }

  /** Writes nothing. */
  static async load(
    { disk, clock }: System,
    rootDir: string,
    time: TrustedTime,
    bootId: string,
  ): Promise<HistoryStore> {
    const file = historyFile(disk, rootDir);
    const lastRun = await file.read().then(
      (stored): LastRun =>
        stored ? { state: "found", stored, isSameBoot: stored.boots.at(-1)?.id === bootId } : { state: "none" },
      (error): LastRun => ({ state: "unreadable", why: reasonOf(error) }),
    );
    const dates = new Dates(clock, time, bootId, lastRun.state === "found" ? lastRun.stored.boots : []);
    return new HistoryStore(file, rootDir, clock, lastRun, dates);
  }

  async run(events: EventRecorder, problems: ProblemBoard, signal: AbortSignal): Promise<never> {
    const { clock, history } = this;
    const wakeup = new Wakeup();
    for (const { changed } of [history, events]) changed.subscribe(wakeup.ring);
    let written: { news: string; counts: number; atMs: number } | undefined;
    for (;;) {
      const content = { entries: history.entries, unsent: events.unsent() };
      const now = { news: this.#news(content), counts: countsOf(content), atMs: clock.monotonicMs() };
      const hasNews = now.news !== written?.news;
      const isDue = hasNews || (now.counts !== written?.counts && now.atMs - (written?.atMs ?? 0) >= COUNTS_EVERY_MS);
      const waitMs = this.#budgetFullAtMs - clock.uptimeMs() - (WRITES.burst - 1) * WRITES.refillMs;
      if (!isDue) {
        await wakeup.wait(clock, IDLE_MS, signal);
        await sleep(clock, SETTLE_MS, signal);
      } else if (waitMs > 0) await sleep(clock, Math.min(waitMs, WRITES.refillMs), signal);
      else {
        try {
          await this.#write(content, false);
          written = now;
          problems.report("history", undefined);
        } catch (error) {
          signal.throwIfAborted();
          problems.report("history", { ...unwritable(this.rootDir, error).problem, severity: "warning" });
          await sleep(clock, RETRY_MS, signal);
        }
      }
    }
  }

  /** For an orderly stop, once `run` has been aborted. Without it, the next agent takes this one to have crashed. */
  close(events: EventRecorder): Promise<void> {
    return this.#write({ entries: this.history.entries, unsent: events.unsent() }, true);
  }

  /** Differs when something is worth a write at once. Past the first few, a repeat is so only when it doubles a count. */
  #news({ entries, unsent }: Content): string {
    const rough = (count: number): number => (count <= 4 ? count : 2 ** Math.floor(Math.log2(count)));
    const summary = [
      entries.map(({ reason, first, count }) => [reason, first.uptimeMs, rough(count)]),
      unsent.map(({ name, count }) => [name, rough(count)]),
      this.history.dates.isDated,
      this.history.outage !== undefined,
    ];
    return Bun.hash(JSON.stringify(summary)).toString();
  }

  async #write({ entries, unsent }: Content, hasStopped: boolean): Promise<void> {
    const { dates, outage } = this.history;
    const moments = [...entries, ...unsent].flatMap(({ first, last }) => [first, last]);
    dates.forgetBootsExcept(outage ? [...moments, outage.since] : moments);
    const budgetFullAtMs = Math.max(this.#budgetFullAtMs, this.clock.uptimeMs()) + WRITES.refillMs;
    const agent = { version: VERSION, hasStopped };
    await this.file.write({ version: 1, agent, budgetFullAtMs, boots: [...dates.boots], entries, outage, unsent });
    this.#budgetFullAtMs = budgetFullAtMs;
  }
}

function countsOf({ entries, unsent }: Content): number {
  return [...entries, ...unsent].reduce((sum, { count }) => sum + count, 0);
}
