import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { createPrivateKey, generateKeyPairSync, randomBytes, sign } from "node:crypto";
import { connect } from "node:net";
import { join } from "node:path";
import { REPOSITORY } from "../../../build/compile.ts";
import { buildImageArchive, imageName } from "../../../build/image.ts";
import { version } from "../../../package.json";
import { binary, limpet } from "../../support/agent.ts";
import { nodePath } from "../../support/api.ts";
import { ask } from "../../support/callers.ts";
import { tempDir } from "../../support/cleanup.ts";
import { Cluster } from "../../support/cluster.ts";
import { FAST, untilRenewals } from "../../support/device.ts";
import { advertised, GATEWAY_NAME, Gateway, hideBehindNat, withGatewayName } from "../../support/gateway.ts";
import { Host } from "../../support/host.ts";
import { Network } from "../../support/network.ts";
import { agentOptions, container, isReady, startSite, staying } from "../../support/pods.ts";
import { Child, lastLines, must, plainEnv } from "../../support/process.ts";
import { GO_ARCH, lacksRoot, program } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

const PRIVATE = "192.168.8.2";

describe.skipIf(lacksRoot("the gateway"))("the gateway", () => {
  let network: Network;
  let cluster: Cluster;
  let gateway: Gateway;
  let place, one, two, hub;

  /** A device with a pod that prints and serves the device's name. */
  async function startDevice(flags: string[], { isHidden = true, hasToken = false } = {}) {
    const { name, tokens } = cluster.takeTokenNode();
    const host = await Host.start({ network, name });
    if (isHidden) await hideBehindNat(host, PRIVATE);
    const own = [...FAST, ...(isHidden ? [`--node-ip=${PRIVATE}`] : []), ...flags];
    const { agent, site } = await startSite(cluster, host, {
      ...agentOptions({}, own),
      ...(hasToken && { kubeconfig: cluster.kubeconfig({ token: tokens[0] }) }),
    });
    const web = `mkdir /tmp/www; echo ${host.name} | tee /tmp/www/index.html; httpd -p 8080 -h /tmp/www`;
    const pod = await site.run(
      "web",
      { containers: [container({ command: staying(web), ports: [{ containerPort: 8080 }] })] },
      { labels: { app: "web" } },
    );
    const args = (rest: string[]) => [`--namespace=${site.namespace}`, ...rest];
    return {
      ...{ host, agent, site, pod, name: host.name, args },
      kubectl: (...rest: string[]) => cluster.kubectl(args(rest)),
      background: async (...rest: string[]) => new Child(await cluster.kubectlCommand(args(rest)), { env: plainEnv() }),
      tryLogs: () => cluster.tryKubectl(args(["logs", "web"]), { timeoutMs: 30_000 }),
    };
  }

  const untilLogsWork = (device) =>
    device.agent.until("kubectl logs to work", async () =>
      (await device.tryLogs()).stdout.startsWith(`${device.name}\n`),
    );
  const podLog = () => cluster.kubectl(["logs", "--namespace=limpet-system", "deployment/limpet-gateway"]);
  const portOf = async (device) => (await advertised(cluster, device.name)).port;
  const calls = (result: string) => gateway.metric(`calls_total{result="${result}"}`);
  const onceCheck = async (device, ...flags: string[]) =>
    JSON.parse((await device.agent.run(["--once", "--output=json", ...flags])).stdout).checks.find(
      ({ name }) => name === "gateway",
    );

  beforeAll(async () => {
    network = await Network.create();
    place = await withGatewayName(network);
    cluster = await Cluster.start({ network: place });
    gateway = await (await Gateway.prepare(cluster, place)).start();
    [one, two, hub] = await Promise.all([
      startDevice([gateway.flag]),
      startDevice([gateway.flag], { hasToken: true }),
      startDevice([], { isHidden: false }),
    ]);
    await Promise.all([one, two].map(untilLogsWork));
  });

  afterAll(async () => {
    await Promise.all([one, two, hub].map((device) => device?.host.powerCut()));
    await gateway?.process.stop();
    await cluster?.stop();
    await network?.stop();
  });

  test.concurrent("the Node advertises the gateway and a port of its own, and pods keep the device's address", async () => {
    const { status } = await cluster.api.get(nodePath(one.name));
    expect(status.addresses.map(({ type, address }) => `${type} ${address}`)).toEqual([
      `InternalIP ${GATEWAY_NAME}`,
      `InternalIP ${PRIVATE}`,
      `Hostname ${GATEWAY_NAME}`,
      `Hostname ${one.name}`,
    ]);
    expect([await portOf(one), await portOf(two)].sort()).toEqual([40000, 40001]);
    expect([one.pod.status.hostIP, (await two.site.get("web")).status.hostIP]).toEqual([PRIVATE, PRIVATE]);
    expect((await one.agent.status()).problems).toEqual([]);
    // The device is out of reach, or these tests would prove nothing.
    await expect(network.sh(`timeout 1 bash -c 'echo >/dev/tcp/${one.host.wire.address}/10250'`)).rejects.toThrow(
      "124",
    );
  });

  test.concurrent.each(["true", "false"])("exec and cp reach each device, with WebSockets %s", async (webSockets) => {
    const env = plainEnv({ KUBECTL_REMOTE_COMMAND_WEBSOCKETS: webSockets });
    const folder = tempDir("cp");
    const content = randomBytes(3_000_000);
    await Bun.write(join(folder, "sent"), content);
    for (const { name, args } of [one, two]) {
      const kubectl = (...rest: string[]) => cluster.kubectl(args(rest), { env });
      expect(await kubectl("exec", "web", "--", "cat", "/tmp/www/index.html")).toBe(`${name}\n`);
      await kubectl("cp", join(folder, "sent"), `web:/tmp/${webSockets}`);
      await kubectl("cp", `web:/tmp/${webSockets}`, join(folder, name));
      expect(content.equals(await Bun.file(join(folder, name)).bytes())).toBe(true);
    }
    expect((await cluster.tryKubectl(one.args(["exec", "web", "--", "sh", "-c", "exit 7"]), { env })).exitCode).toBe(7);
  });

  test.concurrent("logs -f, attach, port-forward and metrics reach each device", async () => {
    for (const device of [one, two]) {
      const follower = await device.background("logs", "-f", "web");
      const attached = await device.background("attach", "web");
      const forwarder = await device.background("port-forward", "web", ":8080");
      await device.agent.until("both to show new output", async () => {
        await device.site.exec(device.pod, "echo later >/proc/1/fd/1");
        return follower.stdout.includes("later") && attached.stdout.includes("later");
      });
      const port = await until("the forwarded port", () => /127.0.0.1:(\d+)/.exec(forwarder.stdout)?.[1]);
      expect(await (await fetch(`http://127.0.0.1:${port}`)).text()).toBe(`${device.name}\n`);
      const metrics = await cluster.api.text(`${nodePath(device.name)}/proxy/metrics/resource`);
      expect(metrics).toContain(`namespace="${device.site.namespace}"`);
      await Promise.all([follower, attached, forwarder].map((child) => child.stop()));
    }
    await one.agent.until("the account", async () => (await one.agent.status()).bytes.byPurpose.gateway > 10_000);
  });

  test.concurrent("the node API still refuses a caller that it does not know", async () => {
    expect((await ask(await network.expose(await portOf(one)), "/pods")).status).toBe(401);
  });

  test.concurrent("only a node's own key takes its port, and a proof counts once", async () => {
    const keyOf = async ({ agent }) => createPrivateKey(await Bun.file(join(agent.rootDir, "pki/gateway.key")).text());
    async function proof(action: string, node: string, key) {
      const { nonce } = await (await gateway.get("/v1/challenge")).json();
      const signature = sign("sha256", Buffer.from(`limpet gateway ${action} ${node} ${nonce}`), key).toString(
        "base64",
      );
      return { "limpet-node": node, "limpet-nonce": nonce, "limpet-signature": signature };
    }
    const own = await proof("check", one.name, await keyOf(one));
    expect((await gateway.get("/v1/check", own)).status).toBe(200);
    const refused = await Promise.all([
      gateway.get("/v1/check", own),
      gateway.get("/v1/wait", await proof("check", one.name, await keyOf(one))),
      gateway.get("/v1/wait", await proof("wait", one.name, await keyOf(two))),
      gateway.get(
        "/v1/wait",
        await proof("wait", hub.name, generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey),
      ),
      gateway.get("/v1/wait", { "limpet-node": one.name }),
    ]);
    expect(refused.map(({ status }) => status)).toEqual([409, 409, 409, 409, 409]);
    expect((await one.tryLogs()).stdout).toStartWith(one.name);
  });

  test.concurrent("a reader that stalls loses nothing, though the command has ended", async () => {
    const kubectl = await cluster.kubectlCommand(two.args(["exec", "web", "--", "head", "-c", "3000000", "/dev/zero"]));
    expect(await must(["sh", "-c", '"$@" | (sleep 11; wc -c)', "sh", ...kubectl], { env: plainEnv() })).toBe(
      "3000000\n",
    );
  });

  test.concurrent("the real kube-proxy serves NodePorts on such a device, in both modes", async () => {
    const { spec } = await two.site.add("services", "web", {
      spec: { type: "NodePort", selector: { app: "web" }, ports: [{ port: 80, targetPort: 8080 }] },
    });
    const fetchPage = () =>
      two.host.sh(`timeout 2 busybox wget -qO- http://${PRIVATE}:${spec.ports[0].nodePort}/ || true`);
    const command = [await program("kube-proxy"), `--kubeconfig=${cluster.innerKubeconfig}`];
    // These would be set for the whole machine, or are not this test's business.
    const quiet = ["max-per-core=0", "tcp-timeout-established=0", "tcp-timeout-close-wait=0"].map(
      (it) => `--conntrack-${it}`,
    );
    for (const mode of ["iptables", "nftables"]) {
      expect(await fetchPage()).toBe("");
      const proxy = await two.host.spawn([...command, ...quiet, `--proxy-mode=${mode}`, "--oom-score-adj=0", "--v=1"]);
      await until(`the NodePort in ${mode} mode`, async () => (await fetchPage()) === two.name, {
        explain: () => lastLines(proxy.output),
      });
      expect(proxy.output).toContain(`NodeIPs=["${PRIVATE}"]`);
      await proxy.stop();
      await two.host.run([...command, "--cleanup"]);
    }
  });

  test.concurrent("the release's image and the printed manifest make a pod that is ready", async () => {
    await hub.host.containerd.ctr(
      "images",
      "import",
      await buildImageArchive(await binary(), version, GO_ARCH, tempDir()),
    );
    // In place of kube-proxy and the Service of the API server, which this control plane does not keep.
    await hub.host.sh(`iptables -t nat -A OUTPUT -d 10.96.0.1 -p tcp -j DNAT --to ${cluster.host}:${cluster.port}`);
    const { address } = hub.host.wire;
    const flags = [`--image=${imageName(version)}`, `--advertise-address=${address}`, `--node=${hub.name}`];
    const { stdout, stderr } = await limpet(["gateway", "manifest", ...flags]);
    expect(stderr).toContain("kube-proxy");
    await cluster.kubectl(["apply", "-f", "-"], { stdin: stdout });
    await until(
      "the gateway's pod",
      async () => (await cluster.api.list("/api/v1/namespaces/limpet-system/pods")).some(isReady),
      {
        explain: podLog,
      },
    );
    expect(await podLog()).not.toContain("ERROR");
  });

  test("a node with no runtime is reached from behind NAT, and opens no port", async () => {
    await using host = await Host.start({ network, runtime: false });
    await hideBehindNat(host, PRIVATE);
    const agent = await host.startAgent(cluster, { flags: [gateway.flag, `--node-ip=${PRIVATE}`] });
    const status = () => cluster.kubectl(["get", "--raw", `/api/v1/nodes/${host.name}/proxy/status`]);
    await agent.until(
      "the gateway to be advertised",
      async () => (await advertised(cluster, host.name)).address === GATEWAY_NAME,
    );
    expect(JSON.parse(await agent.until("its status to be served", status)).node.name).toBe(host.name);
    expect(await host.sh("ss -Hltn")).not.toContain(":10250");
    await agent.stop();
    await cluster.api.delete(nodePath(host.name));
  }, 120_000);

  test("--once checks the whole path, with the agent and without, and a restart keeps the port", async () => {
    const before = await advertised(cluster, one.name);
    const passed = { status: "ok", detail: expect.stringContaining(`a call to ${GATEWAY_NAME}:${before.port} came`) };
    expect(await onceCheck(one)).toMatchObject(passed);
    await one.agent.stop("SIGKILL");
    expect((await one.tryLogs()).stderr).toMatch(/reset|EOF|broken pipe/);
    expect(await onceCheck(one)).toMatchObject(passed);
    await one.agent.start();
    await untilLogsWork(one);
    expect(await advertised(cluster, one.name)).toEqual(before);
  });

  test("a device that vanishes gives an error, even on a tunnel that is reused, and a new NAT mapping heals", async () => {
    await Promise.all([one, two].map(untilLogsWork));
    const offline = async () => {
      await one.host.wire.cut();
      // With no error from the gateway, kubectl would be killed after 30 s.
      expect((await one.tryLogs()).exitCode).toBe(1);
      const before = await calls("offline");
      expect((await one.tryLogs()).exitCode).toBe(1);
      expect(await calls("offline")).toBeGreaterThan(before);
      await one.host.wire.heal();
      await untilLogsWork(one);
    };
    const remapped = async () => {
      const sockets = await two.host.sh(`ss -Htn state established dst ${network.address}`);
      const ports = [...sockets.matchAll(/:(\d+)\s+\S+:\d+\s*$/gm)].map(([, port]) => port);
      for (const side of ["sport", "dport"]) await two.host.wire.filter(`tcp ${side} { ${ports} } drop`);
      await untilLogsWork(two);
    };
    await Promise.all([offline(), remapped()]);
  });

  test("a scan wakes a device only a few times, and does not keep the API server out", async () => {
    const port = await network.expose(await portOf(one), "127.0.0.1");
    const knock = (text: string) =>
      new Promise((closed) =>
        connect(port, "127.0.0.1")
          .on("error", () => {})
          .on("close", closed)
          .resume()
          .write(text),
      );
    const before = await calls("tunnelled");
    for (let round = 0; round < 3; round++) {
      await Promise.all(
        Array.from({ length: 15 }, () => [knock("GET / HTTP/1.0\r\n\r\n"), knock("\x16 is how TLS starts")]).flat(),
      );
    }
    expect((await calls("tunnelled")) - before).toBe(8);
    // Authorized calls cost nothing of the allowance, which is 16.
    const many = Array.from({ length: 20 }, () => one.kubectl("exec", "web", "--", "echo", "in"));
    expect(new Set(await Promise.all(many))).toEqual(new Set(["in\n"]));
  });

  test("an absent gateway is a problem that spares the heartbeat, and restarts keep the ports", async () => {
    const before = await Promise.all([one, two].map(portOf));
    const assigned = await gateway.metric('ports{state="assigned"}');
    await gateway.process.stop("SIGKILL");
    const { reconnects } = (await one.agent.status()).connection;
    const found = await one.agent.untilProblem("gateway-unavailable");
    expect(found).toMatchObject({ severity: "warning", message: expect.stringContaining("connection refused") });
    expect(await onceCheck(one)).toMatchObject({ status: "fail", problem: { code: "gateway-unavailable" } });
    await untilRenewals(one.agent, 1);
    expect((await one.agent.status()).connection.reconnects).toEqual(reconnects);
    await gateway.start();
    expect(await gateway.metric('ports{state="assigned"}')).toBe(assigned);
    await Promise.all([one, two].map(untilLogsWork));
    await cluster.stopApiServer();
    await cluster.startApiServer();
    await Promise.all([one, two].map(untilLogsWork));
    expect(await Promise.all([one, two].map(portOf))).toEqual(before);
    await one.agent.until("no problem", async () => (await one.agent.status()).problems.length === 0);
  });

  test.each([
    ["the same address", () => ({ address: network.address })],
    ["its own address", () => ({})],
  ])("exec works beside a second gateway behind the Service, which advertises %s", async (_, options) => {
    {
      await using replica = await gateway.replica(network);
      await replica.start(options());
      // The devices open their streams anew, on either gateway.
      await gateway.process.stop();
      await gateway.start();
      await Promise.all([one, two].map(untilLogsWork));
      for (let round = 0; round < 5; round++) expect(await one.kubectl("exec", "web", "--", "echo", "in")).toBe("in\n");
    }
    await one.agent.until("the first gateway", async () => (await gateway.metric("devices")) === 2);
    await Promise.all([one, two].map(untilLogsWork));
  });

  test("the manual's Prometheus job scrapes a device through the gateway", async () => {
    const page = await Bun.file(join(REPOSITORY, "docs/health.md")).text();
    const [job] = Bun.YAML.parse(/```yaml\n(scrape_configs:[^`]*)```/.exec(page)[1]).scrape_configs;
    const folder = tempDir("prometheus");
    const admin = await cluster.ca.issue("O=system:masters, CN=prometheus");
    await Promise.all([Bun.write(`${folder}/cert`, admin.cert), Bun.write(`${folder}/key`, admin.key)]);
    // Debian's Prometheus cannot discover Nodes, so it is given what that would find. Nor is there a service account.
    const { address, port } = await advertised(cluster, one.name);
    job.static_configs = [{ targets: [`${address}:${port}`], labels: { __meta_kubernetes_node_name: one.name } }];
    job.kubernetes_sd_configs = undefined;
    job.authorization = undefined;
    Object.assign(job.tls_config, { cert_file: `${folder}/cert`, key_file: `${folder}/key` });
    await Bun.write(`${folder}/config`, JSON.stringify({ global: { scrape_interval: "3s" }, scrape_configs: [job] }));
    const flags = [
      `--config.file=${folder}/config`,
      `--storage.tsdb.path=${folder}/data`,
      "--web.listen-address=127.0.0.1:9090",
    ];
    const prometheus = new Child(place.wrap(["prometheus", ...flags]));
    const query = new URLSearchParams({ query: `container_memory_working_set_bytes{pod="web", node="${one.name}"}` });
    const url = `http://127.0.0.1:${await network.expose(9090, "127.0.0.1")}/api/v1/query?${query}`;
    const scraped = async () => (await (await fetch(url)).json()).data.result[0];
    const { metric } = await until("a scrape", scraped, { explain: () => lastLines(prometheus.output) }).finally(() =>
      prometheus.stop(),
    );
    expect(metric.namespace).toBe(one.site.namespace);
  });

  test("--once on a new device stores no port, unless it may write", async () => {
    const agent = await hub.host.prepareAgent(cluster, { name: "new", rootDir: tempDir(), flags: [gateway.flag] });
    const ports = () => gateway.metric('ports{state="assigned"}');
    const before = await ports();
    expect(await onceCheck({ agent })).toMatchObject({ status: "ok", detail: expect.stringContaining("--write") });
    expect(await ports()).toBe(before);
    expect((await onceCheck({ agent }, "--write")).detail).toContain("came through");
    expect(await ports()).toBe(before + 1);
  });

  test("a Node that is deleted loses its tunnels, and gets its port back with a new key", async () => {
    const published = async () =>
      (await cluster.api.get(nodePath(two.name))).metadata.annotations["limpet/gateway-key"];
    const [port, key] = [await portOf(two), await published()];
    const follower = await two.background("logs", "-f", "web");
    await until("the log", () => follower.stdout);
    await cluster.api.delete(nodePath(two.name));
    await until("the follower to end", () => !follower.running);
    await two.agent.until("the port", async () => (await portOf(two)) === port);
    expect(await published()).not.toBe(key);
    expect(await cluster.api.text(`${nodePath(two.name)}/proxy/healthz`)).toBe("ok");
  });

  test("the manifest's pod gives the log of a device that accepts no connection", async () => {
    const { address } = hub.host.wire;
    await one.agent.stop();
    await one.agent.start(["--gateway=limpet-system/limpet-gateway:8099"]);
    await one.agent.until("the pod's address", async () => (await advertised(cluster, one.name)).address === address);
    await untilLogsWork(one);
    expect((await one.site.get("web")).status.hostIP).toBe(PRIVATE);
    expect(await podLog()).toContain(`port assigned node=${one.name} port=20000`);
  });
});
