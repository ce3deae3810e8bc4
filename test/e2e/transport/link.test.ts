import { describe, expect, test } from "bun:test";
import { Agent } from "../../support/agent.ts";
import { leasePath, nodePath } from "../../support/api.ts";
import { sharedCluster } from "../../support/cluster.ts";
import { FAST, untilRenewals } from "../../support/device.ts";
import { Relay } from "../../support/relay.ts";

const cluster = await sharedCluster();

async function behind(relay, options = {}) {
  const agent = await Agent.start(cluster, { server: relay.server, flags: FAST, ...options });
  await agent.untilReady();
  await untilRenewals(agent, 2);
  return agent;
}

/** Only a live watch can tell the agent of a cordon. */
async function expectLiveWatch(agent) {
  const unschedulable = !(await agent.status()).node.cordoned;
  await cluster.api.patch(nodePath(agent.name), { spec: { unschedulable } });
  await agent.until("the watch to deliver", async () => (await agent.status()).node.cordoned === unschedulable);
}

const causes = async (agent) => (await agent.status()).connection.reconnectCauses;

describe.concurrent.each([
  { protocol: "h2", terminate: undefined, sockets: 1 },
  { protocol: "http/1.1", terminate: "http1", sockets: 3 },
])("over $protocol", ({ protocol, terminate, sockets }) => {
  test("a silently dead flow is replaced, every time, and every old socket is closed", async () => {
    await using relay = await Relay.start(cluster, { terminate });
    await using agent = await behind(relay);
    expect((await agent.status()).connection.protocol).toBe(protocol);
    for (let round = 1; round <= 3; round++) {
      const before = (await causes(agent)).unresponsive;
      relay.freeze();
      await agent.until("a new connection", async () => (await causes(agent)).unresponsive > before);
      await expectLiveWatch(agent);
      await untilRenewals(agent, 2);
      await agent.until("old sockets to close", () => relay.openConnections <= sockets);
    }
    expect((await agent.status()).heartbeat.failures).toBe(0);
    const posted = async () => (await cluster.api.events(agent.name)).find(({ reason }) => reason === "Reconnected");
    expect((await agent.until("an Event", posted)).message).toContain("stopped answering");
  });

  test("a connection cut again and again is dialled again, and the watch resumes without a new list", async () => {
    await using relay = await Relay.start(cluster, { terminate });
    await using agent = await behind(relay);
    await expectLiveWatch(agent);
    for (let round = 0; round < 2; round++) {
      relay.cut();
      await untilRenewals(agent, 2);
      await expectLiveWatch(agent);
    }
    const nodeLists = (await cluster.audit(agent.name)).filter(
      (e) => e.verb === "list" && e.objectRef.resource === "nodes",
    );
    expect(nodeLists).toHaveLength(1);
  });

  test("in a black hole every socket is given up, the agent stays healthy, and it returns when the path does", async () => {
    await using relay = await Relay.start(cluster, { terminate });
    await using agent = await behind(relay);
    relay.blackHole();
    await agent.until("the connection to be given up", async () => !(await agent.status()).connection.connected);
    await agent.untilProblem("connection-timeout");
    expect((await agent.get("/healthz")).text).toBe("ok");
    expect((await agent.get("/readyz")).status).toBe(500);
    await relay.heal();
    await agent.untilReady();
    await expectLiveWatch(agent);
    await agent.until("dead sockets to close", () => relay.openConnections <= sockets);
    expect((await agent.status()).problems).toEqual([]);
  });

  test("a 5 s stall does not cost the connection", async () => {
    await using relay = await Relay.start(cluster, { terminate });
    await using agent = await behind(relay);
    relay.stall(5000);
    await untilRenewals(agent, 4);
    const { connection, heartbeat } = await agent.status();
    expect([connection.reconnects, heartbeat.failures]).toEqual([0, 0]);
  });

  test("at a 2 s round trip the Node becomes Ready on one connection, and survives a dead flow", async () => {
    await using relay = await Relay.start(cluster, { terminate, roundTripMs: 2000 });
    await using agent = await behind(relay);
    expect((await agent.status()).connection.reconnects).toBe(0);
    relay.freeze();
    await agent.until("a new connection", async () => (await causes(agent)).unresponsive === 1);
    expect(await cluster.api.isReady(agent.name)).toBe(true);
  });
});

describe.concurrent("behind a balancer", () => {
  test("a wedged server is left although PING is answered", async () => {
    await using relay = await Relay.start(cluster, { terminate: "http2" });
    await using agent = await behind(relay);
    relay.balancer.wedge();
    await agent.until("a new connection", async () => (await causes(agent))["renewals-failing"] === 1);
    expect((await agent.status()).heartbeat.failures).toBe(2);
    await expectLiveWatch(agent);
    expect(relay.totalConnections).toBe(2);
  });

  test("a connection that only gets 503 is replaced by one that works", async () => {
    await using relay = await Relay.start(cluster, { terminate: "http2" });
    await using agent = await behind(relay);
    relay.balancer.intercept = ({ connection }) => (connection === 1 ? { status: 503, body: "<html>" } : undefined);
    await agent.until("a new connection", async () => (await causes(agent))["renewals-failing"] === 1);
    await agent.until("one connection", () => relay.openConnections === 1);
    await agent.untilReady();
  });

  test("a 429 is waited out for as long as Retry-After says, on the same connection", async () => {
    await using relay = await Relay.start(cluster, { terminate: "http2" });
    await using agent = await behind(relay);
    const throttled = [];
    relay.balancer.intercept = ({ path, time }) => {
      if (path !== leasePath(agent.name) || throttled.push(time) > 3) return undefined;
      return { status: 429, headers: { "retry-after": "3" } };
    };
    await agent.untilProblem("server-throttling");
    await agent.until("the renewal after the throttling", () => throttled.length > 3);
    for (const at of [1, 2, 3]) expect(throttled[at] - throttled[at - 1]).toBeGreaterThanOrEqual(3000);
    expect(relay.totalConnections).toBe(1);
  });

  test("a slow server keeps its connection", async () => {
    await using relay = await Relay.start(cluster, { terminate: "http2" });
    await using agent = await behind(relay);
    relay.balancer.intercept = () => Bun.sleep(4000);
    await untilRenewals(agent, 3);
    expect(relay.totalConnections).toBe(1);
  });

  test("GOAWAY moves the heartbeat and the watch to one new connection, with no failure", async () => {
    await using relay = await Relay.start(cluster, { terminate: "http2" });
    await using agent = await behind(relay);
    relay.balancer.goaway();
    await agent.until("a new connection", async () => (await causes(agent)).goaway === 1);
    await agent.until("one connection", () => relay.openConnections === 1);
    await expectLiveWatch(agent);
    expect((await agent.status()).heartbeat.failures).toBe(0);
  });

  test("a server's path prefix leads every request", async () => {
    await using relay = await Relay.start(cluster, { terminate: "http2", pathPrefix: "/k8s/clusters/c-1" });
    await using agent = await behind(relay);
    await expectLiveWatch(agent);
    expect((await agent.status()).connection.server).toBe(relay.server);
  });

  test("a balancer's 404 is not taken for a deleted Node or Lease", async () => {
    await using relay = await Relay.start(cluster, { terminate: "http2" });
    await using agent = await behind(relay);
    const from = relay.balancer.requests.length;
    relay.balancer.intercept = () => ({ status: 404, body: "default backend - 404" });
    await agent.until("failures", async () => (await agent.status()).heartbeat.failures >= 3);
    expect((await agent.status()).node.registered).toBe(true);
    expect(relay.balancer.requests.slice(from).filter(({ method }) => method === "POST")).toEqual([]);
  });
});

describe.concurrent("one connection", () => {
  test("carries all traffic with a token too, over IPv6", async () => {
    await using relay = await Relay.start(cluster, { host: "::1" });
    const { name, tokens } = cluster.takeTokenNode();
    const kubeconfig = cluster.kubeconfig({ token: tokens[0] }, { server: relay.server });
    await using agent = await behind(relay, { name, kubeconfig });
    await expectLiveWatch(agent);
    expect(relay.totalConnections).toBe(1);
  });

  test("is dialled for as long as the server is away, with one line in the log", async () => {
    await using relay = await Relay.start(cluster);
    await relay.refuse();
    await using agent = await Agent.start(cluster, { server: relay.server, flags: FAST });
    const { message } = await agent.untilProblem("connection-refused");
    expect(message).toBe(`cannot reach 127.0.0.1:${relay.port}: connection refused`);
    await agent.until("many tries", async () => (await agent.status()).heartbeat.failures >= 6);
    expect(agent.log.match(/connection refused/g)).toHaveLength(1);
    await relay.heal();
    await agent.untilReady();
  });
});
