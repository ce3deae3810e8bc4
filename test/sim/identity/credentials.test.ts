import { describe, expect, test } from "bun:test";
import { dirname } from "node:path";
import { CSRS } from "../../support/api.ts";
import { storedUntilMs } from "../invariants.ts";
import { systemError, textIn } from "../world/disk.ts";
import { HOST } from "../world/network.ts";
import { PLUGIN_FAULTS } from "../world/plugin.ts";
import { DAY, HOUR, MINUTE, SECOND } from "../world/time.ts";
import { CURRENT, PKI, ROOT, USER, World } from "../world/world.ts";

const refused = (world) => world.seen.requests.filter(({ user, path }) => !user && path !== "/livez");
const stored = (world) => world.authority.grantInFile(textIn(world.disk.live, CURRENT));
const storeFiles = (world) => [...world.disk.live.keys()].filter((path) => dirname(path) === PKI);
const untilRotated = (world, withinMs) =>
  world.until("rotated", () => world.device.agent && world.status.credential.rotations > 0, withinMs);

describe.each(["h2", "http/1.1"])("on %s", (protocol) => {
  test.each(["joined", "plugin token", "plugin certificate"])(
    "a %s credential rotates again and again with no 401, no missed heartbeat and no socket left over",
    async (credential) => {
      const world = await World.ready({ protocol, credential, lifeMs: 10 * MINUTE, roundTripMs: 200 });
      await world.run(HOUR);
      expect(world.status.credential.rotations).toBeWithin(8, 16);
      expect(refused(world)).toEqual([]);
      expect(world.longestGapMs).toBeLessThan(11 * SECOND);
      const sockets = protocol === "h2" ? 1 : 3;
      await world.until("tidy", () => world.isWatching() && world.wire.flows.size === sockets, 2 * SECOND);
      expect(world.problems).toEqual([]);
    },
  );
});

describe("a plugin", () => {
  const start = (options) => World.ready({ credential: "plugin token", lifeMs: 10 * MINUTE, ...options });

  test("runs at 60 to 70% of its credential's life", async () => {
    const world = await start();
    await world.run(2 * HOUR);
    const runs = world.seen.pluginRuns;
    expect(runs.length).toBeGreaterThan(15);
    for (const [at, atMs] of runs.slice(1).entries()) expect((atMs - runs[at]) / (10 * MINUTE)).toBeWithin(0.59, 0.71);
  });

  test("whose tokens last 5 s never has an expired one sent", async () => {
    const world = await start({ lifeMs: 5 * SECOND });
    await world.run(5 * MINUTE);
    expect(refused(world)).toEqual([]);
    expect(world.longestGapMs).toBeLessThan(11 * SECOND);
  });

  test("whose new token expires while a connection is dialled to test it does not have it sent", async () => {
    const world = await start({ roundTripMs: 1500 });
    const endMs = world.plugin.latest.expiresMs;
    world.plugin.lifeMs = 3 * SECOND;
    await world.run(endMs - world.time.dateMs - MINUTE);
    expect(world.seen.pluginRuns.length).toBeGreaterThan(1);
    expect(refused(world)).toEqual([]);
  });

  test.each(["h2", "http/1.1"])(
    "whose token expires during a failover on %s does not have it sent",
    async (protocol) => {
      // The token ends at each moment of a heartbeat's period.
      for (let lifeMs = MINUTE; lifeMs < 70 * SECOND; lifeMs += SECOND) {
        const world = await start({ protocol, lifeMs, roundTripMs: 800 });
        world.plugin.fault = "fails";
        await world.run(world.plugin.latest.expiresMs - world.time.dateMs - 11 * SECOND);
        world.wire.killFlows();
        await world.run(MINUTE);
        expect(refused(world)).toEqual([]);
      }
    },
  );

  test.each([...PLUGIN_FAULTS])(
    "that %s leaves the credential in use to its end, never past it, and is not run in a hot loop",
    async (fault) => {
      const world = await start();
      world.plugin.fault = fault;
      await world.run(world.plugin.latest.expiresMs - world.time.dateMs - SECOND);
      expect(world.longestGapMs).toBeLessThan(11 * SECOND);
      expect(world.seen.pluginRuns.length).toBeWithin(2, 25);
      await world.run(HOUR);
      expect(refused(world)).toEqual([]);
      expect(world.problems).toContain("exec-plugin-failed");
      expect(world.seen.pluginRuns.length).toBeLessThan(125);
      expect(world.seen.log.length).toBeLessThan(30);
      world.plugin.fault = undefined;
      await world.until("Ready", () => world.isReady, 85 * SECOND);
    },
  );

  test.each([
    ["plugin token", HOUR],
    ["plugin token", Date.UTC(2030, 0, 1)],
    ["plugin certificate", HOUR],
    ["plugin certificate", 9.9 * MINUTE],
  ])("for a %s, that states its end by a clock %d ms behind, works at its usual pace", async (credential, behindMs) => {
    const world = new World({ credential, lifeMs: 10 * MINUTE });
    world.plugin.usesDeviceClock = true;
    world.device.clock.skewMs = -behindMs;
    world.device.boot();
    await world.until("Ready", () => world.isReady, 5 * SECOND);
    await world.run(HOUR);
    expect([refused(world), world.seen.lostReady]).toEqual([[], []]);
    expect(world.seen.pluginRuns.length).toBeWithin(8, 14);
  });

  test("runs once after a 401, and the request is replayed", async () => {
    const world = await start();
    world.authority.revoke(USER);
    await world.run(MINUTE);
    expect(world.seen.pluginRuns).toHaveLength(1);
    expect(refused(world)).toHaveLength(1);
    expect(world.longestGapMs).toBeLessThan(12 * SECOND);
    expect(world.status.heartbeat.failures).toBe(0);
  });

  test("whose every credential is rejected is run less and less often", async () => {
    const world = await start();
    world.server.inject(() => ({ status: 401 }));
    await world.run(HOUR);
    expect(world.seen.pluginRuns.length).toBeWithin(5, 40);
    expect(world.seen.dials.length).toBeLessThan(400);
  });

  test("runs again before anything is sent after a suspend that outlasts the credential", async () => {
    const world = await start();
    await world.untilRenewal();
    await world.run(SECOND);
    world.device.suspend(HOUR);
    await world.run(HOUR);
    await world.until("Ready", () => world.isReady, 5 * SECOND);
    expect(refused(world)).toEqual([]);
  });

  test("whose credential runs out while a dial is under way does not have it sent", async () => {
    for (let leadMs = 500; leadMs <= 9 * SECOND; leadMs += 500) {
      const world = await start({ lifeMs: 2 * MINUTE, roundTripMs: 400, seed: leadMs });
      world.plugin.fault = "fails";
      await world.run(world.plugin.latest.expiresMs - world.time.dateMs - leadMs - 10 * SECOND);
      world.wire.killFlows();
      await world.run(MINUTE);
      expect(refused(world)).toEqual([]);
    }
  });
});

describe("renewal by CSR", () => {
  test("falls at 40 to 50% of the lifetime, spread out, each time with a fresh key", async () => {
    const world = await World.ready({ lifeMs: 20 * MINUTE });
    await world.run(4 * HOUR);
    const { requests } = world.signer;
    const shares = requests.slice(1).map(({ atMs }, at) => (atMs - requests[at].atMs) / (20 * MINUTE));
    expect(Math.min(...shares)).toBeWithin(0.398, 0.43);
    expect(Math.max(...shares)).toBeWithin(0.47, 0.502);
    expect(new Set(requests.map(({ name }) => name)).size).toBe(requests.length);
    expect(storeFiles(world)).toHaveLength(3);
  });

  test.each([1, 2, 5, 10])("does not loop on backdated certificates that last %d min", async (minutes) => {
    const world = await World.ready({ lifeMs: minutes * MINUTE });
    await world.run(20 * minutes * MINUTE);
    expect(world.signer.requests.length).toBeWithin(38, 55);
    expect(refused(world)).toEqual([]);
  });

  test("is not missed by sleeping through its moment", async () => {
    const world = await World.ready({ lifeMs: 10 * DAY });
    world.device.suspend(6 * HOUR + 5 * DAY);
    await world.run(6 * HOUR + 5 * DAY);
    await untilRotated(world, 10 * SECOND);
  });

  const due = async (policy) => {
    const world = await World.ready({ lifeMs: 10 * DAY, ageMs: 3.9 * DAY });
    world.signer.policy = policy;
    world.device.cutPower();
    await world.run(1.2 * DAY);
    world.device.boot();
    await world.until("Ready", () => world.isReady, 5 * SECOND);
    world.observe();
    return world;
  };

  test("waits on one pending request through dead flows and power cuts, and says how to approve it", async () => {
    const world = await due("ignore");
    for (let round = 0; round < 5; round++) {
      await world.run(10 * MINUTE);
      world.wire.killFlows();
      await world.run(MINUTE);
      world.device.cutPower();
      world.device.boot();
    }
    await world.run(MINUTE);
    expect(world.signer.requests).toHaveLength(1);
    expect(world.status.problems[0].remedy).toContain(`kubectl certificate approve ${world.signer.requests[0].name}`);
    world.signer.approveAll();
    await untilRotated(world, SECOND);
  });

  test("makes one request though the replies to it are cut", async () => {
    const world = new World({ lifeMs: DAY, ageMs: 0.6 * DAY });
    let cuts = 3;
    world.server.inject(({ path }) => path.startsWith(CSRS) && cuts-- > 0 && "cut");
    world.device.boot();
    await untilRotated(world, MINUTE);
    expect(cuts).toBeLessThan(0);
    expect(world.signer.requests).toHaveLength(1);
  });

  test.each(["deny", "fail", "delete"])(
    "asks less and less often of a signer whose answer is to %s, and keeps the Node Ready",
    async (policy) => {
      const world = await due(policy);
      await world.run(6 * HOUR);
      expect(world.signer.requests.length).toBeWithin(8, 22);
      expect(world.server.objects.under(CSRS).length).toBeLessThanOrEqual(3);
      expect(world.problems).toContain("csr-denied");
      expect(world.seen.lostReady).toEqual([]);
      world.signer.approveAll();
      await untilRotated(world, HOUR);
    },
  );

  test("still tries before the end of a short certificate after a run of denials", async () => {
    for (let seed = 1; seed <= 8; seed++) {
      const world = await World.ready({ lifeMs: HOUR, ageMs: 20 * MINUTE, seed });
      world.signer.policy = "deny";
      await world.run(stored(world).expiresMs - world.time.dateMs - 3 * MINUTE);
      world.signer.approveAll();
      await untilRotated(world, 3 * MINUTE);
      expect(world.signer.requests.length).toBeLessThan(20);
    }
  });

  test("asks a handful of times, not in a loop, when the CA's own end caps every certificate", async () => {
    const world = await World.ready({ lifeMs: HOUR });
    const endMs = stored(world).expiresMs;
    world.time.every(SECOND, () => Object.assign(world.signer, { lifeMs: endMs - world.time.dateMs }));
    await world.run(2 * HOUR);
    expect(world.signer.requests.length).toBeWithin(3, 25);
  });

  test("goes ahead on a full disk, and stores the certificate once there is room", async () => {
    const world = await World.ready({ lifeMs: HOUR });
    const before = stored(world);
    world.disk.full = true;
    await world.run(2 * HOUR);
    expect(world.seen.lostReady).toEqual([]);
    expect(world.problems).toContain("state-unwritable");
    expect(world.signer.requests.length).toBeWithin(3, 6);
    expect(stored(world)).toBe(before);
    world.disk.full = false;
    await world.until("stored", () => stored(world).expiresMs > world.time.dateMs, MINUTE);
    await world.until("clear", () => world.problems.length === 0, MINUTE);
  });

  test("leaves no problem behind if the certificate that could not be stored is then put aside", async () => {
    const world = await World.ready({ lifeMs: DAY });
    world.disk.full = true;
    await untilRotated(world, DAY);
    const relent = world.server.inject(({ user }) => user === USER && { status: 401 });
    await world.run(28 * SECOND);
    world.disk.full = false;
    relent();
    await world.until("clear", () => !world.problems.includes("state-unwritable"), 2 * MINUTE);
  });

  test("leaves no problem behind if it is called off after its key could not be stored", async () => {
    const world = await World.ready({ lifeMs: HOUR });
    world.signer.policy = "ignore";
    world.disk.full = true;
    await world.until("a failed write", () => world.problems.includes("state-unwritable"), HOUR);
    world.disk.full = false;
    world.storePair(HOUR);
    await world.until("clear", () => world.problems.length === 0, 2 * MINUTE);
    expect(world.status.credential.rotations).toBe(1);
  });
});

describe("getting back in", () => {
  test("a device with only a bootstrap token joins, and needs it no more", async () => {
    const world = await World.ready({ credential: "none", bootstrap: true });
    world.device.cutPower();
    world.disk.put("/etc/bootstrap.conf", undefined);
    world.device.boot();
    await world.untilRenewal(SECOND);
    expect(world.signer.requests).toHaveLength(1);
  });

  test("a certificate that expired while the device was off is replaced by way of the bootstrap token", async () => {
    const world = new World({ lifeMs: DAY, ageMs: 2 * DAY, bootstrap: true });
    world.device.boot();
    await world.until("Ready", () => world.isReady, 10 * SECOND);
    expect(refused(world)).toEqual([]);
    expect(world.signer.requests).toMatchObject([{ user: "system:bootstrap:abcdef" }]);
  });

  test("a server that rejects every certificate its signer issues is not sent a pile of requests", async () => {
    const world = await World.ready({ bootstrap: true });
    const relent = world.server.inject(({ user }) => user === USER && { status: 401 });
    await world.run(3 * HOUR);
    expect(world.problems).toContain("credential-rejected");
    expect(world.signer.requests.length).toBeWithin(1, 6);
    expect(world.seen.dials.length).toBeLessThan(3 * 200);
    expect(world.seen.log.length).toBeLessThan(3 * 40);
    relent();
    await world.until("Ready", () => world.isReady, 70 * SECOND);
  });

  test.each(["h2", "http/1.1"])(
    "on %s, a server that rejects every third request does not make two certificates take turns",
    async (protocol) => {
      const world = await World.ready({ protocol, lifeMs: DAY, ageMs: 0.6 * DAY });
      await untilRotated(world, MINUTE);
      await world.run(MINUTE);
      let requests = 0;
      world.server.inject(() => ++requests % 3 === 0 && { status: 401 });
      const seen = world.observe();
      await world.run(30 * MINUTE);
      expect(world.status.credential.rotations).toBeWithin(2, 60);
      expect(seen.dials.length / 30).toBeLessThan(35);
    },
  );

  test("the renewal that ends a spell of 401s is not followed by a second at once", async () => {
    const world = await World.ready();
    const relent = world.server.inject(() => ({ status: 401 }));
    await world.until("rejected", () => world.problems.includes("credential-rejected"), MINUTE);
    relent();
    const before = world.status.heartbeat.renewals;
    await world.untilRenewal();
    await world.run(5 * SECOND);
    expect(world.status.heartbeat.renewals).toBe(before + 1);
  });

  test("a revoked certificate is replaced by way of the bootstrap token, without losing Ready", async () => {
    const world = await World.ready({ bootstrap: true });
    world.authority.revoke(USER);
    await world.run(2 * MINUTE);
    expect(world.longestGapMs).toBeLessThan(15 * SECOND);
    expect(world.signer.requests).toHaveLength(1);
    expect(world.problems).toEqual([]);
  });

  test("a certificate that runs out in a long outage is replaced when the link returns", async () => {
    const world = await World.ready({ bootstrap: true, lifeMs: HOUR });
    const heal = world.wire.partition();
    await world.run(3 * HOUR);
    expect(world.seen.dials.length).toBeLessThan(3 * 600);
    heal();
    await world.until("Ready", () => world.isReady, 90 * SECOND);
    expect(refused(world)).toEqual([]);
    expect(world.signer.requests).toHaveLength(1);
  });

  test("a device that cannot bootstrap says why, and not that it lacks a certificate", async () => {
    const world = new World({ credential: "none", bootstrap: true });
    world.wire.partition();
    world.device.boot();
    await world.run(MINUTE);
    expect(world.problems).toEqual(["connection-timeout"]);
  });

  test.each([401, 403])(
    "a new server that says %d at first is tried again, though the old one is gone",
    async (status) => {
      const world = await World.ready();
      world.wire.silence(HOST);
      const relent = world.server.inject(() => ({ status }));
      const text = textIn(world.disk.live, `${ROOT}/kubeconfig`);
      world.disk.put(`${ROOT}/kubeconfig`, text.replace(HOST, "moved.test:6443"));
      await world.until("refused", () => world.seen.log.some((line) => line.includes("failed its test")), MINUTE);
      relent();
      await world.untilRenewal(2 * MINUTE);
    },
  );

  test("a kubeconfig that is deleted is warned of, and what it held stays in use", async () => {
    const world = await World.ready();
    const text = textIn(world.disk.live, `${ROOT}/kubeconfig`);
    world.disk.put(`${ROOT}/kubeconfig`, undefined);
    await world.run(MINUTE);
    expect([world.problems, world.status.ready]).toEqual([["kubeconfig-missing"], true]);
    world.disk.put(`${ROOT}/kubeconfig`, text);
    await world.until("clear", () => world.problems.length === 0, 11 * SECOND);
  });

  test.each([
    ["401", (world) => world.server.inject(() => ({ status: 401 }))],
    ["403", (world) => world.server.inject(() => ({ status: 403 }))],
    [
      "synchronised clock that is decades ahead",
      ({ device, wire }) => {
        device.clock.synchronised = true;
        device.clock.skewMs = 20_000 * DAY;
        wire.resetFlows();
        return () => Object.assign(device.clock, { skewMs: 0 });
      },
    ],
  ])("on a metered link, a lasting %s costs few handshakes, and its end is noticed", async (_, inflict) => {
    const world = await World.ready({ flags: ["--metered"] });
    const heal = inflict(world);
    await world.run(HOUR);
    world.observe();
    await world.run(HOUR);
    expect(world.seen.dials.length).toBeLessThan(22);
    heal();
    await world.untilRenewal(11 * MINUTE);
  });

  test("with no way back in it keeps running, says so, and notices a new certificate", async () => {
    const world = new World({ lifeMs: DAY, ageMs: 2 * DAY });
    world.device.boot();
    await world.run(2 * HOUR);
    expect(world.status).toMatchObject({ healthy: true, problems: [{ code: "credential-expired" }] });
    expect(world.seen.dials.length).toBeLessThan(5);
    world.storePair(DAY);
    await world.until("Ready", () => world.isReady, 11 * SECOND);
  });

  test.each([
    ["damaged", "-----BEGIN CERTIFICATE-----\nMIIB"],
    ["missing", undefined],
  ])("a %s current certificate falls back to the previous one, and is replaced", async (_, content) => {
    const world = await World.ready({ lifeMs: HOUR, ageMs: 20 * MINUTE });
    await untilRotated(world, 15 * MINUTE);
    await world.run(SECOND);
    world.device.cutPower();
    world.disk.put(`${PKI}/${world.disk.live.get(CURRENT).target}`, content);
    world.device.boot();
    await world.untilRenewal(SECOND);
    await world.until("mended", () => stored(world) !== undefined && world.problems.length === 0, 15 * SECOND);
  });
});

describe.each([
  ["a renewal", { lifeMs: DAY, ageMs: 0.6 * DAY }],
  ["a first join", { lifeMs: DAY, credential: "none", bootstrap: true }],
])("the store, interrupted at every step of %s", (_, options) => {
  async function interruptEach(interrupt) {
    const whole = new World(options);
    let steps = 0;
    whole.disk.writing.subscribe(() => steps++);
    whole.device.boot();
    await whole.run(MINUTE);
    expect(steps).toBeGreaterThan(15);

    for (let step = 1; step <= steps; step++) {
      for (let seed = 1; seed <= 2; seed++) {
        const world = new World({ ...options, seed: 10 * step + seed });
        let left = step;
        world.disk.writing.subscribe(() => --left === 0 && interrupt(world));
        world.disk.written.subscribe(() => {
          const safe = [...world.disk.worstImages()].every((image) => storedUntilMs(world, image) > world.time.dateMs);
          if (!safe && !options.bootstrap) world.fail(`no usable pair after step ${step}`);
        });
        world.device.boot();
        await world.run(MINUTE);
        expect({ step, left: left <= 0, ready: world.status.ready, problems: world.problems }).toEqual({
          ...{ step, left: true, ready: true, problems: [] },
        });
        expect(world.signer.requests.length).toBeLessThanOrEqual(2);

        world.device.cutPower();
        expect(stored(world).expiresMs).toBeGreaterThan(world.time.dateMs + 0.9 * DAY);
        expect(storeFiles(world).filter((path) => path.endsWith(".tmp"))).toEqual([]);
        for (const path of storeFiles(world)) expect(world.disk.live.get(path).mode ?? 0o600).toBe(0o600);
        world.device.boot();
        await world.untilRenewal(SECOND);
      }
    }
  }

  test("by a power cut, always holds a usable pair, and ends with the new one and no litter", () =>
    interruptEach((world) => {
      world.device.cutPower();
      world.time.after(SECOND, () => world.device.boot());
    }));

  test("by an error, always holds a usable pair, and ends with the new one and no litter", () =>
    interruptEach(() => {
      throw systemError("EIO");
    }));
});

test("a first bootstrap logs no error", async () => {
  const world = new World({ credential: "none", bootstrap: true });
  world.device.boot();
  await world.until("Ready", () => world.isReady, 2 * MINUTE);
  expect(world.seen.log.filter((line) => line.startsWith("<3>"))).toEqual([]);
});
