import { describe, expect, test } from "bun:test";
import { formatTime } from "../../../src/values/time.ts";
import { FAULTS } from "../faults.ts";
import { runSchedule } from "../schedule.ts";
import { textIn } from "../world/disk.ts";
import { DAY, HOUR, MINUTE, SECOND } from "../world/time.ts";
import { ROOT, World } from "../world/world.ts";

const TIME_FILE = `${ROOT}/time.json`;
const WRONG = [
  ["in 1970", (world) => -world.time.dateMs],
  ["ten years ahead", () => 3650 * DAY],
];
const storedMs = (world) => Date.parse(JSON.parse(textIn(world.disk.live, TIME_FILE)).serverTime);
const bootIn1970 = (world) => world.device.boot(-world.time.dateMs);

/** Makes the server's Date header wrong until the returned function is called. */
function misdate(world, byMs) {
  const { server } = world;
  const serve = server.serve;
  server.serve = (access, request, sink) => {
    const date = new Date(world.time.dateMs + byMs).toUTCString();
    const head = (status, headers) => sink.head(status, { ...headers, date });
    return serve.call(server, access, request, { ...sink, head });
  };
  return () => Object.assign(server, { serve });
}

async function reboot(world, offMs = MINUTE) {
  world.device.cutPower();
  await world.run(offMs);
  world.observe();
  bootIn1970(world);
}

describe.each(["joined", "plugin token", "plugin certificate", "none"])("with a %s credential", (credential) => {
  test.each(WRONG)("a device that stays %s is Ready, renews, reconnects and warns", async (_, skew) => {
    const world = new World({ credential, bootstrap: credential === "none", lifeMs: HOUR });
    world.device.boot(skew(world));
    await world.until("Ready", () => world.isReady, 15 * SECOND);
    await world.run(2 * HOUR);
    world.wire.killFlows();
    await world.run(2 * MINUTE);
    expect(world.seen.lostReady).toEqual([]);
    expect(world.status).toMatchObject({ ready: true, problems: [{ code: "clock-wrong", severity: "warning" }] });
    expect(world.status.credential.rotations).toBeWithin(2, 7);
    expect(world.device.clock.skewMs).toBe(skew({ time: { dateMs: world.time.dateMs - world.time.elapsedMs } }));
  });

  test.each(WRONG)(
    "a device %s writes no wrong date to the cluster, at its first boot or the next",
    async (_, skew) => {
      const world = new World({ credential, bootstrap: credential === "none" });
      const years = new Set();
      world.server.arrived.subscribe(({ body = "" }) => {
        for (const [, year] of String(body).matchAll(/(\d{4})-\d\d-\d\dT/g)) years.add(year);
      });
      for (let boots = 0; boots < 2; boots++) {
        world.device.boot(skew(world));
        await world.run(2 * MINUTE);
        world.device.cutPower();
      }
      expect([...years].filter((year) => year !== "2029")).toEqual(["2030"]);
    },
  );
});

const SEEDS = Number(process.env.LIMPET_CLOCK_SEEDS ?? 10);

test.each(WRONG)(
  "storms of other faults break no invariant on a device that stays %s",
  async (_, skew) => {
    const faults = Object.fromEntries(Object.entries(FAULTS).filter(([name]) => !name.includes("clock")));
    const prepare = (world) => Object.assign(world.device.clock, { skewMs: skew(world) });
    const replay = `LIMPET_CLOCK_SEEDS=${SEEDS} npm test -- test/sim/pki/wrong-clock.test.ts -t storms`;
    let storms = 0;
    for (let seed = 1; seed <= SEEDS; seed++) storms += (await runSchedule({ seed, faults, prepare, replay })).storms;
    expect(storms).toBeGreaterThan(SEEDS);
  },
  10_000 * SEEDS,
);

test("a certificate that ran out while the device was off is replaced in 1970 too", async () => {
  const world = new World({ bootstrap: true, lifeMs: DAY, ageMs: 2 * DAY });
  bootIn1970(world);
  await world.until("Ready", () => world.isReady, 30 * SECOND);
});

test("with no way back in, the wrong clock does not hide that the certificate has expired", async () => {
  const world = new World({ lifeMs: DAY, ageMs: 2 * DAY });
  world.device.boot(3650 * DAY);
  await world.run(MINUTE);
  expect(world.problems).toEqual(["credential-expired", "clock-wrong"]);
});

test("the warning ends when the clock is set", async () => {
  const world = new World();
  bootIn1970(world);
  await world.run(MINUTE);
  Object.assign(world.device.clock, { skewMs: 0, synchronised: true });
  await world.until("free of problems", () => world.problems.length === 0, 3 * SECOND);
});

describe("the floor", () => {
  async function expectRefusal(world) {
    await world.run(10 * MINUTE);
    expect(world.status.problems[0]).toMatchObject({
      code: "server-untrusted",
      message: expect.stringContaining("expired"),
    });
    expect(world.seen.requests).toEqual([]);
  }

  test("is the issue of the node's certificate", async () => {
    const world = new World({ ageMs: DAY });
    world.authority.serving.untilMs = world.time.dateMs - 2 * DAY;
    bootIn1970(world);
    await expectRefusal(world);
  });

  test("is the server's date, which survives a power cut", async () => {
    const world = await World.ready({ ageMs: 20 * DAY });
    world.authority.serving.untilMs = world.time.dateMs - DAY;
    await reboot(world);
    await expectRefusal(world);
  });

  test("passes the end of a certificate that expires while it is in use", async () => {
    const world = new World();
    world.authority.serving.untilMs = world.time.dateMs + HOUR;
    bootIn1970(world);
    await world.run(2 * HOUR);
    world.wire.resetFlows();
    await world.run(SECOND);
    world.observe();
    await expectRefusal(world);
  });

  test("is stored once a day, however often the device reboots", async () => {
    const world = await World.ready({ flags: ["--node-lease-duration-seconds=160"] });
    const stored = new Set();
    for (let hours = 0; hours < 50; hours++) {
      if (hours % 10 === 0) await reboot(world);
      await world.run(HOUR);
      stored.add(storedMs(world));
    }
    expect(stored.size).toBe(3);
  });

  test.each(["", "{", '{"version":2}', '{"version":1,"serverTime":"2030-13-45T00:00:00Z"}'])(
    "that is stored as %j is ignored, and stored again",
    async (text) => {
      const world = new World();
      world.disk.put(TIME_FILE, text);
      bootIn1970(world);
      await world.run(MINUTE);
      expect([world.isReady, formatTime(storedMs(world))]).toEqual([true, expect.stringMatching(/^2030-01-01/)]);
    },
  );

  test("that cannot be stored is a problem until it is", async () => {
    const world = new World();
    world.disk.full = true;
    bootIn1970(world);
    await world.run(HOUR);
    expect(world.status.problems.map(({ message }) => message).join()).toContain("cannot store the date");
    world.disk.full = false;
    await world.run(2 * MINUTE);
    expect([world.isReady, storedMs(world) > 0, world.problems]).toEqual([true, true, ["clock-wrong"]]);
  });
});

describe("a wrong date from the server", () => {
  test.each([
    ["decades ahead, in one reply", 20_000 * DAY, 0],
    ["decades ahead, for an hour", 20_000 * DAY, HOUR],
    ["months ahead, in one reply", 100 * DAY, 0],
    ["decades behind, for an hour", -20_000 * DAY, HOUR],
  ])("%s, just before a power cut, is not stored", async (_, byMs, forMs) => {
    const world = await World.ready({ lifeMs: 30_000 * DAY });
    await reboot(world);
    await world.run(MINUTE);
    const before = storedMs(world);
    const heal = misdate(world, byMs);
    await world.untilRenewal();
    await world.run(forMs + SECOND);
    heal();
    await reboot(world);
    await world.untilRenewal(15 * SECOND);
    expect(storedMs(world)).toBe(before);
  });

  test("that lasted, and was stored, is taken back when the server is right again", async () => {
    const world = new World();
    const heal = misdate(world, 100 * DAY);
    bootIn1970(world);
    await world.run(MINUTE);
    expect(storedMs(world)).toBeGreaterThan(world.time.dateMs + 99 * DAY);
    heal();
    await world.run(MINUTE);
    world.authority.serving.untilMs = world.time.dateMs + 30 * DAY;
    await reboot(world);
    await world.untilRenewal(15 * SECOND);
  });

  test("that makes the credential look expired costs no more than a heartbeat", async () => {
    const world = await World.ready();
    const heal = misdate(world, 20_000 * DAY);
    await world.untilRenewal();
    await world.run(SECOND);
    heal();
    await world.run(5 * MINUTE);
    expect([world.seen.lostReady, world.problems, world.signer.requests]).toEqual([[], [], []]);
  });
});

describe("--set-clock", () => {
  const flags = ["--set-clock"];

  test.each(WRONG)("sets a clock that is %s once, within seconds", async (_, skew) => {
    const world = new World({ flags });
    world.device.boot(skew(world));
    await world.until("set", () => Math.abs(world.device.clock.skewMs) < 2 * SECOND, 5 * SECOND);
    await world.run(HOUR);
    expect(world.seen.log.filter((line) => line.includes("set the clock to"))).toHaveLength(1);
    expect([world.isReady, world.seen.lostReady, world.problems]).toEqual([true, [], []]);
  });

  test("leaves a synchronised clock alone", async () => {
    const world = new World({ flags });
    world.device.boot(HOUR);
    world.device.clock.synchronised = true;
    await world.run(5 * MINUTE);
    expect([world.device.clock.skewMs, world.problems]).toEqual([HOUR, ["clock-skew"]]);
  });

  test("sets a clock that is before the floor, though the kernel calls it synchronised", async () => {
    const world = new World({ flags });
    bootIn1970(world);
    world.device.clock.synchronised = true;
    await world.until("set", () => world.isReady && Math.abs(world.device.clock.skewMs) < 2 * SECOND, 15 * SECOND);
  });

  test("does not follow a server that is not verified", async () => {
    const world = new World({ flags });
    const kubeconfig = textIn(world.disk.live, `${ROOT}/kubeconfig`);
    const insecure = kubeconfig.replace(
      /certificate-authority-data("?): ?\S+?(?=[,}\n])/,
      "insecure-skip-tls-verify$1: true",
    );
    world.disk.put(`${ROOT}/kubeconfig`, insecure);
    world.device.boot(HOUR);
    await world.run(5 * MINUTE);
    expect([world.isReady, world.device.clock.skewMs, world.disk.live.has(TIME_FILE)]).toEqual([true, HOUR, false]);
  });

  test("does not follow one odd reply after the first step", async () => {
    const world = new World({ flags });
    bootIn1970(world);
    await world.run(MINUTE);
    const heal = misdate(world, 100 * DAY);
    await world.untilRenewal();
    await world.run(SECOND);
    heal();
    expect(Math.abs(world.device.clock.skewMs)).toBeLessThan(2 * SECOND);
  });

  test("says so if it may not", async () => {
    const world = new World({ flags });
    bootIn1970(world);
    world.device.clock.maySet = false;
    await world.run(MINUTE);
    expect([world.isReady, world.problems]).toEqual([true, ["clock-wrong", "clock-not-set"]]);
  });
});
