import { expect, test } from "bun:test";
import { StreamLimits } from "../../../src/transport/stream-limits.ts";

async function granted(limits, kind, wanted) {
  let count = 0;
  for (let at = 0; at < wanted; at++) limits.take({ kind }, new AbortController().signal).then(() => count++);
  await Bun.sleep(0);
  return count;
}

test.each([
  ["HTTP/1.1", () => StreamLimits.forPool()],
  ["100 streams", () => StreamLimits.sharing(100)],
  ["16 streams", () => StreamLimits.sharing(16)],
])("with %s, the watches of every feature have places though object watches came first", async (_, make) => {
  const limits = make();
  await granted(limits, "object-watch", 200);
  await granted(limits, "call", 200);
  expect(await granted(limits, "watch", 10)).toBe(10);
});

test.each([3, 4, 8, 16, 32, 100, 1000])("of %d streams, one is always left for the heartbeat", async (streams) => {
  const limits = StreamLimits.sharing(streams);
  let taken = 0;
  for (const kind of ["object-watch", "watch", "call"]) taken += await granted(limits, kind, streams);
  expect(taken).toBe(streams - 1);
});
