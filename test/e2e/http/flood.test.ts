import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { readdirSync } from "node:fs";
import { connect, type Socket } from "node:net";
import { join } from "node:path";
import { HEALTH_LIMITS } from "../../../src/health/server.ts";
import { LIMITS } from "../../../src/server/limits.ts";
import { Agent } from "../../support/agent.ts";
import { ask, dial } from "../../support/callers.ts";
import { tempDir } from "../../support/cleanup.ts";
import { sharedCluster } from "../../support/cluster.ts";
import { freePort } from "../../support/ports.ts";
import { Renewals } from "../../support/renewals.ts";

const cluster = await sharedCluster();
const admin = await cluster.ca.issue("O=system:masters, CN=admin");
const port = await freePort();
let agent: Agent;

/** Descriptors that the agent may have open for its own work at the instant of counting. */
const SLACK = 8;
const openFiles = () => readdirSync(`/proc/${agent.process.pid}/fd`).length;
const plain = (to: number) => connect({ host: "127.0.0.1", port: to }).on("error", () => {});
const closed = (socket: Socket) => new Promise((done) => socket.resume().once("close", done));

beforeAll(async () => {
  // The node API needs a runtime to be set, and not to answer.
  const folder = tempDir();
  const flags = [`--container-runtime-endpoint=${join(folder, "none.sock")}`, `--pod-logs-dir=${join(folder, "pods")}`];
  agent = await Agent.start(cluster, {
    flags: [...flags, "--address=127.0.0.1", `--port=${port}`, "--node-lease-duration-seconds=8"],
  });
  await agent.until("a first heartbeat", async () => (await agent.status()).heartbeat.renewals);
  await agent.until("the node API", async () => (await ask(port, "/healthz", admin)).status === 200);
});

afterAll(() => agent.stop());

describe("the health port", () => {
  const answerTo = async (...pieces: string[]) => {
    const socket = plain(agent.healthPort);
    const chunks = socket.toArray();
    for (const piece of pieces) {
      socket.write(piece);
      await Bun.sleep(20);
    }
    return Buffer.concat(await chunks).toString();
  };

  test.each([
    [
      "a request that comes in pieces",
      ["GET /hea", "lthz HTTP/1.1\r\nHost: a\r\n\r", "\n"],
      /^HTTP\/1.1 200 OK\r\n.*\r\n\r\nok$/s,
    ],
    ["HTTP/1.0 with bare line feeds", ["GET /healthz HTTP/1.0\nHost: a\n\n"], /\r\n\r\nok$/],
    ["HEAD with no body", ["HEAD /healthz HTTP/1.1\r\n\r\n"], /content-length: 2\r\n.*\r\n$/s],
    ["only the first of many requests", ["GET /healthz HTTP/1.1\r\n\r\n".repeat(50)], /^HTTP\/1.1 200 OK(?!.*HTTP)/s],
    [
      "a body with 405",
      [`TRACE /healthz HTTP/1.1\r\nContent-Length: 9000\r\n\r\n${"x".repeat(9000)}`],
      /^HTTP\/1.1 405/,
    ],
    ["endless headers with 431", [`GET /healthz HTTP/1.1\r\nX: ${"x".repeat(20_000)}`], /^HTTP\/1.1 431/],
    ["junk with 400", ["\x16\x03\x01 junk\r\n\r\n"], /^HTTP\/1.1 400/],
  ])("answers %s", async (_, pieces, expected) => {
    expect(await answerTo(...pieces)).toMatch(expected);
  });

  test("serves a client that would keep its connection, as Prometheus does", async () => {
    const headers = {
      accept: "application/openmetrics-text;version=1.0.0,text/plain;q=0.5",
      "accept-encoding": "gzip",
    };
    for (const _ of ["first", "again"]) {
      const { text } = await agent.get("/metrics", { headers, keepalive: true });
      expect(text).toContain("\nlimpet_healthy 1\n");
    }
  });

  test("can be on IPv6, and the read-only port on every address is on both families", async () => {
    const readOnly = await freePort();
    await using other = await Agent.start(cluster, {
      flags: ["--healthz-bind-address=::1", `--read-only-port=${readOnly}`],
    });
    expect((await other.run(["wait", "--ready", "--timeout=60s"])).exitCode).toBe(0);
    expect((await other.run(["status"])).stdout).toContain(other.name);
    for (const at of [`[::1]:${other.healthPort}`, `[::1]:${readOnly}`, `127.0.0.1:${readOnly}`]) {
      expect(await (await fetch(`http://${at}/healthz`)).text()).toBe("ok");
    }
  });
});

test("a flood on both ports costs no heartbeat, locks nobody out, and leaves no socket", async () => {
  const before = openFiles();
  const { failures } = (await agent.status()).heartbeat;
  using renewals = await Renewals.record(cluster.api, agent.name);

  let flooding = true;
  let [calls, mostFiles] = [0, 0];
  const callers = [
    () => closed(plain(agent.healthPort).end("GET /status HTTP/1.1\r\n\r\n")),
    () => closed(plain(agent.healthPort).end()),
    () => closed(plain(port).end("GET / HTTP/1.1\r\n\r\n")),
    () => ask(port, "/pods", { token: `guess-${calls}` }),
    () => ask(port, "/exec/a/b/c", { upgrade: true }),
    async () => (await dial(port)).destroy(),
  ];
  const flood = Array.from({ length: 60 }, async (_, at) => {
    for (; flooding; calls++) await callers[at % callers.length]?.().catch(() => {});
  });
  await renewals.next(2);
  flooding = false;
  await Promise.all(flood);
  expect(calls).toBeGreaterThan(60);

  // These never close their end, and never finish a request.
  const held = [];
  for (let batch = 0; batch < 8; batch++) {
    for (let at = 0; at < 50; at++) held.push(plain(agent.healthPort), plain(port));
    for (const socket of held.slice(-100)) socket.write("\x16");
    expect((await agent.get("/healthz")).text).toBe("ok");
    mostFiles = Math.max(mostFiles, openFiles());
  }
  expect((await ask(port, "/healthz", admin)).text).toBe("ok");
  expect((await agent.run(["status"])).stdout).toContain(agent.name);
  expect(mostFiles).toBeGreaterThan(before + 100);
  expect(mostFiles).toBeLessThanOrEqual(before + HEALTH_LIMITS.maxConnections + LIMITS.connections + SLACK);

  await agent.until("every stranger's socket to close", () => openFiles() <= before);
  expect((await agent.status()).heartbeat.failures).toBe(failures);
  expect(agent.log).not.toMatch(/unattended|internal error/);
  for (const socket of held) socket.destroy();
});
