import { describe, expect, test } from "bun:test";
import { connect } from "node:net";
import { join } from "node:path";
import { createServer } from "node:tls";
import { Agent, binary } from "../../support/agent.ts";
import { leasePath } from "../../support/api.ts";
import { ask, servedCertificate } from "../../support/callers.ts";
import { tempDir } from "../../support/cleanup.ts";
import { sharedCluster, uniqueName } from "../../support/cluster.ts";
import { FAST, inSeconds, replaceFile, untilRenewals, WrongClock } from "../../support/device.ts";
import { certificateUser } from "../../support/kubeconfig.ts";
import { Authority } from "../../support/pki.ts";
import { freePort, listen } from "../../support/ports.ts";
import { Relay } from "../../support/relay.ts";
import { lacksRoot } from "../../support/tools.ts";

const cluster = await sharedCluster();
// Its date is part of the floor, so it is built before any certificate is made.
await binary();
const DAY = 86_400;

async function once(device) {
  const { exitCode, stdout } = await device.run(["--once", "--output=json"]);
  const { checks } = JSON.parse(stdout);
  return { exitCode, problems: checks.flatMap(({ name, problem }) => (problem ? `${name}: ${problem.code}` : [])) };
}

describe.concurrent.skipIf(lacksRoot("wrong clocks"))("a device whose clock stays", () => {
  test.each([
    ["in 1970", () => WrongClock.in1970(), "behind"],
    ["years ahead", () => WrongClock.at("+15y"), "ahead of"],
  ])("%s joins, passes --once, is Ready, and warns until the clock is set", async (_, wrong, side) => {
    const clock = await wrong();
    await using agent = await Agent.prepare(cluster, { kubeconfig: false, flags: FAST, env: clock.env });
    expect(await agent.run(cluster.joinArgs())).toMatchObject({ exitCode: 0 });
    expect(await once(agent)).toEqual({ exitCode: 0, problems: ["clock: clock-wrong"] });
    await agent.start();
    await agent.untilReady();
    const warning = await agent.untilProblem("clock-wrong");
    expect(warning).toMatchObject({
      severity: "warning",
      message: expect.stringContaining(`${side} the API server's`),
    });
    const { renewTime } = (await cluster.api.get(leasePath(agent.name))).spec;
    expect(Math.abs(Date.parse(renewTime) - Date.now())).toBeLessThan(60_000);
    const stored = await agent.until("the date to be stored", () => Bun.file(join(agent.rootDir, "time.json")).json());
    expect(Math.abs(Date.parse(stored.serverTime) - Date.now())).toBeLessThan(120_000);
    await clock.set("+0");
    await agent.until("no problem", async () => (await agent.status()).problems.length === 0);
    expect((await agent.status()).credential.rotations).toBe(0);
  });

  test("in 1970 verifies an https:// proxy against the system's roots", async () => {
    const proxy = createServer(cluster.serving, (client) => {
      client.once("data", () => {
        const upstream = connect(cluster.local).on("error", () => client.destroy());
        client.write("HTTP/1.1 200 OK\r\n\r\n");
        client.pipe(upstream).pipe(client);
      });
      client.on("error", () => {});
    });
    const name = uniqueName();
    const fields = { "proxy-url": `https://127.0.0.1:${await listen(proxy.unref())}` };
    const kubeconfig = cluster.kubeconfig(certificateUser(await cluster.ca.issueNode(name)), fields);
    const { env } = await WrongClock.in1970();
    const untrusting = await Agent.prepare(cluster, { name, kubeconfig, env });
    expect(await once(untrusting)).toEqual({ exitCode: 1, problems: ["proxy: proxy-failed"] });
    await using agent = await Agent.start(cluster, {
      name,
      kubeconfig,
      env: { ...env, NODE_EXTRA_CA_CERTS: cluster.caFile },
    });
    await agent.untilReady();
  });

  test("in 1970 lets the cluster's callers into the node API, and nobody else", async () => {
    const [folder, port] = [tempDir(), await freePort()];
    // The node API needs a runtime to be set, and not to answer.
    const runtime = [`--container-runtime-endpoint=${folder}/none.sock`, `--pod-logs-dir=${folder}/pods`];
    const flags = [...runtime, "--address=127.0.0.1", `--port=${port}`];
    await using agent = await Agent.start(cluster, { flags, env: (await WrongClock.in1970()).env });
    await agent.until("a first heartbeat", async () => (await agent.status()).heartbeat.renewals);
    const statusWith = async (ca, dates) =>
      (await ask(port, "/healthz", await ca.issue("O=system:masters, CN=admin", dates))).status;
    expect(await statusWith(cluster.ca)).toBe(200);
    expect(await statusWith(await Authority.create())).toBe(401);
    expect(await statusWith(cluster.ca, { notBefore: inSeconds(-DAY), notAfter: inSeconds(-60) })).toBe(401);
    expect((await servedCertificate(port)).validToDate.getTime()).toBeGreaterThan(Date.now());
  });
});

describe.concurrent("behind a balancer whose certificate", () => {
  const FUTURE = { notBefore: inSeconds(1000 * DAY), notAfter: inSeconds(1300 * DAY) };

  async function front(dates, { ca = cluster.ca, hosts = ["127.0.0.1"], terminate = "http2" } = {}) {
    const serving = await ca.issue("CN=front", { hosts, ...dates });
    return Relay.start({ local: cluster.local, ca: cluster.ca, serving }, { terminate });
  }

  test.each(["http2", "http1"])(
    "is not valid yet, a device joins, is Ready and reconnects, on %s",
    async (terminate) => {
      await using relay = await front(FUTURE, { terminate });
      await using agent = await Agent.prepare(cluster, { kubeconfig: false, flags: FAST });
      expect(await agent.run(cluster.joinArgs().with(1, `127.0.0.1:${relay.port}`))).toMatchObject({ exitCode: 0 });
      await agent.start();
      await agent.untilReady();
      relay.cut();
      await untilRenewals(agent, 3);
      expect((await agent.untilProblem("clock-wrong")).severity).toBe("warning");
    },
  );

  test.each([
    ["is forged", async () => ({ ca: await Authority.create() }), "server-untrusted"],
    ["is for another name", () => ({ hosts: ["other.test"] }), "server-name-mismatch"],
  ])("is not valid yet and %s, nothing is sent, and join keeps its token", async (_, options, code) => {
    await using relay = await front(FUTURE, await options());
    await using agent = await Agent.start(cluster, { server: relay.server });
    await agent.untilProblem(code);
    expect(await once(agent)).toEqual({ exitCode: 1, problems: [`tls: ${code}`] });
    expect(relay.balancer.requests).toEqual([]);
    const joining = await Agent.prepare(cluster, { kubeconfig: false });
    expect((await joining.run(cluster.joinArgs().with(1, `127.0.0.1:${relay.port}`))).exitCode).toBe(1);
    expect(relay.balancer.requests.map(({ headers }) => headers.authorization)).toEqual([undefined]);
  });

  test("has just expired, a device is let in, unless it has stored a later date", async () => {
    const name = uniqueName();
    await using relay = await front({ notBefore: inSeconds(-DAY), notAfter: inSeconds(1) });
    const kubeconfig = await cluster.nodeKubeconfig(name, { server: relay.server });
    const device = await Agent.prepare(cluster, { name, kubeconfig });
    await Bun.sleep(2500);
    expect(await once(device)).toEqual({ exitCode: 0, problems: ["clock: clock-wrong"] });
    await replaceFile(join(device.rootDir, "time.json"), JSON.stringify({ version: 1, serverTime: inSeconds(0) }));
    expect(await once(device)).toEqual({ exitCode: 1, problems: ["tls: server-untrusted"] });
  });

  test("expired before limpet was built, join refuses it", async () => {
    await using relay = await front({ notBefore: inSeconds(-360 * DAY), notAfter: inSeconds(-350 * DAY) });
    const device = await Agent.prepare(cluster, { kubeconfig: false });
    const { exitCode, stderr } = await device.run(cluster.joinArgs().with(1, `127.0.0.1:${relay.port}`));
    expect([exitCode, stderr]).toEqual([1, expect.stringContaining("has expired")]);
  });
});
