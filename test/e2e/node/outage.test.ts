/** The real node controller judges these, with a grace period short enough to run out within a test. */
import { afterAll, describe, expect, test } from "bun:test";
import { Agent } from "../../support/agent.ts";
import { condition, leasePath, nodePath } from "../../support/api.ts";
import { Cluster } from "../../support/cluster.ts";
import { FAST, untilRenewals, WrongClock } from "../../support/device.ts";
import { Relay } from "../../support/relay.ts";
import { lacksRoot } from "../../support/tools.ts";

const GRACE_SECONDS = 15;
const cluster = await Cluster.start({
  gracePeriod: `${GRACE_SECONDS}s`,
  controllerFlags: ["--node-monitor-period=1s"],
});
afterAll(() => cluster.stop());

const readiness = async ({ name }) => condition(await cluster.api.get(nodePath(name)), "Ready");

describe.concurrent("the node controller", () => {
  test("marks a Node in a black hole Unknown, and finds it Ready again once the path is back", async () => {
    await using relay = await Relay.start(cluster);
    await using agent = await Agent.start(cluster, {
      server: relay.server,
      flags: [...FAST, "--node-status-update-frequency=1h"],
    });
    await agent.untilReady();
    relay.blackHole();
    await agent.until("Unknown", async () => (await readiness(agent)).status === "Unknown");
    await relay.heal();
    await agent.untilReady();
    const { conditions } = (await cluster.api.get(nodePath(agent.name))).status;
    expect(conditions.filter(({ status }) => status === "Unknown")).toEqual([]);
  });

  test("keeps a Node Ready whose Lease was last renewed by a clock far ahead", async () => {
    await using agent = await Agent.start(cluster, { flags: FAST });
    await agent.untilReady();
    const before = await readiness(agent);
    await agent.stop();
    await cluster.api.patch(leasePath(agent.name), { spec: { renewTime: "2099-01-01T00:00:00.000000Z" } });
    await Bun.sleep(2500);
    await agent.start();
    await agent.untilReady();
    await untilRenewals(agent, GRACE_SECONDS + 5);
    expect(await readiness(agent)).toMatchObject({ status: "True", lastTransitionTime: before.lastTransitionTime });
  });

  test.skipIf(lacksRoot("wrong clocks"))("keeps a Node Ready whose clock steps back", async () => {
    const clock = await WrongClock.at("+0");
    await using agent = await Agent.start(cluster, { flags: FAST, env: clock.env });
    await agent.untilReady();
    const before = await readiness(agent);
    await clock.set("-1h");
    await untilRenewals(agent, GRACE_SECONDS + 5);
    expect(await readiness(agent)).toMatchObject({ status: "True", lastTransitionTime: before.lastTransitionTime });
  });
});

test("after the API server is killed and started again, the heartbeat and the watch return", async () => {
  await using agent = await Agent.start(cluster, { flags: FAST });
  await agent.untilReady();
  await cluster.stopApiServer();
  await agent.untilProblem("connection-refused");
  await cluster.startApiServer();
  await cluster.api.patch(nodePath(agent.name), { spec: { unschedulable: true } });
  await agent.until("the watch to deliver", async () => (await agent.status()).node.cordoned);
  await agent.untilReady();
  await agent.until("no problem", async () => (await agent.status()).problems.length === 0);
  expect((await agent.status()).connection.openSockets).toBe(1);
});
