import { afterEach, describe, expect, mock, spyOn, test } from "bun:test";
import { ResourceVersionTracker } from "../../../src/kube/resource-versions.ts";
import { TransferDeadline } from "../../../src/kube/transfer-deadline.ts";
import { Session } from "../../../src/transport/session.ts";
import { nodePath } from "../../support/api.ts";
import { PodWorld } from "../pods/pod-world.ts";
import { CONFIG_MAPS, isMounted, mounting, putConfigMap, runTransfers, spentBytes } from "../transfers.ts";
import { HOST } from "../world/network.ts";
import { HOUR, MINUTE, SECOND } from "../world/time.ts";
import { NAME, World } from "../world/world.ts";

const SEEDS = 12;

test("over slow links every transfer ends, and costs little more than its size", async () => {
  for (let seed = 1; seed <= SEEDS; seed++)
    expect((await runTransfers(seed)).longestGapMs).toBeLessThanOrEqual(30 * SECOND);
});

describe("those checks fail on an agent", () => {
  afterEach(() => mock.restore());

  async function firstFailure() {
    for (let seed = 1; seed <= SEEDS; seed++) {
      const failure = await runTransfers(seed).then(
        () => undefined,
        (error) => error.message.split("\n")[0],
      );
      if (failure) return failure;
    }
  }

  test("whose deadlines measure the size of the job", async () => {
    spyOn(TransferDeadline.prototype, "arrived").mockImplementation(() => {});
    expect(await firstFailure()).toContain("not at the end of the transfer");
  });

  test("that closes a replaced connection at once", async () => {
    spyOn(Session.prototype, "retire").mockImplementation(function () {
      this.close();
    });
    expect(await firstFailure()).toMatch(/spent \d+ bytes where/);
  });

  test("that does not notice a restore", async () => {
    spyOn(ResourceVersionTracker.prototype, "rewind").mockImplementation(() => {});
    expect(await firstFailure()).toContain("a restore of etcd");
  });
});

describe.each(["h2", "http/1.1"])("on %s", (protocol) => {
  test.each([
    [600_000, 16_000],
    [300_000, 4000],
  ])("%d bytes at %d a second cost no connection, and the heartbeat keeps its time", async (size, bytesPerSecond) => {
    const pods = await PodWorld.ready({ protocol });
    const { world } = pods;
    Object.assign(world.wire, { bytesPerSecond, roundTripMs: 600 });
    world.observe();
    putConfigMap(pods, "large", "x".repeat(size));
    pods.create("reader", mounting("large"));
    await world.until("Ready", () => pods.isReady("reader"), (1.25 * size * SECOND) / bytesPerSecond + 25 * SECOND);
    expect(world.status.connection.reconnects).toBe(0);
    expect(world.longestGapMs).toBeLessThan(12 * SECOND);
  });

  test("an object that would only just fit in the server's minute outlasts a stall", async () => {
    const pods = await PodWorld.ready({ protocol, roundTripMs: 600 });
    const { world } = pods;
    world.wire.bytesPerSecond = 4000;
    putConfigMap(pods, "large", "x".repeat(235_000));
    const before = spentBytes(world);
    pods.create("reader", mounting("large"));
    await world.run(30 * SECOND);
    world.wire.stall(5 * SECOND);
    await world.until("Ready", () => pods.isReady("reader"), 4 * MINUTE);
    expect(spentBytes(world) - before).toBeLessThan(1.5 * 235_000);
    expect(world.longestGapMs).toBeLessThan(20 * SECOND);
  });

  test("several large ConfigMaps take turns, so that none is cut", async () => {
    const pods = await PodWorld.ready({ protocol, roundTripMs: 600 });
    const { world } = pods;
    world.wire.bytesPerSecond = 16_000;
    const names = ["a", "b", "c"];
    for (const name of names) putConfigMap(pods, name, name.repeat(500_000));
    const before = spentBytes(world);
    pods.create("reader", mounting(...names));
    await world.until("Ready", () => pods.isReady("reader"), 3 * MINUTE);
    expect(spentBytes(world) - before).toBeLessThan(1.2 * 1_500_000);
    expect(world.seen.requests.filter(({ path, kind }) => kind === "call" && path.includes("watch=1"))).toEqual([]);
  });

  test("large ConfigMaps that all fit in the server's minute are each asked for once", async () => {
    const pods = await PodWorld.ready({ protocol, roundTripMs: 600 });
    const { world } = pods;
    world.wire.bytesPerSecond = 16_000;
    const sizes = { a: 250_000, b: 80_000, c: 80_000 };
    for (const [name, size] of Object.entries(sizes)) putConfigMap(pods, name, name.repeat(size));
    const before = spentBytes(world);
    pods.create("reader", mounting(...Object.keys(sizes)));
    await world.until("Ready", () => pods.isReady("reader"), MINUTE);
    const lists = world.seen.requests.filter(({ path, kind }) => kind === "call" && path.startsWith(CONFIG_MAPS));
    expect(lists).toHaveLength(3);
    expect(spentBytes(world) - before).toBeLessThan(1.2 * 410_000);
  });

  test("a list of pods that the server cuts after its minute comes as a watch's events, whole", async () => {
    const pods = PodWorld.off({ protocol, roundTripMs: 600 });
    const { world } = pods;
    world.wire.bytesPerSecond = 4000;
    const names = ["a", "b", "c", "d"];
    for (const name of names) pods.create(name, {}, undefined, { annotations: { large: "x".repeat(100_000) } });
    world.device.boot();
    await world.until("started", () => names.every((name) => pods.starts.has(name)), 5 * MINUTE);
  });

  test("a reply that trickles for ever is given up within the stated bound", async () => {
    const pods = await PodWorld.ready({ protocol });
    const { world } = pods;
    world.server.inject(({ path }) => path.startsWith(CONFIG_MAPS) && { trickleEveryMs: 5 * SECOND });
    pods.create("reader", mounting("large"));
    const asked = () => world.seen.requests.filter(({ path }) => path.startsWith(CONFIG_MAPS)).length;
    await world.run(4.9 * MINUTE);
    expect(asked()).toBe(1);
    await world.until("asked again", () => asked() > 1, MINUTE);
  });

  test("with more ConfigMaps than there are watches, new pods and a cordon are still seen, and so is each change", async () => {
    const pods = await PodWorld.ready({ protocol });
    const { world } = pods;
    const names = Array.from({ length: 80 }, (_, at) => `map${at}`);
    for (const name of names) putConfigMap(pods, name, "old");
    await pods.run("many", mounting(...names));
    for (let round = 0; round < 3; round++) {
      world.wire.resetFlows();
      await world.run(MINUTE);
      await pods.run(`later${round}`);
    }
    world.server.objects.patch(nodePath(NAME), { spec: { unschedulable: true } });
    await world.until("cordoned", () => world.status.node.cordoned, SECOND);
    for (const name of names) putConfigMap(pods, name, "new");
    await world.until("changed", () => !isMounted(pods, "old"), 6 * MINUTE);
  });

  describe("with --api-servers", () => {
    const [second, third] = ["second.test:6443", "third.test:6443"];
    const flags = [`--api-servers=${second},${third}`];
    const states = (world) => world.status.connection.endpoints.map(({ state }) => state);

    test("the others are never dialled while all is well", async () => {
      const world = await World.ready({ protocol, flags, roundTripMs: 200 });
      await world.run(2 * HOUR);
      expect([...world.wire.flows].map(({ host }) => host)).not.toContain(second);
      expect(states(world)).toEqual(["in-use", "standby", "standby"]);
    });

    test.each([
      ["falls silent", (world) => world.wire.silence(HOST), second],
      ["falls silent, and the second too", (world) => [HOST, second].map((host) => world.wire.silence(host)), third],
      ["answers only PING", (world) => world.wire.wedgeFlows(), second],
      ["is killed", (world) => [world.wire.resetFlows(), world.wire.silentHosts.add(HOST)], second],
    ])("when the first %s, the heartbeat moves within 15 s and stays", async (_, fail, expected) => {
      for (let phaseMs = 0; phaseMs <= 10 * SECOND; phaseMs += 1100) {
        const world = await World.ready({ protocol, flags, seed: phaseMs });
        await world.untilRenewal();
        await world.run(phaseMs);
        fail(world);
        await world.run(MINUTE);
        expect(world.longestGapMs).toBeLessThanOrEqual(15 * SECOND);
        world.wire.silentHosts.clear();
        world.wire.resetFlows();
        await world.run(10 * MINUTE);
        expect(world.status.connection.server).toBe(`https://${expected}`);
        expect(states(world)[0]).toBe("failed");
      }
    });
  });
});
