import { expect, test } from "bun:test";
import { PullQueue, parallelPulls } from "../../../../src/pods/images/pull-queue.ts";
import { DeviceClock, MINUTE, SECOND, Time } from "../../../sim/world/time.ts";

test.each([
  [undefined, undefined, 1],
  [undefined, 1, 1],
  [undefined, 3, 3],
  [true, 3, 1],
  [false, 3, 3],
  [false, undefined, Number.POSITIVE_INFINITY],
])(
  "serializeImagePulls %p and maxParallelImagePulls %p allow %p pulls",
  (serializeImagePulls, maxParallelImagePulls, pulls) => {
    expect(parallelPulls({ serializeImagePulls, maxParallelImagePulls })).toBe(pulls);
  },
);

/** Resolves to when a second pull starts, behind one that never ends, while `name` receives at that rate. */
async function secondStartsAt(name, bytesPerSecond) {
  const time = new Time();
  const read = async () =>
    Buffer.from(`face |bytes\n  ${name}: ${Math.floor((time.elapsedMs * bytesPerSecond) / SECOND)} 7 0\n`);
  const queue = new PullQueue({}, { clock: new DeviceClock(time, 0), disk: { read } });
  const { signal } = new AbortController();
  let started = false;
  queue.run(signal, () => new Promise(() => {}));
  queue.run(signal, async () => (started = true));
  await time.run(60 * MINUTE, () => started);
  return time.elapsedMs;
}

test("a pull loses its turn after 30 s in which nothing arrives from outside, and after 10 minutes in any case", async () => {
  expect(await secondStartsAt("wwan0", 100)).toBe(30 * SECOND);
  expect(await secondStartsAt("veth12ab", 1e6)).toBe(30 * SECOND);
  expect(await secondStartsAt("wwan0", 4000)).toBe(10 * MINUTE);
});
