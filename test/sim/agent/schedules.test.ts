import { afterEach, describe, expect, mock, spyOn, test } from "bun:test";
import { ExecSource } from "../../../src/identity/sources/exec-source.ts";
import { Sources } from "../../../src/identity/sources/sources.ts";
import { Session } from "../../../src/transport/session.ts";
import { FAULTS } from "../faults.ts";
import { runSchedule } from "../schedule.ts";
import { SimDisk } from "../world/disk.ts";
import { DAY } from "../world/time.ts";

const BATCHES = 8;
const BATCH = 25;

describe("under storms of faults every invariant holds, and the Node is Ready again afterwards", () => {
  const drawn = new Set();

  test.each(Array.from({ length: BATCHES }, (_, at) => [at * BATCH + 1, (at + 1) * BATCH]))(
    "seeds %d to %d",
    async (first, last) => {
      for (let seed = first; seed <= last; seed++) {
        const outcome = await runSchedule({ seed });
        expect(outcome.storms).toBeGreaterThan(0);
        for (const name of outcome.faults) drawn.add(name);
      }
    },
  );

  test("those seeds drew every kind of fault", () => {
    expect([...drawn].sort()).toEqual(Object.keys(FAULTS).sort());
  });

  test("a day in the life of one device", async () => {
    expect((await runSchedule({ seed: 1, spanMs: DAY })).storms).toBeGreaterThan(3);
  });
});

test("a seed replays exactly, and another seed does not", async () => {
  const digests = [];
  for (const seed of [1, 2, 3, 4, 5, 6]) {
    const outcome = await runSchedule({ seed });
    expect(await runSchedule({ seed })).toEqual(outcome);
    digests.push(outcome.digest);
  }
  expect(new Set(digests).size).toBe(6);
});

describe("the checks fail on an agent without", () => {
  afterEach(() => mock.restore());

  /** These seeds pass above. */
  async function failures() {
    const found = [];
    for (let seed = 1; seed <= 10; seed++) await runSchedule({ seed }).catch((error) => found.push(error.message));
    return found;
  }
  const headlines = async () => (await failures()).map((message) => message.split("\n")[0]).join("\n");

  test("force-close", async () => {
    spyOn(Session.prototype, "close").mockImplementation(() => {});
    expect(await headlines()).toMatch(/sockets, over the bound|not settled after the faults/);
  });

  test("early refresh of a plugin's credential", async () => {
    const { dueInMs } = ExecSource.prototype;
    spyOn(ExecSource.prototype, "dueInMs").mockImplementation(function () {
      if (this.credential && Number.isFinite(this.refreshAtMs)) this.refreshAtMs = this.credential.expiresMs;
      return dueInMs.call(this);
    });
    expect(await headlines()).toContain("no usable credential remains: the plugin's has run out");
  });

  test("early renewal of a certificate", async () => {
    spyOn(Sources.prototype, "renewAtMs").mockImplementation(({ expiresMs }) => expiresMs);
    expect(await headlines()).toContain("no usable credential remains: a power cut");
  });

  test("fsync, and each failure repeats to the letter", async () => {
    spyOn(SimDisk.prototype, "sync").mockImplementation(() => {});
    const found = await failures();
    expect(found[0]).toContain("no usable credential remains: a power cut");
    expect(found[0]).toMatch(/Replay it: npm run sim -- --seed \d+$/);
    expect(await failures()).toEqual(found);
  });
});
