import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { createHash, randomBytes, X509Certificate } from "node:crypto";
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import type { Agent } from "../support/agent.ts";
import { CSRS, nodePath } from "../support/api.ts";
import { type Asking, ask, servedCertificate } from "../support/callers.ts";
import { tempDir } from "../support/cleanup.ts";
import { type Cluster, uniqueName } from "../support/cluster.ts";
import { Host } from "../support/host.ts";
import { Authority } from "../support/pki.ts";
import { agentOptions, container, mainStatus, podCluster, Site, staying } from "../support/pods.ts";
import { freePort } from "../support/ports.ts";
import { Child, must, plainEnv } from "../support/process.ts";
import { lacksRoot } from "../support/tools.ts";

const PORT = 10333;

describe.skipIf(lacksRoot("the node API"))("the node API", () => {
  let cluster: Cluster;
  let host: Host;
  let agent: Agent;
  let site: Site;
  let port: number;
  let publicCa: Authority;

  const inSite = (args: string[]) => [`--namespace=${site.namespace}`, ...args];
  const kubectl = (...args: string[]) => cluster.kubectl(inSite(args));
  const background = async (...args: string[]) =>
    new Child(await cluster.kubectlCommand(inSite(args)), { env: plainEnv() });
  const statusOf = async (path: string, asking: Asking = {}) => (await ask(port, path, asking)).status;
  const openFiles = async () => (await readdir(`/proc/${agent.process.pid}/fd`)).length;
  const print = (pod: string, script: string) => kubectl("exec", pod, "--", "sh", "-c", `(${script}) >/proc/1/fd/1`);

  async function restart(...flags: string[]) {
    await agent.stop();
    await agent.start(flags);
    await agent.untilReady();
  }

  async function grant(subject: object, verb: string, resource: string) {
    const rbac = "/apis/rbac.authorization.k8s.io/v1";
    const metadata = { name: uniqueName("role") };
    const rules = [{ apiGroups: [""], verbs: [verb], resources: [resource], resourceNames: [host.name] }];
    await cluster.api.create(`${rbac}/clusterroles`, { metadata, rules });
    await cluster.api.create(`${rbac}/clusterrolebindings`, {
      metadata,
      subjects: [subject],
      roleRef: { kind: "ClusterRole", ...metadata },
    });
  }

  beforeAll(async () => {
    const shared = await podCluster();
    cluster = shared.cluster;
    host = await Host.start({ network: shared.network });
    publicCa = await Authority.create("public");
    const env = { NODE_EXTRA_CA_CERTS: join(tempDir(), "public.crt") };
    await Bun.write(env.NODE_EXTRA_CA_CERTS, publicCa.cert);
    const config = {
      containerLogMaxSize: "100Ki",
      containerLogMaxFiles: 20,
      authorization: { webhook: { cacheUnauthorizedTTL: "0s" } },
    };
    agent = await host.startAgent(cluster, { ...agentOptions(config, [`--port=${PORT}`]), env });
    await agent.untilReady();
    site = await Site.create(cluster, host, agent);
    port = await host.expose(PORT);
    const web = "mkdir /tmp/www; echo served >/tmp/www/index.html; httpd -p 8080 -h /tmp/www; seq 3";
    await Promise.all([site.run("web", { containers: [container({ command: staying(web) })] }), site.run("talker")]);
  });

  afterAll(async () => {
    await agent?.stop("SIGKILL");
    await host?.powerCut();
  });

  test("is advertised in the Node's status", async () => {
    expect((await cluster.api.get(nodePath(host.name))).status.daemonEndpoints.kubeletEndpoint.Port).toBe(PORT);
  });

  test("gives kubectl logs each of its options", async () => {
    await site.untilOutput("web", /3/);
    expect(await kubectl("logs", "web")).toBe("1\n2\n3\n");
    expect(await kubectl("logs", "web", "--tail=2")).toBe("2\n3\n");
    expect(await kubectl("logs", "web", "--limit-bytes=3")).toBe("1\n2");
    expect(await kubectl("logs", "web", "--since=1h")).toBe("1\n2\n3\n");
    const stamped = await kubectl("logs", "web", "--tail=1", "--timestamps");
    expect(stamped).toMatch(/^\d{4}-\S+\.\d{9}\S+ 3\n$/);
    await Bun.sleep(2000);
    expect(await kubectl("logs", "web", "--since=1s")).toBe("");
    await print("web", "echo 4");
    await site.untilOutput("web", /4/);
    const between = new Date(Date.parse(stamped.split(" ")[0] ?? "") + 1500).toISOString();
    expect(await kubectl("logs", "web", `--since-time=${between}`)).toBe("4\n");
  });

  test("follows a log across rotation and split lines, and ends with the container", async () => {
    const follower = await background("logs", "-f", "talker");
    const long = `${"x".repeat(150_000)}\n`;
    await print("talker", "echo first");
    await agent.until("kubectl to follow", () => follower.stdout === "first\n");
    await print("talker", "head -c 150000 /dev/zero | tr '\\0' x");
    await agent.until("a rotation in the middle of a line", async () =>
      (await readdir(host.path("/var/log/pods"), { recursive: true })).some((name) => /talker.*0\.log\./.test(name)),
    );
    await print("talker", "echo; echo last");
    await agent.until("the last line", () => follower.stdout.endsWith("last\n"));
    expect(await kubectl("logs", "talker")).toBe(`first\n${long}last\n`);
    expect(await kubectl("logs", "talker", "--tail=2")).toBe(`${long}last\n`);

    await cluster.tryKubectl(inSite(["exec", "talker", "--", "kill", "1"]));
    expect([await follower.exited, follower.stdout]).toEqual([0, `first\n${long}last\n`]);
    await site.untilPod("talker", "to restart", (pod) => mainStatus(pod).restartCount === 1 && mainStatus(pod).ready);
    expect(await kubectl("logs", "talker", "--previous", "--tail=1")).toBe("last\n");
    expect(await kubectl("logs", "talker")).toBe("");
  });

  test("says why a container has no log", async () => {
    await site.create("stuck", { containers: [container({ image: "localhost/none:1", imagePullPolicy: "Never" })] });
    await site.untilWaiting("stuck", "ErrImageNeverPull");
    expect((await cluster.tryKubectl(inSite(["logs", "stuck"]))).stderr).toContain(
      "is waiting to start: ErrImageNeverPull",
    );
    expect((await cluster.tryKubectl(inSite(["logs", "web", "-p"]))).stderr).toContain("previous terminated container");
  });

  test.each(["true", "false"])("runs kubectl exec with stdin and an exit code (WebSockets %s)", async (webSockets) => {
    const args = inSite(["exec", "-i", "web", "--", "sh", "-c", "cat; echo 'a&b=c +%20' >&2; exit 7"]);
    const env = plainEnv({ KUBECTL_REMOTE_COMMAND_WEBSOCKETS: webSockets });
    const { exitCode, stdout, stderr } = await cluster.tryKubectl(args, { stdin: "in", env });
    expect([exitCode, stdout, stderr]).toEqual([7, "in", expect.stringContaining("a&b=c +%20\n")]);
  });

  test("gives kubectl exec -t a terminal of the caller's size", async () => {
    const command = await cluster.kubectlCommand(
      inSite(["exec", "-it", "web", "--", "sh", "-c", "until stty size | grep '33 111'; do sleep 0.1; done; tty"]),
    );
    const output: Buffer[] = [];
    const terminal = { cols: 111, rows: 33, data: (_, bytes) => void output.push(Buffer.from(bytes)) };
    const child = Bun.spawn(command, { env: plainEnv(), terminal, timeout: 60_000 });
    expect(await child.exited).toBe(0);
    await agent.until("the terminal's name", () => /33 111\s+\/dev\/pts\/\d/.test(output.join("")));
    child.terminal?.close();
  });

  test("copies a large file both ways with kubectl cp", async () => {
    const folder = tempDir();
    const bytes = randomBytes(20 << 20);
    await Bun.write(join(folder, "out"), bytes);
    await kubectl("cp", join(folder, "out"), "web:/tmp/file");
    await kubectl("cp", "web:/tmp/file", join(folder, "back"));
    expect(await must(["sha256sum", join(folder, "back")])).toStartWith(
      createHash("sha256").update(bytes).digest("hex"),
    );
  });

  test("attaches to a container's input and output", async () => {
    await site.run("echo", {
      containers: [container({ command: ["sh", "-c", "read a; echo got $a"], stdin: true, stdinOnce: true })],
    });
    expect(await cluster.kubectl(inSite(["attach", "-i", "echo"]), { stdin: "it\n" })).toContain("got it\n");
  });

  test("forwards a port, and keeps nothing open for clients that are killed", async () => {
    const before = await openFiles();
    const local = await freePort();
    const clients = await Promise.all([
      background("port-forward", "--address=127.0.0.1", "web", `${local}:8080`),
      background("exec", "web", "--", "sh", "-c", "echo up; sleep 3600"),
      background("logs", "-f", "web"),
    ]);
    await agent.until("each client to start", () => clients.every(({ stdout }) => stdout));
    expect(await (await fetch(`http://127.0.0.1:${local}/`)).text()).toBe("served\n");
    expect(await openFiles()).toBeGreaterThan(before);
    await Promise.all(clients.map((client) => client.stop()));
    await agent.until("their sockets and files to close", async () => (await openFiles()) <= before);
  });

  test("serves the pods, and figures in the form that metrics-server reads", async () => {
    const { items } = await cluster.api.get(`${nodePath(host.name)}/proxy/pods`);
    expect(items.map((pod) => pod.metadata.name)).toContain("web");
    const text = await cluster.api.text(`${nodePath(host.name)}/proxy/metrics/resource`);
    const labels = `{container="main",namespace="${site.namespace}",pod="web"}`;
    const sample = (series: string) =>
      text
        .split("\n")
        .find((line) => line.startsWith(`${series} `))
        ?.split(" ")
        .slice(1)
        .map(Number) ?? [];
    for (const name of ["cpu_usage_seconds_total", "memory_working_set_bytes"]) {
      for (const [value, atMs = 0] of [sample(`node_${name}`), sample(`container_${name}${labels}`)]) {
        expect(value).toBeGreaterThan(0);
        expect(Math.abs(atMs - Date.now())).toBeLessThan(120_000);
      }
    }
    const startedMs = Date.parse(mainStatus(await site.get("web")).state.running.startedAt);
    expect(Math.floor(sample(`container_start_time_seconds${labels}`)[0] ?? 0)).toBe(startedMs / 1000);
    expect(sample("resource_scrape_error")).toEqual([0]);
  });

  test("answers strangers with 401", async () => {
    const admin = "O=system:masters, CN=admin";
    const strangers: Asking[] = [
      {},
      { token: "not-a-token" },
      await (await Authority.create()).issue(admin),
      await publicCa.issue(admin),
      await cluster.ca.issue(admin, {
        notBefore: new Date(Date.now() - 7_200_000),
        notAfter: new Date(Date.now() - 3_600_000),
      }),
      await cluster.ca.issue(admin, { hosts: ["a-server"] }),
    ];
    for (const stranger of strangers) {
      for (const path of ["/pods", "/healthz", "/nothing"]) expect(await statusOf(path, stranger)).toBe(401);
      expect(
        await statusOf(`/exec/${site.namespace}/web/main?command=id&output=1`, { ...stranger, upgrade: true }),
      ).toBe(401);
    }
    expect(await statusOf("/pods", await cluster.ca.issue(admin))).toBe(200);
  });

  test("lets a caller do what RBAC grants on this Node, and nothing else", async () => {
    const logs = `/containerLogs/${site.namespace}/web/main`;
    const token = { token: (await kubectl("create", "token", "default")).trim() };
    const viewer = await cluster.ca.issue(`O=other, O=viewers-${host.name}, CN=vi`);
    for (const caller of [token, viewer]) expect(await statusOf("/metrics/resource", caller)).toBe(403);

    await grant({ kind: "ServiceAccount", name: "default", namespace: site.namespace }, "get", "nodes/metrics");
    await grant({ kind: "Group", name: `viewers-${host.name}` }, "get", "nodes/proxy");
    await agent.until("the token's grant", async () => (await statusOf("/metrics/resource", token)) === 200);
    await agent.until("the group's grant", async () => (await statusOf(logs, viewer)) === 200);
    for (const path of [logs, "/pods"]) expect(await statusOf(path, token)).toBe(403);
    expect(await statusOf("/pods", viewer)).toBe(200);
    expect(await statusOf("/metrics/resource", viewer)).toBe(403);
    const exec = `/exec/${site.namespace}/web/main?command=id&output=1`;
    expect(await statusOf(exec, { ...viewer, method: "POST", upgrade: true })).toBe(403);
  });

  test("gets its certificate by CSR, serves logs meanwhile, and keeps it over a restart", async () => {
    await restart("--rotate-server-certificates");
    await agent.untilProblem("csr-pending");
    await agent.until("logs", () => kubectl("logs", "web"));
    const requests = async () =>
      (await cluster.api.list(CSRS)).filter(({ spec }) => spec.username === `system:node:${host.name}`);
    const [csr] = await requests();
    expect(csr.spec.signerName).toBe("kubernetes.io/kubelet-serving");
    await cluster.kubectl(["certificate", "approve", csr.metadata.name]);
    const ca = new X509Certificate(cluster.ca.cert);
    await agent.until("the signed certificate", async () => (await servedCertificate(port)).verify(ca.publicKey));
    const served = await servedCertificate(port);
    expect(served.subjectAltName).toBe(`DNS:${host.name}, IP Address:${host.wire.address}`);
    await agent.until("it to be stored", () =>
      Bun.file(join(agent.rootDir, "pki/kubelet-server-current.pem")).exists(),
    );

    await restart("--rotate-server-certificates");
    expect((await servedCertificate(port)).fingerprint256).toBe(served.fingerprint256);
    expect(await requests()).toHaveLength(1);
  });

  test("can be left with logs alone, or turned off", async () => {
    await restart("--logs-only");
    await agent.until("logs", () => kubectl("logs", "web"));
    expect((await cluster.tryKubectl(inSite(["exec", "web", "--", "true"]))).stderr).toContain("serves only logs");

    await restart("--enable-server=false");
    await agent.until(
      "the port to be withdrawn",
      async () => (await cluster.api.get(nodePath(host.name))).status.daemonEndpoints.kubeletEndpoint.Port === 0,
    );
    await expect(ask(port, "/pods")).rejects.toThrow();
  });
});
