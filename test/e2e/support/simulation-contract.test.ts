/** The simulation's cluster and network, held to the behaviour of the real ones: every test runs on both. */
import { afterAll, describe, expect, test } from "bun:test";
import { X509Certificate } from "node:crypto";
import { CLIENT_SIGNER, csrName, csrObject } from "../../../src/identity/certificates/request.ts";
import { lines } from "../../../src/kube/lines.ts";
import { decodeProtobufStatus, resourceVersionOf } from "../../../src/kube/protobuf.ts";
import { sleep } from "../../../src/system/async.ts";
import { realClock } from "../../../src/system/clock.ts";
import { generateKey } from "../../../src/system/keys.ts";
import { readBody } from "../../../src/transport/channel.ts";
import { realNetwork } from "../../../src/transport/real-network.ts";
import { formatMicroTime, formatTime } from "../../../src/values/time.ts";
import { NodeController } from "../../sim/world/controllers.ts";
import { HOST, SimNetwork } from "../../sim/world/network.ts";
import { DeviceClock, HOUR, MINUTE, SECOND } from "../../sim/world/time.ts";
import { World } from "../../sim/world/world.ts";
import { CSRS, condition, LEASES, leasePath, nodePath } from "../../support/api.ts";
import { Cluster, uniqueName } from "../../support/cluster.ts";

const NODES = "/api/v1/nodes";
const GRACE_MS = 10 * SECOND;
const never = new AbortController().signal;

const cluster = await Cluster.start({
  signingDuration: "10m",
  gracePeriod: `${GRACE_MS}ms`,
  controllerFlags: ["--node-monitor-period=1s"],
});
afterAll(() => cluster.stop());

function real() {
  const clock = realClock();
  return {
    ...{ clock, network: realNetwork(clock, undefined), server: cluster.server, ca: cluster.ca.cert },
    pair: (user, lifeMs) =>
      cluster.ca.issue(`O=${user === "admin" ? "system:masters" : "system:nodes"}, CN=${user}`, {
        notAfter: new Date(Date.now() + lifeMs),
      }),
    newName: uniqueName,
    restart: () => cluster.stopApiServer().then(() => cluster.startApiServer()),
    drive: (work) => work,
  };
}

function model() {
  const { time, wire, server, authority, goAway } = new World({ lifeMs: 10 * MINUTE });
  const clock = new DeviceClock(time, 0);
  const network = new SimNetwork({ wire, server, authority, goAway, protocol: "h2" }, clock);
  return {
    ...{ clock, network, server: `https://${HOST}`, ca: authority.ca },
    pair: (user, lifeMs) => authority.pair(user, lifeMs),
    restart: () => server.stop()(),
    newName() {
      const name = uniqueName();
      new NodeController(time, server, name, GRACE_MS);
      return name;
    },
    async drive(work) {
      let done = false;
      work.finally(() => (done = true)).catch(() => {});
      expect(await time.run(HOUR, () => done)).toBe(true);
      return work;
    },
  };
}

/** What a test does, through limpet's own `Network` on either side. */
function toolsFor(side, opened) {
  const { clock } = side;
  const pause = (ms) => sleep(clock, ms, never);

  async function connect(user, lifeMs = HOUR) {
    const { cert, key } = await side.pair(user, lifeMs);
    const endpoint = { server: new URL(side.server), ca: side.ca, insecure: false };
    const access = { endpoint, pair: { certificatePem: cert, keyPem: key }, headers: {} };
    const connection = await side.network.connect(
      access,
      { address: endpoint.server.hostname, stepTimeoutMs: MINUTE },
      never,
    );
    opened.push(connection);
    async function call(method, path, body, { patch = "merge", accept = "application/json" } = {}) {
      const type = method === "PATCH" ? `application/${patch}-patch+json` : "application/json";
      const request = { method, path, headers: { accept, "content-type": type }, kind: "call" };
      const response = await connection.send({ ...request, body: body && JSON.stringify(body) }, never);
      const bytes = await readBody(response, 1 << 20);
      return { ...response, bytes, json: bytes[0] === 123 ? JSON.parse(bytes.toString()) : undefined };
    }
    async function watch(name, query) {
      const path = `${NODES}?watch=1&fieldSelector=metadata.name%3D${name}&${query}`;
      const response = await connection.send({ method: "GET", path, headers: {}, kind: "watch" }, never);
      const events = lines(response.body);
      return { status: response.status, next: async () => JSON.parse((await events.next()).value ?? "null") };
    }
    return { connection, call, watch };
  }

  async function until(probe) {
    for (const endMs = clock.monotonicMs() + 90 * SECOND; clock.monotonicMs() < endMs; await pause(200)) {
      const value = await probe();
      if (value) return value;
    }
    throw new Error(`waited in vain for ${probe}`);
  }

  async function newNode(lifeMs) {
    const name = side.newName();
    const client = await connect(`system:node:${name}`, lifeMs);
    const ready = () => [{ type: "Ready", status: "True", lastHeartbeatTime: formatTime(clock.wallMs()) }];
    const spec = (offsetMs = 0) => ({ renewTime: formatMicroTime(clock.wallMs() + offsetMs) });
    return {
      ...{ ...client, name },
      register: () => client.call("POST", NODES, { metadata: { name }, status: { conditions: ready() } }),
      claim: (offsetMs) => client.call("POST", LEASES, { metadata: { name }, spec: spec(offsetMs) }),
      renew: (metadata, options) => client.call("PATCH", leasePath(name), { metadata, spec: spec() }, options),
      report: (status = { conditions: ready() }) =>
        client.call("PATCH", `${nodePath(name)}/status`, { status }, { patch: "strategic-merge" }),
      readiness: async () => condition((await client.call("GET", nodePath(name))).json, "Ready").status,
    };
  }
  return { clock, pause, connect, until, newNode, restart: side.restart };
}

describe.each([
  ["the model", model],
  ["the real control plane", real],
])("%s", (_, makeSide) => {
  const both = (name, body) =>
    test(name, async () => {
      const side = makeSide();
      const opened = [];
      try {
        await side.drive(body(toolsFor(side, opened)));
      } finally {
        for (const connection of opened) connection.forceClose(new Error("the test is over"));
      }
    });
  const refusal = (code) => ({ status: code, json: { kind: "Status", code } });

  both("creates a Node once, with a UID, and dates its replies", async ({ newNode, clock }) => {
    const node = await newNode();
    const missing = await node.call("GET", nodePath(node.name));
    expect(missing).toMatchObject(refusal(404));
    expect(Math.abs(Date.parse(missing.header("date")) - clock.wallMs())).toBeLessThan(MINUTE);
    const created = await node.register();
    expect(created.status).toBe(201);
    expect(created.json.metadata.uid).toBeTruthy();
    expect(condition(created.json, "Ready").status).toBe("True");
    expect(await node.register()).toMatchObject(refusal(409));
  });

  both("keeps a node to its own Node and Lease", async ({ newNode }) => {
    const [node, other] = [await newNode(), await newNode()];
    await node.register();
    await other.register();
    for (const [method, path, body] of [
      ["GET", nodePath(other.name)],
      ["GET", leasePath(other.name)],
      ["GET", NODES],
      ["GET", LEASES],
      ["POST", NODES, { metadata: { name: "another" } }],
      ["DELETE", nodePath(node.name)],
    ]) {
      expect({ path, ...(await node.call(method, path, body)) }).toMatchObject({ path, ...refusal(403) });
    }
    const review = await node.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {});
    expect(review.json.status.userInfo.username).toBe(`system:node:${node.name}`);
  });

  both("patches a Lease only if it exists, at the version named, with six fractional digits", async ({ newNode }) => {
    const node = await newNode();
    expect(await node.renew()).toMatchObject(refusal(404));
    const { resourceVersion } = (await node.claim(-MINUTE)).json.metadata;
    const renewed = await node.renew({ resourceVersion });
    expect(Number(renewed.json.metadata.resourceVersion)).toBeGreaterThan(Number(resourceVersion));
    expect(await node.renew({ resourceVersion })).toMatchObject(refusal(409));
    const unchanged = await node.call("PATCH", leasePath(node.name), { spec: renewed.json.spec });
    expect(unchanged.json.metadata.resourceVersion).toBe(renewed.json.metadata.resourceVersion);
    const coarse = { spec: { renewTime: "2030-01-01T00:00:00.000Z" } };
    expect(await node.call("PATCH", leasePath(node.name), coarse)).toMatchObject(refusal(422));
  });

  both("answers a write that asks for metadata alone in a form that limpet reads", async ({ newNode }) => {
    const node = await newNode();
    const accept = "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
    const missing = await node.renew({}, { accept });
    expect((decodeProtobufStatus(missing.bytes) ?? missing.json).code).toBe(404);
    await node.claim(-MINUTE);
    const version = resourceVersionOf((await node.renew({}, { accept })).bytes);
    expect(version).toBe((await node.call("GET", leasePath(node.name))).json.metadata.resourceVersion);
  });

  both("merges conditions and addresses by type, unless told to replace or delete", async ({ newNode }) => {
    const node = await newNode();
    await node.register();
    const [ip, host] = [
      { type: "InternalIP", address: "192.0.2.7" },
      { type: "Hostname", address: "edge" },
    ];
    await node.report({ addresses: [ip], conditions: [{ type: "PIDPressure", status: "False", reason: "Enough" }] });
    const merged = (await node.report({ addresses: [host], conditions: [{ type: "PIDPressure", status: "True" }] }))
      .json;
    expect(condition(merged, "PIDPressure")).toMatchObject({ status: "True", reason: "Enough" });
    expect(merged.status.conditions.map(({ type }) => type)).toContain("Ready");
    expect(merged.status.addresses).toHaveLength(2);
    expect((await node.report({ addresses: [host, { $patch: "replace" }] })).json.status.addresses).toEqual([host]);
    const fewer = (await node.report({ conditions: [{ type: "PIDPressure", $patch: "delete" }] })).json;
    expect(fewer.status.conditions.map(({ type }) => type)).toEqual(["Ready"]);
  });

  both("lists by name, and watches from that version through to the deletion", async ({ newNode, connect }) => {
    const [node, admin] = [await newNode(), await connect("admin")];
    const list = (await node.call("GET", `${NODES}?fieldSelector=metadata.name%3D${node.name}`)).json;
    expect(list.items).toEqual([]);
    await node.register();
    const watch = await node.watch(node.name, `resourceVersion=${list.metadata.resourceVersion}`);
    await admin.call("PATCH", nodePath(node.name), { spec: { unschedulable: true } });
    await admin.call("DELETE", nodePath(node.name));
    const events = [];
    while (events.at(-1)?.type !== "DELETED") events.push(await watch.next());
    expect([...new Set(events.map(({ type }) => type))]).toEqual(["ADDED", "MODIFIED", "DELETED"]);
    expect(events.at(-1).object.spec.unschedulable).toBe(true);
  });

  both("ends a watch cleanly at its timeout, and refuses a version from the future", async ({ newNode }) => {
    const node = await newNode();
    expect(await (await node.watch(node.name, "resourceVersion=0&timeoutSeconds=1")).next()).toBeNull();
    const ahead = await node.call(
      "GET",
      `${NODES}?fieldSelector=metadata.name%3D${node.name}&resourceVersion=99999999`,
    );
    expect(ahead).toMatchObject(refusal(504));
    expect(ahead.json.details.causes).toMatchObject([{ reason: "ResourceVersionTooLarge" }]);
  });

  both(
    "answers an expired certificate with 401 and GOAWAY, not with a failed handshake",
    async ({ newNode, until }) => {
      const node = await newNode(-MINUTE);
      const ends = [];
      node.connection.onEnd((how) => ends.push(how));
      expect(await node.register()).toMatchObject(refusal(401));
      expect(await until(() => ends[0])).toBe("goaway");
    },
  );

  both("answers PING, and fails an open watch with the reason for a force-close", async ({ newNode }) => {
    const node = await newNode();
    const watch = await node.watch(node.name, "resourceVersion=0");
    await node.connection.ping();
    const next = watch.next().catch((error) => error);
    const reason = new Error("closed on purpose");
    node.connection.forceClose(reason);
    expect(await next).toBe(reason);
  });

  both("signs a node's own request once, backdated by five minutes", async ({ newNode, until, clock }) => {
    const node = await newNode();
    const certificateRequest = { key: generateKey(), nodeName: node.name, via: "self", signer: CLIENT_SIGNER };
    const path = `${CSRS}/${csrName(certificateRequest)}`;
    expect((await node.call("POST", CSRS, csrObject(certificateRequest))).status).toBe(201);
    expect(await node.call("POST", CSRS, csrObject(certificateRequest))).toMatchObject(refusal(409));
    const pem = await until(async () => (await node.call("GET", path)).json.status?.certificate);
    expect(condition((await node.call("GET", path)).json, "Approved").status).toBe("True");
    const leaf = new X509Certificate(atob(pem));
    expect(leaf.checkPrivateKey(certificateRequest.key)).toBe(true);
    expect(leaf.subject).toContain(`CN=system:node:${node.name}`);
    expect(leaf.validToDate - leaf.validFromDate).toBe(15 * MINUTE);
    expect(leaf.validToDate - clock.wallMs()).toBeWithin(8 * MINUTE, 10 * MINUTE + 1);
    expect(await node.call("DELETE", path)).toMatchObject(refusal(403));
  });

  both("counts no renewal that goes back in time until the status is written, nor restores Ready", async (tools) => {
    const nodes = [await tools.newNode(), await tools.newNode()];
    const [mute, telling] = nodes;
    for (const node of nodes) {
      await node.register();
      await node.claim(HOUR);
    }
    const renewFor = async (spanMs) => {
      for (let spentMs = 0; spentMs < spanMs; spentMs += 500) {
        for (const node of nodes) await node.renew();
        await tools.pause(500);
      }
    };
    // The controller must have seen the time from the future.
    await tools.pause(0.4 * GRACE_MS);
    for (let reports = 0; reports < 2; reports++) {
      await renewFor(SECOND);
      await telling.report();
    }
    await tools.until(async () => (await renewFor(500)) ?? (await mute.readiness()) === "Unknown");
    await renewFor(0.8 * GRACE_MS);
    expect([await mute.readiness(), await telling.readiness()]).toEqual(["Unknown", "True"]);
  });

  both("after a restart, ends a watch from an older version with a 410 inside a 200", async (tools) => {
    const before = await tools.newNode();
    const { resourceVersion } = (await before.register()).json.metadata;
    await before.claim();
    await tools.restart();
    const after = await tools.connect(`system:node:${before.name}`);
    const watch = await tools.until(async () => {
      const attempt = await after.watch(before.name, `resourceVersion=${resourceVersion}&timeoutSeconds=10`);
      return attempt.status === 200 && attempt;
    });
    expect(await watch.next()).toMatchObject({ type: "ERROR", object: { code: 410 } });
    expect(await watch.next()).toBeNull();
  });
});
