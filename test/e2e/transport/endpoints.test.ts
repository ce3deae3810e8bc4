/** Several API servers of one cluster. */
import { describe, expect, test } from "bun:test";
import { Agent, limpet } from "../../support/agent.ts";
import { sharedCluster } from "../../support/cluster.ts";
import { FAST, untilRenewals } from "../../support/device.ts";
import { Relay } from "../../support/relay.ts";

const cluster = await sharedCluster();

describe.concurrent.each([
  { protocol: "h2", terminate: undefined },
  { protocol: "http/1.1", terminate: "http1" },
])("with --api-servers over $protocol", ({ terminate }) => {
  test("the heartbeat leaves a silent endpoint and a dead one, stays where it is, and shows each", async () => {
    await using first = await Relay.start(cluster, { terminate });
    await using second = await Relay.start(cluster, { terminate });
    await using third = await Relay.start(cluster, { terminate });
    const config = { apiServers: [second.server, third.server] };
    await using agent = await Agent.start(cluster, { server: first.server, flags: FAST, config });
    await agent.untilReady();
    await untilRenewals(agent, 3);
    expect([second.totalConnections, third.totalConnections]).toEqual([0, 0]);
    const untilOn = (relay) =>
      agent.until(`a move to ${relay.server}`, async () => {
        const { connected, server } = (await agent.status()).connection;
        return connected && server === relay.server;
      });

    first.blackHole();
    await untilOn(second);
    await second.refuse();
    await untilOn(third);
    await first.heal();
    const dialled = first.totalConnections;
    await untilRenewals(agent, 4);
    expect(first.totalConnections).toBe(dialled);

    const { stdout } = await agent.run(["status"]);
    expect(stdout).toContain(`${first.server}, failed at`);
    expect(stdout).toMatch(new RegExp(`${second.server}, failed at .*connection refused`));
    expect(stdout).toContain(`${third.server}, in use`);
    expect((await agent.get("/metrics")).text).toContain(`{server="${third.server}",state="in-use"} 1`);
  });
});

test("--once shows each endpoint, and passes by another while the kubeconfig's is dead", async () => {
  await using dead = await Relay.start(cluster);
  await dead.refuse();
  const agent = await Agent.prepare(cluster, { server: dead.server, flags: [`--api-servers=${cluster.server}`] });
  const { ok, checks } = JSON.parse((await agent.run(["--once", "--output=json"])).stdout);
  const { status, problem, detail } = checks.find(({ name }) => name === "endpoints");
  expect({ ok, status, code: problem.code }).toEqual({ ok: true, status: "warn", code: "endpoint-down" });
  expect(detail).toMatch(new RegExp(`^${dead.server} fails: .*refused; ${cluster.server} answers in`));
});

test.each(["http://192.0.2.8:6443", "https://user:hunter2@192.0.2.8", "https://"])(
  "--api-servers %s is refused, and not repeated",
  async (url) => {
    const { exitCode, stderr } = await limpet([`--api-servers=${url}`]);
    expect(exitCode).toBe(2);
    expect(stderr).toContain("--api-servers[0]: it is not an API server's URL");
    expect(stderr).not.toContain("hunter2");
  },
);
