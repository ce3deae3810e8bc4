/** The arrivals are those of a pod's start at 32 kbit/s, where a window of over 11 kB overflows the link's queue. */
import { expect, test } from "bun:test";
import { FIRST_WINDOW_BYTES, ReceiveWindow } from "../../../src/transport/receive-window.ts";
import { DeviceClock, Time } from "../../sim/world/time.ts";

const ROUND_TRIP_MS = 700;
const PIECE_BYTES = 4096;
const PIECE_MS = 1100;
const MOST_BYTES = 11_000;

function start() {
  const time = new Time();
  const sizes = [FIRST_WINDOW_BYTES];
  const window = new ReceiveWindow(new DeviceClock(time, 0), ROUND_TRIP_MS, (bytes) => sizes.push(bytes));
  const ask = () => window.follow({ method: "GET", path: "/", kind: "call" });
  /** One piece after each pause. */
  const deliver = async (reply, pausesMs) => {
    for (const pauseMs of pausesMs) {
      if (pauseMs > 0) await time.run(pauseMs);
      reply.arrived(PIECE_BYTES);
    }
    await time.run(100);
  };
  return { time, sizes, ask, deliver };
}

test("a reply's wait behind other replies is not taken for the round trip", async () => {
  const { time, sizes, ask, deliver } = start();
  const [token, list] = [ask(), ask()];
  await time.run(ROUND_TRIP_MS);
  token.began();
  token.arrived(1500);
  await time.run(4000);
  list.began();
  await deliver(list, Array(20).fill(PIECE_MS));
  expect(Math.max(...sizes)).toBeLessThan(MOST_BYTES);
});

test.each([
  ["at the start", [6000, 900, 0]],
  ["later", [...Array(8).fill(PIECE_MS), 2 * PIECE_MS, 0, PIECE_MS, 2 * PIECE_MS, 0]],
])("what waited behind a lost packet %s is not taken for a faster link", async (_, pausesMs) => {
  const { time, sizes, ask, deliver } = start();
  const list = ask();
  await time.run(ROUND_TRIP_MS);
  list.began();
  await deliver(list, [...pausesMs, ...Array(6).fill(PIECE_MS)]);
  expect(Math.max(...sizes)).toBeLessThan(MOST_BYTES);
});

test("on a fast link the window reaches its greatest size in five round trips", async () => {
  const { time, sizes, ask, deliver } = start();
  const list = ask();
  await time.run(100);
  list.began();
  for (let trip = 0; trip < 5; trip++) await deliver(list, Array(Math.ceil(sizes.at(-1) / PIECE_BYTES)).fill(0));
  expect(sizes.at(-1)).toBe(1 << 20);
});
