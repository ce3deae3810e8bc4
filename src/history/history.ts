import { Topic } from "../system/async.ts";
import { oneLine } from "../system/errors.ts";
import type { Dates } from "./dates.ts";
import { type Entry, type HistoryReport, reportOf, type StoredHistory, storableMessage } from "./history-file.ts";

export const MAX_ENTRIES = 300;
/** What happens again within this time is counted, not listed again. A container's longest back-off is well within it. */
const REPEAT_WITHIN_MS = 900_000;

/** What has happened on this device, oldest first. */
export class History {
  readonly changed = new Topic();

  constructor(
    readonly dates: Dates,
    readonly entries: Entry[],
    /** Set while the node is cut off, which may be for several boots. */
    public outage: StoredHistory["outage"],
  ) {}

  add(object: string, type: Entry["type"], reason: string, text: string): void {
    const message = storableMessage(reason, oneLine(text));
    const now = this.dates.stamp();
    const same = this.entries.findLast((it) => it.reason === reason && it.object === object && it.message === message);
    if (same && this.dates.dateMs(now) - this.dates.dateMs(same.last) <= REPEAT_WITHIN_MS) {
      same.count++;
      same.last = now;
    } else this.entries.push({ object, type, reason, message, first: now, last: now, count: 1 });
    if (this.entries.length > MAX_ENTRIES) this.#dropOne();
    this.changed.publish();
  }

  report(): HistoryReport {
    return reportOf(this.dates.boots, this.entries);
  }

  /** The oldest of the commonest reason goes, so that a flapping link cannot push out last month's power cut. */
  #dropOne(): void {
    const groups = [...Map.groupBy(this.entries, ({ reason }) => reason).values()];
    const [oldest] = groups.reduce((most, group) => (group.length > most.length ? group : most));
    if (oldest) this.entries.splice(this.entries.indexOf(oldest), 1);
  }
}
