import { expect, test } from "bun:test";
import { showsSynchronisedClock, TIMEX_BYTES } from "../../../src/system/timex.ts";

const [PLL, UNSYNC, LIMIT] = [1, 64, 16_000_000];

test.each([
  ["no time service", false, 0, LIMIT, LIMIT, UNSYNC],
  ["ntpd, a minute after its start with no server", false, 0, 30_016, 16, PLL],
  ["ntpd with no server, after a step of the clock", false, 0, LIMIT, LIMIT, PLL | UNSYNC],
  ["ntpd with a server", true, 120, 40_000, 300, PLL],
  ["chrony, which steers by frequency", true, 0, 20_000, 90, 0],
  ["BusyBox's ntpd with a server", true, -77_487, LIMIT, LIMIT, PLL | UNSYNC],
])("under %s, the clock is synchronised: %p", (_, wanted, offset, maxError, estimatedError, status) => {
  const timex = Buffer.alloc(TIMEX_BYTES);
  timex.set(new Uint8Array(new BigInt64Array([0, offset, 0, maxError, estimatedError, status].map(BigInt)).buffer));
  expect(showsSynchronisedClock(timex)).toBe(wanted);
});
