import { afterAll, describe, expect, test } from "bun:test";
import { X509Certificate } from "node:crypto";
import { lstat, readdir } from "node:fs/promises";
import { join } from "node:path";
import { Agent } from "../../support/agent.ts";
import { CSRS, nodePath } from "../../support/api.ts";
import { Cluster, sharedCluster, uniqueName } from "../../support/cluster.ts";
import {
  FAST,
  inSeconds,
  Plugin,
  pairStatus,
  replaceFile,
  untilRenewals,
  untilRotations,
} from "../../support/device.ts";
import { kubeconfigText } from "../../support/kubeconfig.ts";
import { Authority } from "../../support/pki.ts";
import { Relay } from "../../support/relay.ts";

const shared = await sharedCluster();
/** Nothing else uses it, so its count of failed authentications is these tests' own. */
const signing = await Cluster.start({ signingDuration: "16s" });
afterAll(() => signing.stop());

async function failedAuthentications() {
  const metrics = await signing.api.text("/metrics");
  expect(metrics).toContain('authentication_attempts{result="success"}');
  return metrics.match(/^authentication_attempts\{result="(error|failure)"\}.*/gm) ?? [];
}

async function expectSeamless(cluster, agent, relay) {
  const unschedulable = !(await agent.status()).node.cordoned;
  await cluster.api.patch(nodePath(agent.name), { spec: { unschedulable } });
  await agent.until("the watch to deliver", async () => (await agent.status()).node.cordoned === unschedulable);
  await agent.until("one connection", () => relay.openConnections === 1);
  const { heartbeat, connection } = await agent.status();
  expect(heartbeat.failures).toBe(0);
  expect(connection.reconnects).toBe(connection.reconnectCauses["credential-changed"]);
}

describe.concurrent("five rotations, with no 401 and no missed heartbeat", () => {
  test("by CSR, after a join, each with a fresh P-256 key and one request", async () => {
    await using relay = await Relay.start(signing);
    await using agent = await Agent.prepare(signing, { kubeconfig: false, flags: FAST });
    expect((await agent.run(signing.joinArgs().with(1, `127.0.0.1:${relay.port}`))).exitCode).toBe(0);
    await agent.start();
    await untilRotations(agent, 5);
    await expectSeamless(signing, agent, relay);
    expect(await failedAuthentications()).toEqual([]);
    await agent.until("an Event", async () =>
      (await signing.api.events(agent.name)).some((e) => e.reason === "CredentialRotated"),
    );
    const { rotations } = (await agent.status()).credential;
    const metrics = (await agent.get("/metrics")).text;
    await agent.stop();

    expect(metrics).toContain(`limpet_credential_info{source="store",subject="system:node:${agent.name}"} 1`);
    expect(metrics).toMatch(/^limpet_credential_renewal_timestamp_seconds \d+$/m);
    const requests = (await signing.api.list(CSRS)).filter(({ metadata }) => metadata.name.includes(agent.name));
    expect(requests.length).toBeLessThanOrEqual(rotations + 2);
    const keys = requests.flatMap(({ status }) =>
      status.certificate ? [new X509Certificate(atob(status.certificate)).publicKey] : [],
    );
    expect(new Set(keys.map((key) => key.export({ type: "spki", format: "pem" }))).size).toBe(keys.length);
    expect(keys.length).toBeGreaterThanOrEqual(6);
    expect(keys[0].asymmetricKeyDetails.namedCurve).toBe("prime256v1");
    const pki = join(agent.rootDir, "pki");
    const dated = (await readdir(pki)).filter((file) => /^kubelet-client-\d/.test(file));
    expect(dated.length).toBeOneOf([2, 3]);
    for (const file of dated) expect((await lstat(join(pki, file))).mode & 0o777).toBe(0o600);
    expect((await lstat(join(pki, "kubelet-client-current.pem"))).isSymbolicLink()).toBe(true);
  });

  test("by a plugin whose certificates really expire", async () => {
    const name = uniqueName();
    await using relay = await Relay.start(signing);
    const plugin = await Plugin.create();
    const mint = async () => plugin.prints(pairStatus(await signing.ca.issueNode(name, { notAfter: inSeconds(12) })));
    await mint();
    const minting = setInterval(mint, 500);
    using _ = { [Symbol.dispose]: () => clearInterval(minting) };
    await using agent = await Agent.start(signing, {
      name,
      flags: FAST,
      kubeconfig: signing.kubeconfig(plugin.user(), { server: relay.server }),
    });
    await untilRotations(agent, 5);
    await expectSeamless(signing, agent, relay);
    expect(await failedAuthentications()).toEqual([]);
    expect((await signing.api.list(CSRS)).filter(({ metadata }) => metadata.name.includes(name))).toEqual([]);
  });
});

describe.concurrent("files replaced on disk", () => {
  async function withFiles(name, user, files, relay) {
    const kubeconfig = kubeconfigText({ server: relay.server, "certificate-authority": "ca.crt" }, user);
    const agent = await Agent.prepare(shared, { name, kubeconfig, flags: FAST });
    const put = (file, text) => replaceFile(join(agent.rootDir, file), text);
    for (const [file, text] of Object.entries({ "ca.crt": shared.ca.cert, ...files })) await put(file, text);
    await agent.start();
    return Object.assign(agent, { put });
  }

  test("a certificate is taken only once its key has come too, and one that the server rejects is not taken", async () => {
    const name = uniqueName();
    const [first, second] = [await shared.ca.issueNode(name), await shared.ca.issueNode(name)];
    await using relay = await Relay.start(shared);
    const user = { "client-certificate": "tls.crt", "client-key": "tls.key" };
    await using agent = await withFiles(name, user, { "tls.crt": first.cert, "tls.key": first.key }, relay);
    await agent.untilReady();
    await agent.put("tls.crt", second.cert);
    expect((await agent.untilProblem("config-invalid")).message).toContain("does not belong to the private key");
    await agent.put("tls.key", second.key);
    await untilRotations(agent, 1);

    const stranger = await (await Authority.create()).issueNode(name);
    await agent.put("tls.crt", stranger.cert);
    await agent.put("tls.key", stranger.key);
    expect((await agent.untilProblem("credential-rejected")).message).toContain("kept what works");
    await untilRenewals(agent, 2);
    expect(await agent.status()).toMatchObject({
      ready: true,
      credential: { rotations: 1, source: "certificate-file" },
    });
    await expectSeamless(shared, agent, relay);
  });

  test("a new token is taken, and an emptied file costs nothing", async () => {
    const { name, tokens } = shared.takeTokenNode();
    await using relay = await Relay.start(shared);
    await using agent = await withFiles(name, { tokenFile: "token" }, { token: tokens[0] }, relay);
    await agent.untilReady();
    await agent.put("token", "");
    await agent.untilProblem("config-invalid");
    await agent.put("token", `${tokens[1]}\n`);
    await untilRotations(agent, 1);
    await expectSeamless(shared, agent, relay);
    expect((await agent.status()).problems).toEqual([]);
  });

  test("the right CA is picked up, and a wrong one does not cost a connection that works", async () => {
    const { name, tokens } = shared.takeTokenNode();
    const wrong = (await Authority.create("other")).cert;
    await using relay = await Relay.start(shared);
    await using agent = await withFiles(name, { token: tokens[0] }, { "ca.crt": wrong }, relay);
    await agent.untilProblem("server-untrusted");
    await agent.put("ca.crt", wrong + shared.ca.cert);
    await agent.untilReady();
    await agent.put("ca.crt", wrong);
    expect((await agent.untilProblem("server-untrusted")).message).toContain("kept what works");
    await untilRenewals(agent, 2);
    expect((await agent.status()).ready).toBe(true);
  });
});
