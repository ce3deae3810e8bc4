import { describe, expect, test } from "bun:test";
import { connect } from "node:net";
import { join } from "node:path";
import { createServer } from "node:tls";
import { realClock } from "../../../src/system/clock.ts";
import { anonymous } from "../../../src/transport/access.ts";
import { readBody } from "../../../src/transport/channel.ts";
import { dial } from "../../../src/transport/dial/dial.ts";
import { realNetwork } from "../../../src/transport/real-network.ts";
import { Agent } from "../../support/agent.ts";
import { tempDir } from "../../support/cleanup.ts";
import { sharedCluster, uniqueName } from "../../support/cluster.ts";
import { FAST, replaceFile, untilRenewals } from "../../support/device.ts";
import { certificateUser } from "../../support/kubeconfig.ts";
import { freePort, listen } from "../../support/ports.ts";
import { Child } from "../../support/process.ts";
import { Relay } from "../../support/relay.ts";
import { DEBIAN_PACKAGES, debianPackages, lacksRoot } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

const cluster = await sharedCluster();

describe.concurrent("a server's name", () => {
  const access = (port) =>
    anonymous({ server: new URL(`https://kubernetes:${port}`), ca: cluster.ca.cert, insecure: false });

  async function reached(network, port, avoid) {
    const connection = await dial(
      network,
      realClock(),
      access(port),
      { stepTimeoutMs: 30_000, avoid },
      new AbortController().signal,
    );
    connection.forceClose(new Error("done"));
    return connection.remoteAddress;
  }

  test("is resolved anew for each dial, and its last addresses serve while the resolver is down", async () => {
    await using first = await Relay.start(cluster, { host: "127.0.0.2" });
    await using _second = await Relay.start(cluster, { host: "127.0.0.3", port: first.port });
    const answers = [["127.0.0.2"], ["127.0.0.3"]];
    const network = realNetwork(
      realClock(),
      undefined,
      async () => answers.shift() ?? Promise.reject(new Error("down")),
    );
    for (const expected of ["127.0.0.2", "127.0.0.3", "127.0.0.3"])
      expect(await reached(network, first.port)).toBe(expected);
  });

  test("leads on past an address that refuses and one that hangs, and leaves no socket behind", async () => {
    await using hanging = await Relay.start(cluster, { host: "127.0.0.2" });
    await using _working = await Relay.start(cluster, { host: "127.0.0.3", port: hanging.port });
    hanging.blackHole();
    const network = realNetwork(realClock(), undefined, async () => ["127.0.0.4", "127.0.0.2", "127.0.0.3"]);
    expect(await reached(network, hanging.port)).toBe("127.0.0.3");
    expect(network.traffic().openSockets).toBe(0);
    await reached(network, hanging.port, "127.0.0.2");
    expect(hanging.totalConnections).toBe(1);
  });
});

test("on HTTP/1.1, a request that crosses the close of an idle socket goes out again on a new one", async () => {
  const server = createServer(cluster.serving, (socket) => {
    socket
      .on("error", () => {})
      .once("data", () => {
        socket.write("HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok");
        socket.once("data", () => socket.destroy());
      });
  });
  const url = new URL(`https://127.0.0.1:${await listen(server.unref())}`);
  const access = anonymous({ server: url, ca: cluster.ca.cert, insecure: false });
  const { signal } = new AbortController();
  const connection = await dial(
    realNetwork(realClock(), undefined),
    realClock(),
    access,
    { stepTimeoutMs: 30_000 },
    signal,
  );
  for (let count = 0; count < 6; count++) {
    const response = await connection.send({ method: "GET", path: "/", headers: {}, kind: "call" }, signal);
    expect(String(await readBody(response, 10))).toBe("ok");
  }
  connection.forceClose(new Error("done"));
});

describe.concurrent.skipIf(lacksRoot("proxies"))("through a proxy", () => {
  async function startProxy(commandFor) {
    await debianPackages(...DEBIAN_PACKAGES.proxies);
    const port = await freePort();
    const child = new Child(await commandFor(port));
    const accepts = () =>
      new Promise((resolve) => {
        const socket = connect(port, "127.0.0.1", () => resolve(socket.destroy())).on("error", () => resolve(false));
      });
    await until("the proxy to listen", accepts);
    return { port, child, [Symbol.asyncDispose]: () => child.stop() };
  }

  const tinyproxy = (extra = "") =>
    startProxy(async (port) => {
      const config = `Port ${port}\nListen 127.0.0.1\nTimeout 600\nLogLevel Connect\n${extra}\n`;
      return ["tinyproxy", "-d", "-c", await replaceFile(join(tempDir("proxy"), "conf"), config)];
    });

  async function agentWith(clusterFields, env) {
    const name = uniqueName();
    const kubeconfig = cluster.kubeconfig(certificateUser(await cluster.ca.issueNode(name)), clusterFields);
    return Agent.start(cluster, { name, kubeconfig, env, flags: FAST });
  }

  test("proxy-url with a password tunnels one HTTP/2 connection, and a dead flow through it is replaced", async () => {
    await using proxy = await tinyproxy("BasicAuth edge s3cret-word");
    await using relay = await Relay.start(cluster);
    const proxyUrl = `http://edge:s3cret%2Dword@127.0.0.1:${proxy.port}`;
    await using agent = await agentWith({ server: relay.server, "proxy-url": proxyUrl }, { NO_PROXY: "*" });
    await agent.untilReady();
    expect(proxy.child.output).toContain(`CONNECT 127.0.0.1:${relay.port}`);
    expect([relay.totalConnections, (await agent.status()).connection.protocol]).toEqual([1, "h2"]);
    relay.freeze();
    await agent.until("a new connection", async () => (await agent.status()).connection.reconnects === 1);
  });

  test("a wrong password is proxy-failed, and is never shown", async () => {
    await using proxy = await tinyproxy("BasicAuth edge right");
    await using agent = await agentWith({ "proxy-url": `http://edge:hunter2@127.0.0.1:${proxy.port}` });
    expect((await agent.untilProblem("proxy-failed")).message).toMatch(/answered 40[17]/);
    expect(agent.log + (await agent.get("/status")).text).not.toContain("hunter2");
  });

  test("HTTPS_PROXY is used unless NO_PROXY exempts the server", async () => {
    await using proxy = await tinyproxy();
    // Connecting to the unspecified address reaches this machine, and unlike loopback it is not always exempt.
    const fields = { server: `https://0.0.0.0:${cluster.port}`, "tls-server-name": "kubernetes" };
    const HTTPS_PROXY = `127.0.0.1:${proxy.port}`;
    await using direct = await agentWith(fields, { HTTPS_PROXY, NO_PROXY: "example.test, 0.0.0.0/8" });
    await direct.untilReady();
    expect(proxy.child.output).not.toContain("CONNECT 0.0.0.0");
    await using proxied = await agentWith(fields, { HTTPS_PROXY });
    await proxied.untilReady();
    expect(proxy.child.output).toContain("CONNECT 0.0.0.0");
  });

  test("a SOCKS5 proxy with a password works", async () => {
    await using proxy = await startProxy((port) => [
      "microsocks",
      "-i",
      "127.0.0.1",
      "-p",
      `${port}`,
      "-u",
      "edge",
      "-P",
      "word",
    ]);
    await using agent = await agentWith({ "proxy-url": `socks5://edge:word@127.0.0.1:${proxy.port}` });
    await agent.untilReady();
    expect(proxy.child.output).toContain(`connected to 127.0.0.1:${cluster.port}`);
  });

  test("a proxy that is itself behind TLS is verified, and works", async () => {
    await using proxy = await tinyproxy();
    const front = createServer(cluster.serving, (client) => {
      const upstream = connect(proxy.port, "127.0.0.1");
      client
        .on("error", () => upstream.destroy())
        .pipe(upstream.on("error", () => client.destroy()))
        .pipe(client);
    });
    const fields = { "proxy-url": `https://127.0.0.1:${await listen(front.unref())}` };
    await using untrusting = await agentWith(fields);
    await untrusting.untilProblem("proxy-failed");
    await using agent = await agentWith(fields, { NODE_EXTRA_CA_CERTS: cluster.caFile });
    await agent.untilReady();
    await untilRenewals(agent, 2);
    expect((await agent.status()).connection.reconnects).toBe(0);
  });
});
