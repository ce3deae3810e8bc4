import { afterEach, describe, expect, mock, spyOn, test } from "bun:test";
import { ResourceVersionTracker } from "../../../src/kube/resource-versions.ts";
import { TransferDeadline } from "../../../src/kube/transfer-deadline.ts";
import { Session } from "../../../src/transport/session.ts";
import { condition, leasePath, nodePath } from "../../support/api.ts";
import { PODS, PodWorld } from "../pods/pod-world.ts";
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

describe("after a restore of etcd", () => {
  async function restored(before, whileOff = () => {}, options = {}) {
    const pods = await PodWorld.ready(options);
    const { server } = pods.world;
    await pods.run("kept");
    await pods.world.untilRenewal();
    const restore = server.objects.snapshot();
    await before(pods);
    const start = server.stop();
    restore();
    whileOff(pods);
    await pods.world.run(30 * SECOND);
    start();
    return pods;
  }
  const churn = ({ world }, count) => {
    for (let at = 0; at < count; at++) world.server.objects.put(`${CONFIG_MAPS}/churn`, { metadata: {}, data: { at } });
  };

  test.each([[[]], [["--metered"]]])(
    "a pod that it undid is stopped, a new one runs, and the rest is left alone, with %j",
    async (flags) => {
      const history = async (pods) => {
        churn(pods, 5000);
        await pods.run("undone");
        await pods.world.run(5 * MINUTE);
      };
      const pods = await restored(history, undefined, { flags });
      pods.create("new");
      await pods.world.until("settled", () => pods.isReady("new") && pods.isSettled, MINUTE);
      expect(pods.starts.get("kept")).toHaveLength(1);
    },
  );

  test("that is noticed though the copy is only seconds old", async () => {
    const pods = await restored(async (pods) => {
      const { resourceVersion } = pods.world.lease.metadata;
      churn(pods, 5000);
      await pods.run("undone");
      expect(pods.world.server.objects.get(leasePath(NAME)).metadata.resourceVersion).toBe(resourceVersion);
    });
    pods.create("new");
    await pods.world.until("settled", () => pods.isReady("new") && pods.isSettled, MINUTE);
  });

  test("a break with no restore costs no list", async () => {
    const pods = await PodWorld.ready();
    await pods.run("kept");
    const { requests } = pods.world.observe();
    pods.world.wire.resetFlows();
    await pods.world.run(5 * MINUTE);
    expect(requests.filter(({ path, kind }) => kind === "call" && /\/(pods|nodes)\?/.test(path))).toEqual([]);
  });
});

describe("an unchanged ConfigMap is not downloaded again", () => {
  const SIZE = 500_000;
  const fromEnvironment = {
    containers: [{ name: "main", image: "app:1", envFrom: [{ configMapRef: { name: "large" } }] }],
  };

  test.each([
    ["when its watch expires", async ({ world }) => [world.server.objects.compact(), await world.run(61 * MINUTE)]],
    [
      "for a pod that takes the place of another",
      async (pods) => [pods.delete("reader"), await pods.world.run(MINUTE), await pods.run("next", mounting("large"))],
    ],
    ["for another pod's environment", (pods) => pods.run("other", fromEnvironment)],
    ["after a power cut", async ({ world }) => [world.device.cutPower(), world.device.boot(), await world.run(MINUTE)]],
  ])("%s", async (_, happen) => {
    const pods = await PodWorld.ready();
    putConfigMap(pods, "large", "x".repeat(SIZE));
    await pods.run("reader", mounting("large"));
    await pods.world.run(10 * SECOND);
    const downloads = () =>
      pods.world.seen.requests.filter(({ headers }) => headers.accept.endsWith("protobuf")).length;
    expect(downloads()).toBe(1);
    await happen(pods);
    expect(downloads()).toBe(1);
  });

  test("and of the versions that an outage missed, only the last is", async () => {
    const pods = await PodWorld.ready();
    const { world } = pods;
    putConfigMap(pods, "large", "x".repeat(SIZE));
    await pods.run("reader", mounting("large"));
    world.wire.killFlows();
    const before = spentBytes(world);
    for (const letter of "abcdefgh") putConfigMap(pods, "large", letter.repeat(SIZE));
    await world.run(MINUTE);
    expect(isMounted(pods, "h".repeat(SIZE))).toBe(true);
    expect(spentBytes(world) - before).toBeLessThan(1.3 * SIZE);
  });
});

describe("with --metered", () => {
  test("a flapping pod is reported not ready at once, and ready only once that has held", async () => {
    const pods = PodWorld.off({ flags: ["--metered"] });
    const { world, runtime } = pods;
    let exitCode = 0;
    const client = runtime.client.bind(runtime);
    runtime.client = (...args) => {
      const model = client(...args);
      const output = { stdout: Buffer.alloc(0), stderr: Buffer.alloc(0) };
      return {
        ...model,
        call: async (method, ...rest) =>
          method === "ExecSync" ? { ...output, exitCode } : model.call(method, ...rest),
      };
    };
    world.device.boot();
    const readinessProbe = { exec: { command: ["probe"] }, periodSeconds: 2, failureThreshold: 1 };
    await pods.run("flapper", { containers: [{ name: "main", image: "app:1", readinessProbe }] });
    const isReady = () => condition(pods.pod("flapper"), "Ready").status === "True";
    exitCode = 1;
    await world.until("not ready", () => !isReady(), 2.5 * SECOND);
    const { requests } = world.observe();
    const stop = world.time.every(10 * SECOND, () => (exitCode = 1 - exitCode));
    await world.run(10 * MINUTE);
    expect(requests.filter(({ path }) => path.startsWith(`${PODS}/flapper`))).toEqual([]);
    stop();
    exitCode = 0;
    expect(await world.until("ready", isReady, 35 * SECOND)).toBeGreaterThan(20 * SECOND);
  });

  test("a pod's life costs one Event and two writes of its status, and no write comes back", async () => {
    const pods = await PodWorld.ready({ flags: ["--metered"] });
    const { requests } = pods.world.observe();
    await pods.run("brief");
    pods.delete("brief");
    await pods.world.until("gone", () => !pods.pod("brief"), MINUTE);
    const sent = (end) => requests.filter(({ path }) => path.endsWith(end));
    expect(sent("/events").map(({ body }) => JSON.parse(body).reason)).toEqual(["Started"]);
    expect(sent("/brief/status")).toHaveLength(2);
    // When it is made, and when it is marked for deletion.
    expect(requests.filter(({ path }) => path.includes("metadata.name%3Dbrief"))).toHaveLength(2);
  });

  test("a slow read of a pod does not undo the agent's own write, which would have every later one refused", async () => {
    const pods = await PodWorld.ready({ flags: ["--metered"] });
    const { world, runtime } = pods;
    await pods.run("web");
    const namesake = "/api/v1/namespaces/other/pods/web";
    const metadata = { name: "web", namespace: "other", annotations: { large: "x".repeat(100_000) } };
    world.wire.bytesPerSecond = 4000;
    world.server.objects.put(namesake, { ...pods.pod("web"), metadata, status: { phase: "Succeeded" } });
    await world.run(2 * SECOND);
    for (const restarts of [1, 2]) {
      runtime.exit(runtime.running()[0], 1);
      await world.run(MINUTE);
      expect(pods.pod("web").status.containerStatuses[0].restartCount).toBe(restarts);
    }
  });

  test("a change that someone makes to a pod just before the agent's own write is not missed", async () => {
    const pods = await PodWorld.ready({ flags: ["--metered"] });
    const { world } = pods;
    const disarm = world.server.arrived.subscribe(({ path }) => {
      if (path !== `${PODS}/brief/status`) return;
      disarm();
      pods.delete("brief");
    });
    pods.create("brief");
    await world.until("gone", () => !pods.pod("brief"), MINUTE);
  });
});

describe("the use of data", () => {
  test("is divided among its purposes, and an idle day or one large download is no cause for a warning", async () => {
    const pods = await PodWorld.ready({ flags: ["--metered"] });
    const { world } = pods;
    putConfigMap(pods, "large", "x".repeat(600_000));
    await pods.run("reader", mounting("large"));
    await world.run(HOUR);
    const { sent, received, byPurpose } = world.status.bytes;
    expect(Object.values(byPurpose).reduce((sum, bytes) => sum + bytes)).toBeWithin(
      sent + received - 2000,
      sent + received + 1,
    );
    expect(byPurpose.configMapsAndSecrets).toBeWithin(600_000, 700_000);
    for (const purpose of ["heartbeat", "node", "pods", "events", "handshakes"])
      expect(byPurpose[purpose]).toBeGreaterThan(500);
    await world.run(23 * HOUR);
    expect(world.seen.log.join()).not.toContain("data-use-high");
  });

  test.each([
    ["every 20 s", 20 * SECOND, 5 * MINUTE],
    ["only every 10 minutes", 10 * MINUTE, 80 * MINUTE],
  ])("brings a warning that names a ConfigMap which changes %s, until it stops", async (_, periodMs, withinMs) => {
    const pods = await PodWorld.ready();
    const { world } = pods;
    const change = () => putConfigMap(pods, "large", `${world.time.elapsedMs}`.padEnd(600_000));
    change();
    await pods.run("reader", mounting("large"));
    const stop = world.time.every(periodMs, change);
    await world.until("warned", () => world.problems.includes("data-use-high"), withinMs);
    expect(world.status.problems[0].message).toMatch(/a month would cost [\d.]+ GB.* ConfigMaps and Secrets$/);
    stop();
    await world.until("free of problems", () => world.problems.length === 0, withinMs);
  });
});
