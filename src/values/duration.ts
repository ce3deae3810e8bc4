import { InvalidValue, quote } from "./invalid.ts";

const UNIT_MS: Record<string, number> = { ns: 1e-6, us: 1e-3, µs: 1e-3, μs: 1e-3, ms: 1, s: 1e3, m: 6e4, h: 36e5 };
const PART = /(\d+(?:\.\d*)?|\.\d+)(ns|us|µs|μs|ms|s|m|h)/gu;

/** The longest that Go has, about 292 years. */
export const LONGEST_MS = 2 ** 63 / 1e6;

/** Reads a duration in Go's spelling, such as `1h30m`, as milliseconds. */
export function parseDuration(text: string): number {
  if (/^[+-]?0$/.test(text)) return 0;
  if (!/\d/.test(text) || text.length > 64 || text.replace(/^[+-]/, "").replace(PART, "") !== "") {
    throw new InvalidValue(`${quote(text)} is not a duration`, "Give a number with a unit, such as 30s, 5m or 1h30m.");
  }
  const parts = [...text.matchAll(PART)].map(([, count, unit]) => Number(count) * (UNIT_MS[unit ?? ""] ?? 0));
  return parts.reduce((sum, part) => (text.startsWith("-") ? sum - part : sum + part), 0);
}

/** A duration rounded for people: `350 ms`, `12 s`, `5 min`, `3 h`, `180 days`. */
export function formatDuration(ms: number): string {
  const size = Math.abs(ms);
  if (size < 1e3) return `${Math.round(size)} ms`;
  if (size < 180e3) return `${Math.round(size / 1e3)} s`;
  if (size < 72e5) return `${Math.round(size / 6e4)} min`;
  if (size < 1728e5) return `${Math.round(size / 36e5)} h`;
  return `${Math.round(size / 864e5)} days`;
}
