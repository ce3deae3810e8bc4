import { expect, test } from "bun:test";
import { MonthlyProjection } from "../../../src/agent/monthly-projection.ts";

const BEATS_PER_MONTH = 30 * 8640;

/** The projection after that many heartbeats of 10 s, each of which costs `bytesOf` its number. */
function projected(beats, bytesOf) {
  const projection = new MonthlyProjection();
  for (let beat = 0, bytes = 0; beat <= beats; bytes += bytesOf(beat++)) projection.add({ atMs: 10_000 * beat, bytes });
  return projection.bytesPerMonth();
}

test("there is no figure in the first few heartbeats", () => {
  expect(projected(4, () => 800)).toBeNull();
});

test.each([10, 100, 359, 361, 5000])("a pull at the start is not multiplied up after %d heartbeats", (beats) => {
  expect(projected(beats, (beat) => (beat < 4 ? 5e6 : 800))).toBe(800 * BEATS_PER_MONTH);
});

test("traffic that stays high shows in the first minute", () => {
  expect(projected(6, () => 1e5)).toBe(1e5 * BEATS_PER_MONTH);
});

test("a burst that comes every hour counts", () => {
  expect(projected(90 + 3600, (beat) => (beat % 360 === 100 ? 36e5 : 0))).toBe(1e4 * BEATS_PER_MONTH);
});
