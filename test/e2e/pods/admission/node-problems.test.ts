/** What a node gets right with no setting: its addresses, its version, and word of what is lacking. */
import { describe, expect, test } from "bun:test";
import { connect } from "node:tls";
import { Agent } from "../../../support/agent.ts";
import { nodePath } from "../../../support/api.ts";
import { Cluster } from "../../../support/cluster.ts";
import { Host } from "../../../support/host.ts";
import { agentOptions, podCluster, ROOMY, Site, startSite } from "../../../support/pods.ts";
import { lacksRoot } from "../../../support/tools.ts";
import { until } from "../../../support/wait.ts";

const ADMISSION = "/apis/admissionregistration.k8s.io/v1";
const internalIps = ({ status }) =>
  status.addresses.filter(({ type }) => type === "InternalIP").map(({ address }) => address);

/** A balancer on the device itself. Gives the URL of the API server through it. */
async function balancerOn(host, cluster, address) {
  const script = `const net = require("node:net");
    net.createServer((near) => {
      const far = net.connect(${cluster.port}, "${cluster.host}");
      for (const socket of [near, far]) socket.on("error", () => {});
      near.pipe(far).pipe(near);
    }).listen(6443, "${address}", () => console.log("up"));`;
  const child = await host.spawn([process.execPath, "--eval", script]);
  await until("the balancer", () => child.output.includes("up"));
  return `https://${address.includes(":") ? `[${address}]` : address}:6443`;
}

describe.skipIf(lacksRoot("a node's defaults")).concurrent("with no setting", () => {
  test("the address is the default route's behind a balancer on loopback, offline too, and follows IPv6", async () => {
    const { network, cluster } = await podCluster();
    await using host = await Host.start({ network });
    await host.sh(`echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6
      ip addr add fd00:77::2/64 dev eth0 nodad; ip -6 route add default via fd00:77::1
      ip link add aside type bridge; ip link set aside up; ip addr add 10.5.0.1/24 dev aside; ip addr add fd00:5::1/64 dev aside nodad`);
    const agent = await host.startAgent(cluster, { ...agentOptions(), server: "https://127.0.0.1:6443" });
    await agent.untilProblem("connection-refused");
    expect((await agent.status()).node.addresses).toEqual([host.wire.address]);
    await balancerOn(host, cluster, "127.0.0.1");
    await agent.untilReady();
    const site = await Site.create(cluster, host, agent);
    expect((await site.run("near", { hostNetwork: true })).status.podIP).toBe(host.wire.address);
    expect(await cluster.kubectl(["-n", site.namespace, "exec", "near", "--", "hostname"])).toContain(host.name);

    const restarted = async (flags, ips) => {
      await agent.stop();
      await agent.start(flags);
      await agent.until(`${ips}`, async () =>
        Bun.deepEquals(internalIps(await cluster.api.get(nodePath(host.name))), ips),
      );
      await site.untilPod(
        "near",
        `to have ${ips}`,
        ({ status }) => status.podIPs.map(({ ip }) => ip).join() === ips.join(),
      );
    };
    await restarted(["--node-ip=::,0.0.0.0"], ["fd00:77::2", host.wire.address]);
    const server = await balancerOn(host, cluster, "fd00:5::1");
    const kubeconfig = await cluster.nodeKubeconfig(host.name, { server });
    await Bun.write(agent.kubeconfigFile, kubeconfig.replace(/^( *)server:.*$/m, "$&\n$1tls-server-name: localhost"));
    await restarted([], ["fd00:5::1"]);
  }, 180_000);

  test("a --node-ip that no interface has is a warning, until one has it", async () => {
    const { network, cluster } = await podCluster();
    await using host = await Host.start({ network, runtime: false });
    const flags = ["--node-ip=10.5.0.1,FD00:5:0::1", "--node-status-update-frequency=1s"];
    const agent = await host.startAgent(cluster, { flags });
    await agent.untilReady();
    const once = async () => JSON.parse((await agent.run(["--once", "--output=json"])).stdout);
    const warning = { code: "node-ip-not-found", remedy: expect.stringContaining("--node-ip") };
    expect(await agent.untilProblem(warning.code)).toMatchObject(warning);
    const { ok, checks } = await once();
    expect([ok, checks[0]]).toMatchObject([true, { status: "warn", problem: warning }]);
    expect(internalIps(await cluster.api.get(nodePath(host.name)))).toEqual(["10.5.0.1", "fd00:5::1"]);

    await host.sh("ip addr add 10.5.0.1/24 dev eth0");
    await agent.until("only the other to be named", async () =>
      (await agent.status()).problems[0].message.includes("gives fd00:5::1,"),
    );
    await host.sh("echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6; ip addr add fd00:5::1/64 dev eth0 nodad");
    await agent.until("no problem", async () => (await agent.status()).problems.length === 0);
    expect((await once()).checks[0].status).toBe("ok");
  }, 180_000);

  test("a domain that join had to assume is a warning once a pod needs it, until it is confirmed", async () => {
    const { network } = await podCluster();
    await using cluster = await Cluster.start({ network });
    const spec = { clusterIP: "10.96.0.53", ports: [{ port: 53 }] };
    await cluster.api.create("/api/v1/namespaces/kube-system/services", { metadata: { name: "kube-dns" }, spec });
    await using host = await Host.start({ network });
    const agent = await host.prepareAgent(cluster, { kubeconfig: false, config: ROOMY });
    const joined = async (...flags) => (await agent.run([...cluster.joinArgs(), ...flags])).stdout;
    for (const _ of ["first", "again"]) expect(await joined()).toContain("join again with --cluster-domain");
    await agent.start();
    const site = await Site.create(cluster, host, agent);
    await site.run("own", { dnsPolicy: "Default" });
    expect((await agent.status()).problems).toEqual([]);
    expect(await site.exec(await site.run("first"), "cat /etc/resolv.conf")).toContain(" svc.cluster.local ");
    expect((await agent.untilProblem("cluster-domain-assumed")).remedy).toContain("clusterDomain");

    expect(await joined("--cluster-domain=cluster.local")).not.toContain("does not publish");
    await agent.stop();
    await agent.start();
    await site.run("second");
    expect((await agent.status()).problems).toEqual([]);
  }, 180_000);

  test("pods that lack the cluster's DNS, and statuses that are refused, are problems", async () => {
    const { network, cluster } = await podCluster();
    await using host = await Host.start({ network });
    await host.sh(`echo nameserver 127.0.0.53 >/etc/resolv.conf; mkdir -p /run/systemd/resolve
      printf 'nameserver fe80::1%%eth0\\nnameserver 10.77.0.1\\n' >/run/systemd/resolve/resolv.conf`);
    const tlsCipherSuites = ["TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384"];
    const { agent, site } = await startSite(cluster, host, agentOptions({ clusterDNS: [], tlsCipherSuites }));
    const pod = await site.run("own", { dnsPolicy: "Default" });
    expect(await site.exec(pod, "cat /etc/resolv.conf")).toBe("nameserver 10.77.0.1");
    expect((await agent.status()).problems).toEqual([]);
    await site.create("first");
    expect((await agent.untilProblem("cluster-dns-missing")).remedy).toContain("clusterDNS");

    const socket = connect({
      host: "127.0.0.1",
      port: await host.expose(10250),
      maxVersion: "TLSv1.2",
      rejectUnauthorized: false,
    });
    await new Promise((resolve, reject) => socket.on("secureConnect", resolve).on("error", reject));
    expect(socket.getCipher().name).toBe("ECDHE-ECDSA-AES256-GCM-SHA384");
    socket.destroy();

    const metadata = { name: host.name };
    const rule = {
      apiGroups: [""],
      apiVersions: ["v1"],
      operations: ["UPDATE"],
      resources: ["pods/status", "nodes/status"],
    };
    const validations = [{ expression: `request.userInfo.username != "system:node:${host.name}"` }];
    await cluster.api.create(`${ADMISSION}/validatingadmissionpolicies`, {
      metadata,
      spec: { matchConstraints: { resourceRules: [rule] }, validations },
    });
    const binding = { metadata, spec: { policyName: host.name, validationActions: ["Deny"] } };
    await cluster.api.create(`${ADMISSION}/validatingadmissionpolicybindings`, binding);
    const refused = async (what) =>
      (await agent.status()).problems.some(({ code, message }) => code === "request-refused" && message.includes(what));
    await agent.until("the Node's refusal", async () => {
      await cluster.api.patch(`${nodePath(host.name)}/status`, { status: { capacity: { pods: "1" } } });
      return Bun.sleep(500).then(() => refused("/nodes/"));
    });
    await site.create("unheard");
    await agent.until("the pod's refusal", () => refused("/pods/unheard"));
    await cluster.api.delete(`${ADMISSION}/validatingadmissionpolicies/${host.name}`);
  }, 180_000);
});

test.concurrent("the version follows the server's through an upgrade, and a cloud's addresses are left alone", async () => {
  const apiServerFlags = ["--emulated-version=1.32"];
  await using cluster = await Cluster.start({ controllers: false, apiServerFlags });
  await using agent = await Agent.start(cluster, { flags: ["--cloud-provider=external"] });
  const reports = (version) =>
    agent.until(version, async () => {
      const node = await cluster.api.get(nodePath(agent.name));
      return node.status.nodeInfo.kubeletVersion.startsWith(`${version}+limpet.`) && node;
    });
  expect((await reports("v1.32.0")).spec.taints.map(({ key }) => key)).toContain(
    "node.cloudprovider.kubernetes.io/uninitialized",
  );
  await agent.stop();
  await cluster.api.patch(`${nodePath(agent.name)}/status`, {
    status: { addresses: [{ type: "InternalIP", address: "10.9.9.9" }] },
  });
  await cluster.stopApiServer();
  apiServerFlags.pop();
  await cluster.startApiServer();
  await agent.start();
  expect(internalIps(await reports("v1.34.0"))).toEqual(["10.9.9.9"]);
}, 180_000);
