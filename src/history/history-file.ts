/** ROOT/history.json, and how it is shown. */
import { join } from "node:path";
import * as v from "valibot";
import type { Disk } from "../system/disk.ts";
import { StateFile } from "../system/state-file.ts";
import { formatTime } from "../values/time.ts";
import { type Boot, BootSchema, dateOf, MomentSchema } from "./dates.ts";

const occurrences = {
  type: v.picklist(["Normal", "Warning"]),
  reason: v.string(),
  message: v.string(),
  first: MomentSchema,
  last: MomentSchema,
  count: v.number(),
};

/** `object` is like `Node/NAME` or `Pod/NAMESPACE/NAME`. */
const EntrySchema = v.object({ ...occurrences, object: v.string() });
export type Entry = v.InferOutput<typeof EntrySchema>;

const UnsentEventSchema = v.object({
  ...occurrences,
  subject: v.object({
    kind: v.picklist(["Node", "Pod"]),
    name: v.string(),
    namespace: v.exactOptional(v.string()),
    uid: v.string(),
    fieldPath: v.exactOptional(v.string()),
  }),
  /** The Event's name, fixed before its first attempt so that a retry cannot make a second one. */
  name: v.string(),
  sentCount: v.number(),
});
export type UnsentEvent = v.InferOutput<typeof UnsentEventSchema>;

const StoredHistorySchema = v.object({
  version: v.literal(1),
  /** Of the agent that wrote the file. */
  agent: v.object({ version: v.string(), hasStopped: v.boolean() }),
  /** The uptime, in the last boot, at which the budget of writes is whole again. */
  budgetFullAtMs: v.number(),
  boots: v.array(BootSchema),
  entries: v.array(EntrySchema),
  outage: v.optional(v.object({ since: MomentSchema, cause: v.string() })),
  unsent: v.array(UnsentEventSchema),
});
export type StoredHistory = v.InferOutput<typeof StoredHistorySchema>;

export function historyFile(disk: Disk, rootDir: string): StateFile<StoredHistory> {
  return new StateFile(disk, join(rootDir, "history.json"), StoredHistorySchema, { maxBytes: 1 << 20 });
}

/** The body of `/events`. It is a public interface: fields are added, never renamed. Oldest first. */
export const HistoryReportSchema = v.object({
  events: v.array(
    v.object({
      time: v.string(),
      lastTime: v.string(),
      /** The device never learnt the date during that boot. The order is still right. */
      timeIsEstimate: v.boolean(),
      count: v.number(),
      type: v.string(),
      reason: v.string(),
      object: v.string(),
      message: v.string(),
    }),
  ),
});
export type HistoryReport = v.InferOutput<typeof HistoryReportSchema>;

export function reportOf(boots: readonly Boot[], entries: Entry[]): HistoryReport {
  const events = entries.map(({ type, reason, object, message, count, first, last }) => {
    const [from, until] = [dateOf(boots, first), dateOf(boots, last)];
    const timeIsEstimate = from.isGuess || until.isGuess;
    return {
      time: formatTime(from.ms),
      lastTime: formatTime(until.ms),
      timeIsEstimate,
      count,
      type,
      reason,
      object,
      message,
    };
  });
  return { events };
}

const MAX_MESSAGE_LENGTH = 300;
/** After their first colon comes what a probe or a hook printed. */
const QUOTES_A_CONTAINER = ["Unhealthy", "ProbeWarning", "FailedPostStartHook", "FailedPreStopHook"];

/** A container may print a secret, so none of its words are kept. */
export function storableMessage(reason: string, message: string): string {
  const own = QUOTES_A_CONTAINER.includes(reason) ? message.replace(/: .*/s, "") : message;
  return own.length > MAX_MESSAGE_LENGTH ? `${own.slice(0, MAX_MESSAGE_LENGTH - 1)}…` : own;
}
