import { describe, expect, test } from "bun:test";
import { formatMicroTime } from "../../../src/values/time.ts";
import { condition, leasePath, nodePath } from "../../support/api.ts";
import { DAY, HOUR, MINUTE, SECOND } from "../world/time.ts";
import { CURRENT, NAME, World } from "../world/world.ts";

const isList = ({ path }) => path.startsWith("/api/v1/nodes?") && !path.includes("watch=");
const isWatch = ({ kind }) => kind === "watch";
const cordon = (world, unschedulable = true) => world.server.objects.patch(nodePath(NAME), { spec: { unschedulable } });
const deleteNode = (world) => [nodePath(NAME), leasePath(NAME)].map((path) => world.server.objects.delete(path));

test("the agent collects garbage after loading its settings and after its workloads", async () => {
  expect((await World.ready()).device.collections).toBe(2);
});

test("the Node's version follows a running server's upgrade, as far as limpet's range goes", async () => {
  const world = await World.ready();
  const reported = () => world.server.objects.get(nodePath(NAME)).status.nodeInfo.kubeletVersion;
  for (const [server, own, problems] of [
    ["v1.36.2-eks-1", "v1.36.0", []],
    ["v1.41.0", "v1.37.0", ["version-skew"]],
  ]) {
    world.server.version = server;
    world.wire.resetFlows();
    await world.run(11 * MINUTE);
    expect([reported().split("+")[0], world.problems]).toEqual([own, problems]);
  }
});

describe("the clock", () => {
  test.each([-20 * DAY, -HOUR, -MINUTE, -4 * SECOND, 4 * SECOND, MINUTE, HOUR, 500 * DAY])(
    "a step of %d ms, and the step back, cost neither Ready nor a heartbeat",
    async (stepMs) => {
      const world = await World.ready();
      for (const skewMs of [stepMs, 0]) {
        world.device.clock.skewMs = skewMs;
        await world.run(3 * MINUTE);
        expect(world.status.ready).toBe(true);
      }
      expect(world.seen.lostReady).toEqual([]);
      expect(world.longestGapMs).toBeLessThan(11 * SECOND);
      expect(world.problems).toEqual([]);
    },
  );

  test("a Lease that was last renewed in the future does not cost Ready", async () => {
    const world = await World.ready();
    world.device.cutPower();
    world.server.objects.patch(leasePath(NAME), { spec: { renewTime: formatMicroTime(world.time.dateMs + HOUR) } });
    await world.run(10 * SECOND);
    world.device.boot();
    await world.run(4 * MINUTE);
    expect(world.seen.lostReady).toEqual([]);
  });

  describe.each(["joined", "plugin token", "plugin certificate"])("with a %s credential", (credential) => {
    test.each([
      // A stored certificate proves a later date than 1970, so that clock is not believed.
      ...(credential === "joined" ? [] : [["in 1970", (world) => -world.time.dateMs]]),
      ["ten years ahead", () => 3650 * DAY],
    ])(
      "a device whose time service sets it %s says so, sends nothing unverified, and recovers when it is set",
      async (_, skew) => {
        const world = new World({ credential, bootstrap: true, lifeMs: DAY });
        const stored = world.disk.live.get(CURRENT);
        world.device.boot(skew(world));
        world.device.clock.synchronised = true;
        await world.run(HOUR);
        expect(world.problems[0]).toBe("clock-wrong");
        expect(world.seen.requests.filter(({ user, path }) => user || path !== "/livez")).toEqual([]);
        expect(world.seen.dials.length).toBeLessThan(400);
        expect(world.seen.log.length).toBeLessThan(30);
        world.device.clock.skewMs = 0;
        await world.until("Ready", () => world.isReady, 5 * SECOND);
        await world.run(MINUTE);
        expect(world.problems).toEqual([]);
        expect(world.disk.live.get(CURRENT)).toBe(stored);
        expect(world.signer.requests).toEqual([]);
      },
    );

    test("a clock that is past the credential's end, and within the server's, does not keep the Node out", async () => {
      const world = new World({ credential, lifeMs: DAY });
      world.device.boot(30 * DAY);
      await world.until("Ready", () => world.isReady, 15 * SECOND);
      await world.run(10 * MINUTE);
      expect(world.seen.lostReady).toEqual([]);
      expect(world.signer.requests).toEqual([]);
      expect(world.seen.pluginRuns.length).toBeLessThan(4);
    });
  });

  test.each([
    ["survived", () => {}, 2.5],
    ["died", (world) => world.wire.killFlows(), 5],
  ])(
    "after a suspend that the connection %s, the Lease is renewed and Ready restored at once",
    async (_, meanwhile, seconds) => {
      const world = await World.ready();
      await world.untilRenewal();
      await world.run(SECOND);
      world.device.suspend(HOUR);
      meanwhile(world);
      await world.run(HOUR - 1);
      expect(world.isReady).toBe(false);
      await world.untilRenewal(seconds * SECOND);
      await world.until("Ready", () => world.isReady, SECOND);
    },
  );
});

describe("the Node", () => {
  test("is registered once the server appears, however long that takes", async () => {
    const world = new World();
    const start = world.server.stop();
    world.device.boot();
    await world.run(HOUR);
    expect(world.seen.log.length).toBeLessThan(10);
    start();
    await world.until("Ready", () => world.isReady, 10 * SECOND);
  });

  test("is Ready again within a second of being marked Unknown", async () => {
    const world = await World.ready();
    world.server.objects.patch(nodePath(NAME), { status: { conditions: [{ type: "Ready", status: "Unknown" }] } });
    await world.until("Ready", () => world.isReady, SECOND);
    expect(condition(world.node, "Ready").reason).toBe("KubeletReady");
  });

  test("keeps an administrator's labels, taints and cordon through a reboot", async () => {
    const world = await World.ready({ flags: ["--node-labels=site=lab"] });
    const theirs = { metadata: { labels: { site: "roof" } }, spec: { taints: [], unschedulable: true } };
    world.server.objects.patch(nodePath(NAME), theirs);
    world.device.cutPower();
    world.device.boot();
    await world.run(MINUTE);
    expect(world.node).toMatchObject(theirs);
    expect(world.node.status.nodeInfo.bootID).toBe("boot-2");
  });

  test("comes back cordoned if it is deleted while the device is off", async () => {
    const world = await World.ready();
    cordon(world);
    await world.run(SECOND);
    world.device.cutPower();
    deleteNode(world);
    world.device.boot();
    await world.until("Ready", () => world.isReady, 2 * SECOND);
    expect(world.node.spec.unschedulable).toBe(true);
  });

  test("comes back cordoned even if the disk was full when it was cordoned", async () => {
    const world = await World.ready();
    world.disk.full = true;
    cordon(world);
    await world.run(MINUTE);
    world.disk.full = false;
    await world.run(10 * MINUTE);
    world.device.cutPower();
    deleteNode(world);
    world.device.boot();
    await world.until("Ready", () => world.isReady, 2 * SECOND);
    expect(world.node.spec.unschedulable).toBe(true);
  });

  test("is registered again at once when it is deleted, with a Lease that the new one owns", async () => {
    const world = await World.ready();
    deleteNode(world);
    await world.until("Ready", () => world.isReady, SECOND);
    expect(world.lease.metadata.ownerReferences[0].uid).toBe(world.node.metadata.uid);
  });

  test("is not taken for deleted on a balancer's 404", async () => {
    const world = await World.ready();
    world.server.inject(() => ({ status: 404, fromBalancer: true }));
    await world.run(2 * MINUTE);
    expect(world.status.node.registered).toBe(true);
    expect(world.seen.requests.filter(({ method, path }) => method === "POST" && !path.endsWith("events"))).toEqual([]);
  });

  test("whose Lease another device renews is reported, until that one stops", async () => {
    const world = await World.ready();
    const stopTwin = world.time.every(10 * SECOND, () =>
      world.server.objects.patch(leasePath(NAME), { spec: { renewTime: formatMicroTime(world.time.dateMs) } }),
    );
    await world.until("reported", () => world.problems.includes("node-name-in-use"), 40 * SECOND);
    stopTwin();
    await world.until("cleared", () => world.problems.length === 0, MINUTE);
  });
});

describe("the view of the Node", () => {
  test("is not emptied by a stale list", async () => {
    const world = new World();
    let stale = 1;
    world.server.inject(
      (request) => isList(request) && stale-- > 0 && { json: { metadata: { resourceVersion: "50" }, items: [] } },
    );
    world.device.boot();
    await world.until("registered", () => world.device.agent && world.status.node.registered, SECOND);
    expect(await world.time.run(MINUTE, () => !world.status.node.registered)).toBe(false);
    expect(stale).toBeLessThanOrEqual(0);
    expect(world.seen.requests.filter(({ method, path }) => `${method} ${path}` === "POST /api/v1/nodes")).toHaveLength(
      1,
    );
  });

  test("is listed again after a 410, and shows what it missed", async () => {
    const world = await World.ready();
    world.wire.killFlows();
    cordon(world);
    world.server.objects.compact();
    await world.until("seen", () => world.status.node.cordoned && world.isWatching(), 15 * SECOND);
    expect(world.seen.requests.filter(isList)).toHaveLength(1);
  });

  test("resumes from a bookmark, with no list, when its last event is long forgotten", async () => {
    const world = await World.ready({ flags: ["--metered"] });
    world.server.objects.compact();
    await world.run(2 * MINUTE);
    world.wire.resetFlows();
    await world.until("watching", () => world.isWatching(), 5 * SECOND);
    expect(world.seen.requests.filter(isList)).toEqual([]);
  });

  test("resumes with no list each time the server ends a watch", async () => {
    const world = await World.ready();
    await world.run(3 * HOUR);
    expect(
      world.seen.requests.filter((request) => isWatch(request) && request.path.includes("/nodes")).length,
    ).toBeWithin(2, 7);
    expect(world.seen.requests.filter(isList)).toEqual([]);
  });

  test.each([
    ["end at once", "empty"],
    ["are cut in the middle of an event", "cut"],
    ["all get 410", { json: { type: "ERROR", object: { code: 410 } } }],
    ["hold junk", { json: "junk" }],
  ])("backs off from watches that %s, and stays up to date by lists", async (_, fault) => {
    const world = await World.ready();
    const mend = world.server.inject((request) => isWatch(request) && fault);
    world.wire.resetFlows();
    await world.run(5 * MINUTE);
    world.observe();
    await world.run(5 * MINUTE);
    expect(world.seen.requests.filter(isWatch).length).toBeWithin(5, 80);
    expect(world.status.node.registered).toBe(true);
    if (fault !== "cut") {
      cordon(world);
      await world.until("seen", () => world.status.node.cordoned, 35 * SECOND);
    }
    mend();
    await world.until("watching", () => world.isWatching(), 35 * SECOND);
    expect(world.seen.lostReady).toEqual([]);
  });
});

test("a watch on the Node that the server keeps failing is a problem while it lasts", async () => {
  const world = await World.ready();
  const mend = world.server.inject(({ path }) => path.startsWith("/api/v1/nodes?watch") && { status: 500 });
  world.wire.resetFlows();
  await world.run(5 * MINUTE);
  expect(world.problems).toEqual(["server-error"]);
  mend();
  await world.until("free of problems", () => world.problems.length === 0, MINUTE);
});

test("a loop that is stuck fails liveness, and the heartbeat goes on", async () => {
  const world = await World.ready();
  world.device.mountHung = true;
  await world.until("unhealthy", () => !world.status.healthy, 45 * SECOND);
  expect(world.device.agent.health.liveness()).toContainEqual({
    name: "syncloop",
    failure: expect.stringContaining("the status loop is stuck"),
  });
  expect(world.problems).toContain("loop-stuck");
  expect(world.longestGapMs).toBeLessThan(11 * SECOND);
});
