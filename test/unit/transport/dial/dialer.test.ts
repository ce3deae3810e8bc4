import { expect, test } from "bun:test";
import { join } from "node:path";
import { REPOSITORY } from "../../../../build/compile.ts";
import { ProblemError } from "../../../../src/problems/problem.ts";
import { sleep } from "../../../../src/system/async.ts";
import { anonymous } from "../../../../src/transport/access.ts";
import { Dialer } from "../../../../src/transport/dial/dialer.ts";
import { Endpoints } from "../../../../src/transport/dial/endpoints.ts";
import { HandshakeStalled } from "../../../../src/transport/dial-errors.ts";
import { HandshakeAgain } from "../../../../src/transport/tls.ts";
import { DAY, DeviceClock, HOUR, MINUTE, SECOND, Time } from "../../../sim/world/time.ts";

const page = (await Bun.file(join(REPOSITORY, "docs/architecture.md")).text()).replace(/\s+/g, " ");
const stated = (pattern) => Number(pattern.exec(page)[1]);

/** Two endpoints with two addresses each. `answer` decides what becomes of an attempt. */
function rig(answer, refillMs = 7000) {
  const time = new Time();
  const clock = new DeviceClock(time, 0);
  const attempts = [];
  const network = {
    resolve: async (host) => [`${host}1`, `${host}2`],
    async connect(_, { address, smallSegments, onStep }, signal) {
      attempts.push(address + (smallSegments ? " small" : ""));
      await answer({ address, smallSegments, tcp: () => onStep("tcp", ""), wait: (ms) => sleep(clock, ms, signal) });
      return { onEnd() {}, forceClose() {} };
    },
  };
  const endpoints = new Endpoints([new URL("https://b")], {}, clock);
  const dialer = new Dialer({ network, clock, endpoints, refillMs });
  const config = anonymous({ server: new URL("https://a") });
  const open = (failed) => dialer.open(config, failed, new AbortController().signal).catch((error) => error);
  async function dial(failed) {
    let result;
    open(failed).then((outcome) => (result = outcome));
    await time.run(HOUR, () => result !== undefined);
    return result;
  }
  return { time, attempts, open, dial };
}

const fail = (error) => Promise.reject(error);
const refused = new ProblemError("connection-refused", "refused");
const stallsLarge = ({ smallSegments }) => smallSegments || fail(new HandshakeStalled("stalled"));

test.each([
  ["the first answers", () => {}, "a1"],
  ["all refuse", () => fail(refused), "a1,a2,b1,b2"],
  ["the first endpoint is silent", ({ address, wait }) => address.startsWith("a") && wait(DAY), "a1,a2,b1"],
  ["large packets are dropped", stallsLarge, "a1,a1 small"],
  ["every handshake hangs", () => fail(new HandshakeStalled("")), "a1,a1 small,a2,a2 small,b1,b1 small,b2,b2 small"],
  [
    "TLS keeps asking for another handshake",
    ({ address }) => address === "a1" && fail(new HandshakeAgain("a")),
    "a1,a1,a1,a2",
  ],
])("the attempts of a dial when %s", async (_, answer, expected) => {
  const { attempts, dial } = rig(answer);
  await dial();
  expect(attempts.join()).toBe(expected);
});

test("the endpoint and the address of a failed connection are tried last", async () => {
  let works = true;
  const { attempts, dial } = rig(() => works || fail(refused));
  const first = await dial();
  works = false;
  await dial(first);
  expect(attempts.slice(1).join()).toBe("b1,b2,a2,a1");
});

test("small segments that worked are kept for an hour", async () => {
  const { time, attempts, dial } = rig(stallsLarge);
  for (const pauseMs of [59 * MINUTE, 2 * MINUTE, 0]) await dial().then(() => time.run(pauseMs));
  expect(attempts.join()).toBe("a1,a1 small,a1 small,a1,a1 small");
});

test("a dial whose handshakes never end takes as long as the manual says", async () => {
  const { time, dial } = rig(({ tcp, wait }) =>
    wait(50)
      .then(tcp)
      .then(() => wait(DAY)),
  );
  expect((await dial()).problem.code).toBe("connection-timeout");
  expect(time.elapsedMs / SECOND).toBeCloseTo(stated(/A dial ends within (\d+) s/), 0);
});

test.each([
  [7000, /at most (\d+) handshakes/],
  [14_000, /or (\d+) with `--metered`/],
])(
  "with one for each %d ms, callers that dial without pause cost the handshakes that the manual says",
  async (refillMs, figure) => {
    const { time, attempts, open } = rig(async ({ tcp, wait }) => {
      await wait(10).then(tcp);
      throw new HandshakeStalled("stalled");
    }, refillMs);
    const again = () => open().then(again);
    for (let caller = 0; caller < 3; caller++) again();
    await time.run(HOUR);
    expect(attempts).toHaveLength(stated(figure));
  },
);

test("attempts that get no connection use up none of those handshakes", async () => {
  const { time, dial } = rig(() => fail(refused));
  for (let count = 0; count < 50; count++) await dial();
  expect(time.elapsedMs).toBeLessThan(SECOND);
});
