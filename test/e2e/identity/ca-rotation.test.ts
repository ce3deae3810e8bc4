import { describe, expect, test } from "bun:test";
import { X509Certificate } from "node:crypto";
import { join } from "node:path";
import { CSRS, nodePath } from "../../support/api.ts";
import { ask } from "../../support/callers.ts";
import { tempDir } from "../../support/cleanup.ts";
import { Cluster } from "../../support/cluster.ts";
import { FAST, replaceFile } from "../../support/device.ts";
import { Host } from "../../support/host.ts";
import { Network } from "../../support/network.ts";
import { Authority } from "../../support/pki.ts";
import { lacksRoot } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

const FOLLOW = "--ca-config-map=kube-system/limpet-ca";

describe.skipIf(lacksRoot("a change of the cluster's CA"))("a change of the cluster's CA", () => {
  test("in the manual's order keeps a device that is on, one that is off for part of it, and one that loses power", async () => {
    const next = await Authority.create();
    const dir = tempDir("pki");
    await using network = await Network.create();
    await using cluster = await Cluster.start({ network });
    const old = cluster.ca;
    await using onHost = await Host.start({ network });
    await using offHost = await Host.start({ network, runtime: false });
    await using cutHost = await Host.start({ network, runtime: false });
    const [on, off, cut] = await Promise.all(
      [onHost, offHost, cutHost].map(async (host) => {
        const agent = await host.prepareAgent(cluster, { kubeconfig: false, flags: FAST });
        expect(await agent.run(cluster.joinArgs())).toMatchObject({ exitCode: 0 });
        await agent.start([FOLLOW]);
        await agent.untilReady();
        return agent;
      }),
    );

    /** Returns the label's value, worked out as the manual says. */
    async function publish(...cas) {
      const file = await replaceFile(join(dir, "bundle.pem"), cas.map(({ cert }) => cert).join(""));
      const create = ["-n", "kube-system", "create", "configmap", "limpet-ca", `--from-file=ca.crt=${file}`];
      const stdin = await cluster.kubectl([...create, "--dry-run=client", "-o", "yaml"]);
      await cluster.kubectl(["apply", "-f", "-"], { stdin });
      return (await Bun.$`sha256sum ${file} | cut -c1-12`.text()).trim();
    }
    const labelsOf = async (agent) => (await cluster.api.get(nodePath(agent.name))).metadata.labels;
    const untilHas = (agent, id, issuer = "first") =>
      agent.until(`${id} and ${issuer}`, async () => {
        const labels = await labelsOf(agent);
        return labels["limpet/ca-bundle"] === id && labels["limpet/issuer"] === issuer;
      });
    const callerGets = async (ca) =>
      (await ask(await onHost.expose(10250), "/healthz", await ca.issue("O=system:masters, CN=caller"))).status;
    const caCheck = async () =>
      JSON.parse((await on.run(["--once", "--output=json", FOLLOW])).stdout).checks.find(
        ({ name }) => name === "ca-bundle",
      );

    // The Role is the remedy's.
    const { remedy } = await on.untilProblem("ca-bundle-unusable");
    expect(await caCheck()).toMatchObject({ status: "warn", problem: { remedy } });
    for (const command of remedy.replace("Run: ", "").split(" && ")) await cluster.kubectl(command.split(" ").slice(1));
    const first = await publish(old);
    for (const agent of [on, off, cut]) await untilHas(agent, first);

    await publish(next);
    await on.until("a refusal", async () => /no CA that verifies/.test((await on.status()).problems[0]?.message));
    expect((await caCheck()).problem.message).toContain("no CA that verifies");
    expect([await callerGets(old), await callerGets(next)]).toEqual([200, 401]);

    await off.stop();
    await cluster.useCas({ server: old, signer: old, clients: [old, next] });
    const both = await publish(old, next);
    await untilHas(on, both);
    await until("the new CA's callers", async () => (await callerGets(next)) === 200);
    expect(await cluster.kubectl(["get", "nodes", "-l", `limpet/ca-bundle!=${both}`, "-o", "name"])).toContain(
      off.name,
    );

    await cluster.useCas({ server: old, signer: next, clients: [old, next] });
    const requests = async () => (await cluster.api.list(CSRS)).filter(({ spec }) => spec.username.endsWith(cut.name));
    const nextFirst = await publish(next, old);
    await until("a request for a certificate", async () => (await requests()).length > 0, { intervalMs: 10 });
    await cutHost.powerCut();
    await cutHost.boot();
    for (const agent of [off, cut]) await agent.start([FOLLOW]);
    for (const agent of [on, off, cut]) await untilHas(agent, nextFirst);
    const stored = new X509Certificate(await Bun.file(join(cut.rootDir, "pki/kubelet-client-current.pem")).text());
    expect(stored.verify(new X509Certificate(next.cert).publicKey)).toBe(true);

    await off.stop();
    await cluster.useCas({ server: next, signer: next, clients: [next] });
    await off.start([FOLLOW]);
    const last = await publish(next);
    for (const agent of [on, off, cut]) {
      await untilHas(agent, last);
      await agent.untilReady();
      await agent.until("no problem", async () => (await agent.status()).problems.length === 0);
    }
    expect([await callerGets(old), await callerGets(next)]).toEqual([401, 200]);
    expect(await caCheck()).toMatchObject({ status: "ok", detail: expect.stringContaining(last) });

    await cluster.useCas({ server: old, signer: next, clients: [next] });
    await on.untilProblem("server-untrusted");
  }, 600_000);
});
