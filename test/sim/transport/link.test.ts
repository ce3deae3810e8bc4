import { describe, expect, test } from "bun:test";
import { condition } from "../../support/api.ts";
import { HOUR, MINUTE, SECOND } from "../world/time.ts";
import { USER, World } from "../world/world.ts";

/** Moments across a heartbeat's period, with several inside the renewal's own round trip. */
function phases(periodMs, roundTripMs) {
  const inFlight = [0, 0.25, 0.75, 1.25].map((share) => periodMs - share * roundTripMs + 100);
  return [0, 1, roundTripMs, ...inFlight, ...[0.1, 0.3, 0.5, 0.7, 0.9].map((share) => share * periodMs)];
}

describe.each(["h2", "http/1.1"])("on %s", (protocol) => {
  const sockets = protocol === "h2" ? 1 : 3;

  test("an idle agent renews every 10 s on the sockets it has, and writes neither disk nor log", async () => {
    const world = await World.ready({ protocol });
    let writes = 0;
    world.disk.writing.subscribe(() => writes++);
    await world.run(25 * MINUTE);
    expect(world.longestGapMs).toBeWithin(10 * SECOND, 10.3 * SECOND);
    expect({ ...world.seen, writes }).toMatchObject({ dials: [], log: [], writes: 0 });
    expect(world.wire.flows.size).toBe(sockets);
  });

  test.each([2, 40, 200])(
    "at a %d ms round trip, every dead flow costs at most 15 s between renewals, and the watch is back as soon",
    async (roundTripMs) => {
      const world = await World.ready({ protocol, roundTripMs });
      for (const phaseMs of phases(10 * SECOND, roundTripMs)) {
        await world.untilRenewal();
        await world.run(phaseMs + 10.1 * SECOND);
        const dead = [...world.wire.flows];
        world.wire.killFlows();
        await world.until("watching", () => world.isWatching(), 15 * SECOND);
        expect(dead.every((flow) => flow.closed)).toBe(true);
        await world.run(2 * SECOND);
        // On HTTP/1.1 the socket of the Event about it stays until the second heartbeat.
        expect(world.wire.flows.size - sockets).toBeOneOf(protocol === "h2" ? [0] : [0, 1]);
      }
      await world.run(2 * MINUTE);
      expect(world.wire.flows.size).toBe(sockets);
      expect(world.longestGapMs).toBeWithin(11 * SECOND, 15 * SECOND);
    },
  );

  test("a flow that dies right after a stall or a slow reply costs no more", async () => {
    const world = await World.ready({ protocol, roundTripMs: 200 });
    for (const stallMs of [3, 5, 8].map((seconds) => seconds * SECOND)) {
      await world.untilRenewal();
      await world.run(9.9 * SECOND);
      world.wire.stall(stallMs);
      await world.run(stallMs + SECOND);
      world.observe();
      world.wire.killFlows();
      await world.run(30 * SECOND);
      expect(world.longestGapMs).toBeLessThanOrEqual(15 * SECOND);
    }
  });

  test.each([
    ["at a 2 s round trip", { roundTripMs: 2000 }, 10],
    ["with --metered", { roundTripMs: 200, flags: ["--metered"] }, 20],
    ["with --metered at a 2 s round trip", { roundTripMs: 2000, flags: ["--metered"] }, 20],
  ])("%s, a dead flow never costs Ready", async (_, options, periodSeconds) => {
    const world = await World.ready({ protocol, ...options });
    for (const phaseMs of phases(periodSeconds * SECOND, options.roundTripMs)) {
      await world.untilRenewal();
      await world.run(phaseMs);
      world.wire.killFlows();
      await world.until("watching", () => world.isWatching(), MINUTE);
    }
    expect(world.seen.lostReady).toEqual([]);
    expect(world.longestGapMs).toBeLessThan(45 * SECOND);
  });

  test.each([
    ["a server that takes 3 s", (world) => world.server.inject(() => ({ delayMs: 3 * SECOND }))],
    ["a server that takes 8 s", (world) => world.server.inject(() => ({ delayMs: 8 * SECOND }))],
    ["a link that slows to a 2 s round trip", (world) => Object.assign(world.wire, { roundTripMs: 2000 })],
    ["a link of 1 kB a second", (world) => Object.assign(world.wire, { bytesPerSecond: 1000 })],
  ])("%s costs no connection, and starts no storm of dials", async (_, slowDown) => {
    const world = await World.ready({ protocol });
    slowDown(world);
    await world.run(10 * MINUTE);
    expect(world.status.connection.reconnects).toBe(0);
    expect(world.seen.dials.length).toBeLessThanOrEqual(5);
    expect(world.seen.lostReady).toEqual([]);
  });

  /** Resolves to the reconnects that each stall cost, at moments from which it covers the next heartbeat. */
  async function stallCosts(roundTripMs, stall) {
    const world = await World.ready({ protocol, roundTripMs });
    const costs = [];
    for (let phaseMs = 5 * SECOND; phaseMs < 10 * SECOND; phaseMs += 200) {
      await world.untilRenewal();
      await world.run(phaseMs);
      const before = world.status.connection.reconnects;
      stall(world);
      await world.run(25 * SECOND);
      costs.push(world.status.connection.reconnects - before);
    }
    expect(world.seen.lostReady).toEqual([]);
    return costs;
  }

  test.each([2, 40, 200])(
    "at a %d ms round trip, a 5 s radio stall never costs the connection",
    async (roundTripMs) => {
      expect(Math.max(...(await stallCosts(roundTripMs, ({ wire }) => wire.stall(5 * SECOND))))).toBe(0);
    },
  );

  // Until TCP's next retransmission, the old flow cannot be told from a dead one.
  test.each([2, 40, 200])(
    "at a %d ms round trip, 5 s of lost packets seldom cost it, and once",
    async (roundTripMs) => {
      const costs = await stallCosts(roundTripMs, ({ time, wire }) => time.after(5 * SECOND, wire.partition()));
      expect(Math.max(...costs)).toBeLessThanOrEqual(1);
      expect(costs.filter(Boolean).length).toBeLessThan(costs.length / 3);
    },
  );

  test.each([[[]], [["--metered"]]])(
    "a wedged server behind a balancer that answers PING is left in time, every time, with flags %j",
    async (flags) => {
      const world = await World.ready({ protocol, flags });
      for (let round = 1; round <= 5; round++) {
        world.wire.wedgeFlows();
        await world.until("watching", () => world.isWatching(), 50 * SECOND);
        await world.run(MINUTE);
        expect(world.status.connection.reconnects).toBe(round);
        expect(world.wire.flows.size).toBe(sockets);
      }
      expect(world.seen.lostReady).toEqual([]);
    },
  );

  test("a 429 costs no connection, and its Retry-After is honoured", async () => {
    const world = await World.ready({ protocol });
    const relent = world.server.inject(() => ({ status: 429, retryAfterSeconds: 7 }));
    await world.run(2 * MINUTE);
    const tries = world.seen.requests.filter(({ kind }) => kind === "heartbeat").map(({ atMs }) => atMs);
    expect(tries.length).toBeGreaterThan(10);
    for (const [at, atMs] of tries.slice(1).entries()) expect(atMs - tries[at]).toBeGreaterThanOrEqual(7 * SECOND);
    expect(world.problems).toContain("server-throttling");
    expect(world.status.connection.reconnects).toBe(0);
    relent();
    await world.untilRenewal(8 * SECOND);
  });

  test("after two renewals with no sign of life every socket is closed, though there is no new one", async () => {
    const world = await World.ready({ protocol });
    const old = [...world.wire.flows];
    await world.untilRenewal();
    world.wire.partition();
    await world.run(19 * SECOND);
    expect(old.some((flow) => flow.closed)).toBe(false);
    await world.until("closed", () => old.every((flow) => flow.closed), 13 * SECOND);
  });

  test.each([
    ["a partition", (world) => world.wire.partition(), "connection-timeout", 600],
    ["a server that is down", (world) => world.server.stop(), "connection-refused", 800],
    [
      "a balancer's 503",
      (world) => world.server.inject(() => ({ status: 503, fromBalancer: true })),
      "server-error",
      250,
    ],
    ["a rejected credential", (world) => world.server.inject(() => ({ status: 401 })), "credential-rejected", 250],
  ])("hours of %s cost few dials and log lines, and Ready is back soon after", async (_, begin, code, dialsAnHour) => {
    const world = await World.ready({ protocol });
    const end = begin(world);
    await world.run(HOUR);
    world.observe();
    await world.run(HOUR);
    expect(world.problems).toContain(code);
    expect(world.status).toMatchObject({ healthy: true, ready: false });
    expect(world.seen.dials.length).toBeWithin(10, dialsAnHour);
    expect(world.seen.requests.length).toBeLessThan(1200);
    expect(world.seen.log.length).toBeWithin(1, 30);
    end();
    await world.untilRenewal(code === "credential-rejected" ? 65 * SECOND : 25 * SECOND);
    await world.until("Ready and watching", () => world.isReady && world.isWatching(), 2 * SECOND);
  });

  test("a revoked certificate is not tried in a hurry", async () => {
    const world = await World.ready({ protocol });
    world.authority.revoke(USER);
    await world.run(10 * MINUTE);
    expect(world.problems).toContain("credential-rejected");
    expect(world.seen.dials.length).toBeLessThan(50);
  });

  test("a link that resets every connection within a second costs a bounded number of dials", async () => {
    const world = await World.ready({ protocol });
    world.time.every(SECOND, () => world.wire.resetFlows());
    await world.run(10 * MINUTE);
    expect(world.seen.dials.length).toBeLessThan(300);
    expect(world.seen.log.length).toBeLessThan(30);
  });
});

test("GOAWAY moves the heartbeat and the watch to a new connection, and nothing is missed or logged", async () => {
  const world = await World.ready();
  for (let round = 0; round < 20; round++) {
    world.goAway.publish();
    await world.run(23.4 * SECOND);
    expect(world.wire.flows.size).toBe(1);
    expect(world.isWatching()).toBe(true);
  }
  expect(world.seen.dials).toHaveLength(20);
  expect(world.longestGapMs).toBeLessThan(11 * SECOND);
  expect(world.seen.log).toEqual([]);
});

test("nodes whose idle connections close in the same instant dial again over several seconds", async () => {
  const dialsBySecond = Array(8).fill(0);
  for (let seed = 1; seed <= 100; seed++) {
    const world = await World.ready({ seed });
    await world.run(MINUTE + seed * 100);
    const closedMs = world.time.elapsedMs;
    world.wire.resetFlows();
    await world.run(8 * SECOND);
    dialsBySecond[Math.floor((world.seen.dials.at(-1) - closedMs) / SECOND)]++;
  }
  expect(dialsBySecond.reduce((sum, count) => sum + count)).toBe(100);
  expect(Math.max(...dialsBySecond)).toBeLessThan(24);
});

test("on HTTP/1.1 a watch whose own socket dies is resumed, though the heartbeat never fails", async () => {
  const world = await World.ready({ protocol: "http/1.1" });
  [...world.wire.flows].find(({ watches }) => [...watches].some(({ path }) => path.includes("/nodes"))).dead = true;
  await world.until("watching", () => world.isWatching(), 151 * SECOND);
  expect(world.wire.flows.size).toBe(3);
});

test("on HTTP/1.1 a call that sets out after the flows have died holds up neither the heartbeat nor the watch", async () => {
  const world = await World.ready({
    protocol: "http/1.1",
    flags: ["--node-status-update-frequency=1s", "--node-status-report-frequency=1h"],
  });
  await world.untilRenewal();
  await world.run(SECOND);
  world.wire.killFlows();
  // Disk pressure makes a status report go out first.
  world.disk.full = true;
  await world.until("watching", () => world.isWatching(), 15 * SECOND);
  expect([...world.wire.flows].some(({ dead }) => dead)).toBe(false);
  await world.until("reported", () => condition(world.node, "DiskPressure").status === "True", SECOND);
  expect(world.longestGapMs).toBeLessThan(15 * SECOND);
});

test("on HTTP/1.1 the watch is back soon after a partition that killed the flows, however long it was", async () => {
  for (let seconds = 1; seconds <= 40; seconds++) {
    const world = await World.ready({ protocol: "http/1.1", roundTripMs: 600 });
    await world.untilRenewal();
    world.wire.killFlows();
    const heal = world.wire.partition();
    await world.run(seconds * SECOND);
    heal();
    await world.until(`watching after ${seconds} s`, () => world.isWatching(), 25 * SECOND);
  }
});

test("on HTTP/1.1 a call that is slower than the heartbeat's period still gets through", async () => {
  const world = await World.ready({ protocol: "http/1.1" });
  world.server.inject(({ path }) => path.endsWith("/status") && { delayMs: 25 * SECOND });
  world.disk.full = true;
  await world.until("reported", () => condition(world.node, "DiskPressure").status === "True", MINUTE);
});
