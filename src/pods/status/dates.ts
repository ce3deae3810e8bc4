/** A status goes by the API server's date, while the runtime goes by the device's clock, which may be years off. */

import { formatTime } from "../../values/time.ts";
import type { PodStatus } from "../spec/pod-status.ts";

/** All by the API server's date. */
export interface Dates {
  createdMs: number;
  bootMs: number;
  nowMs: number;
}

/** The times in a status have whole seconds, and a clock that is nearly right is left as it is. */
const SLACK_MS = 60_000;
const TIMES = new Set(["startedAt", "finishedAt", "lastTransitionTime", "startTime"]);

/**
 * `deviceBootMs` is when the device booted, by the clock that gave `ms`. A time from an earlier boot may have come from
 * a clock that was right, so a correction that gives an impossible time is not made.
 */
export function serverTimeMs(ms: number, deviceBootMs: number | undefined, dates: Dates): number {
  const errorMs = 1000 * Math.round(((deviceBootMs ?? dates.bootMs) - dates.bootMs) / 1000);
  const isPossible = (each: number): boolean => each >= dates.createdMs - SLACK_MS && each <= dates.nowMs + SLACK_MS;
  return [ms - errorMs, ms].find(isPossible) ?? Math.min(dates.nowMs, Math.max(dates.createdMs, ms - errorMs));
}

/** For a status that was made before the date was known. */
export function withServerTimes(status: PodStatus, deviceBootMs: number | undefined, dates: Dates): PodStatus {
  const correct = (key: string, value: unknown): unknown =>
    TIMES.has(key) && typeof value === "string"
      ? formatTime(serverTimeMs(Date.parse(value), deviceBootMs, dates))
      : value;
  return JSON.parse(JSON.stringify(status, correct));
}
