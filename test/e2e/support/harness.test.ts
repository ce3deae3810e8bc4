import { describe, expect, test } from "bun:test";
import { once } from "node:events";
import { connect as connectHttp2 } from "node:http2";
import { LEASES, leasePath } from "../../support/api.ts";
import { sharedCluster, uniqueName } from "../../support/cluster.ts";
import { Relay } from "../../support/relay.ts";
import { Renewals } from "../../support/renewals.ts";
import { until } from "../../support/wait.ts";

const cluster = await sharedCluster();
const WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

function call(server, path, { tls, timeoutMs = 30_000, ...init } = {}) {
  const signal = AbortSignal.timeout(timeoutMs);
  return fetch(server + path, { tls: { ca: cluster.ca.cert, ...tls }, signal, keepalive: false, ...init });
}

async function whoAmI(server, { tls, headers }) {
  const init = { method: "POST", body: "{}", tls, headers: { "content-type": "application/json", ...headers } };
  const response = await call(server, WHO_AM_I, init);
  return response.ok ? (await response.json()).status.userInfo.username : response.status;
}

async function session(relay) {
  const client = connectHttp2(relay.server, { ca: cluster.ca.cert }).on("error", () => {});
  await once(client, "remoteSettings");
  const within = (ms, promise) => Promise.race([promise, Bun.sleep(ms).then(() => "silence")]);
  const headers = { ":path": "/version", authorization: `Bearer ${cluster.bootstrapToken}` };
  const answer = (resolve) =>
    client
      .request(headers)
      .on("error", () => {})
      .on("response", resolve)
      .resume();
  return {
    client,
    ping: (ms = 30_000) => within(ms, new Promise((resolve) => client.ping(() => resolve("pong")))),
    get: (ms = 30_000) =>
      within(
        ms,
        new Promise(answer).then((reply) => reply[":status"]),
      ),
    [Symbol.dispose]: () => client.destroy(),
  };
}

describe("the test cluster", () => {
  test("knows a node by an EC or RSA certificate or a token, and refuses an expired certificate", async () => {
    for (const keyType of ["ec", "rsa"]) {
      expect(await whoAmI(cluster.server, { tls: await cluster.ca.issueNode("a", { keyType }) })).toBe("system:node:a");
    }
    const { name, tokens } = cluster.takeTokenNode();
    expect(await whoAmI(cluster.server, { headers: { authorization: `Bearer ${tokens[1]}` } })).toBe(
      `system:node:${name}`,
    );
    const expired = await cluster.ca.issueNode("a", { notAfter: new Date(Date.now() - 2000) });
    expect(await whoAmI(cluster.server, { tls: expired })).toBe(401);
  });

  test("holds a node to its own Node, and audits the attempt", async () => {
    const name = uniqueName();
    const body = JSON.stringify({ metadata: { name: "other" } });
    const init = { method: "POST", body, headers: { "content-type": "application/json" } };
    const response = await call(cluster.server, "/api/v1/nodes", { ...init, tls: await cluster.ca.issueNode(name) });
    expect(response.status).toBe(403);
    const event = await until("the audit event", async () => (await cluster.audit(name))[0]);
    expect(event).toMatchObject({ verb: "create", responseStatus: { code: 403 } });
    expect(await cluster.kubectl(["auth", "whoami"])).toContain("system:masters");
  });

  test("records each renewal of a Lease", async () => {
    const name = uniqueName();
    await cluster.api.create(LEASES, { metadata: { name }, spec: { renewTime: "2030-01-01T00:00:00.000000Z" } });
    using renewals = await Renewals.record(cluster.api, name);
    const seen = renewals.next(2);
    for (const second of [1, 2]) {
      await cluster.api.patch(leasePath(name), { spec: { renewTime: `2030-01-01T00:00:0${second}.000000Z` } });
    }
    await seen;
    expect(renewals.gapsMs).toHaveLength(1);
  });
});

describe("the relay", () => {
  test("freezes present connections only, and sees them closed", async () => {
    await using relay = await Relay.start(cluster);
    using old = await session(relay);
    relay.freeze();
    expect(await old.ping(300)).toBe("silence");
    using fresh = await session(relay);
    expect(await fresh.get()).toBe(200);
    expect([relay.openConnections, relay.totalConnections]).toEqual([2, 2]);
    old.client.destroy();
    await until("the frozen connection to close", () => relay.openConnections === 1);
  });

  test("swallows or refuses new connections until healed", async () => {
    await using relay = await Relay.start(cluster);
    relay.blackHole();
    await expect(call(relay.server, "/version", { timeoutMs: 300 })).rejects.toMatchObject({ name: "TimeoutError" });
    await relay.refuse();
    await expect(call(relay.server, "/version")).rejects.toMatchObject({ code: expect.stringMatching(/refused/i) });
    await relay.heal();
    expect((await call(relay.server, "/version")).status).toBe(200);
  });

  test("delays and stalls without losing bytes", async () => {
    await using relay = await Relay.start(cluster, { roundTripMs: 100 });
    using link = await session(relay);
    const started = performance.now();
    relay.stall(400);
    expect(await link.get()).toBe(200);
    expect(performance.now() - started).toBeGreaterThanOrEqual(450);
    expect(relay.bytes.down).toBeGreaterThan(0);
  });

  test.each(["http1", "http2"])("ending TLS as %s, passes on the identity and strips the prefix", async (terminate) => {
    await using relay = await Relay.start(cluster, { terminate, pathPrefix: "/k8s/c-1" });
    const kubeconfig = `${cluster.dir}/${uniqueName()}`;
    await Bun.write(kubeconfig, await cluster.nodeKubeconfig("b", { server: relay.server }));
    expect(await cluster.kubectl(["auth", "whoami", "--kubeconfig", kubeconfig])).toContain("system:node:b");
    expect(":path" in relay.balancer.requests[0].headers).toBe(terminate === "http2");
  });

  test("as a wedged balancer answers PING but no request, and can send GOAWAY or any status", async () => {
    await using relay = await Relay.start(cluster, { terminate: "http2" });
    using old = await session(relay);
    expect(await old.get()).toBe(200);
    relay.balancer.wedge();
    expect([await old.get(300), await old.ping()]).toEqual(["silence", "pong"]);
    using fresh = await session(relay);
    relay.balancer.intercept = () => ({ status: 429 });
    expect(await fresh.get()).toBe(429);
    const goaway = once(fresh.client, "goaway");
    relay.balancer.goaway();
    expect((await goaway)[0]).toBe(0);
  });
});
