import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { randomBytes, X509Certificate } from "node:crypto";
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import type { Agent } from "../../support/agent.ts";
import { CSRS, nodePath } from "../../support/api.ts";
import { type Asking, ask, servedCertificate } from "../../support/callers.ts";
import { tempDir } from "../../support/cleanup.ts";
import { type Cluster, uniqueName } from "../../support/cluster.ts";
import { Host } from "../../support/host.ts";
import { BUSYBOX } from "../../support/images.ts";
import { Authority } from "../../support/pki.ts";
import { agentOptions, container, mainStatus, podCluster, type Site, startSite, staying } from "../../support/pods.ts";
import { freePort } from "../../support/ports.ts";
import { Child, plainEnv, run } from "../../support/process.ts";
import { lacksRoot } from "../../support/tools.ts";

const PORT = 10333;

describe.skipIf(lacksRoot("the node API"))("the node API", () => {
  let cluster: Cluster;
  let host: Host;
  let agent: Agent;
  let site: Site;
  let port: number;
  let publicCa: Authority;
  let manifests: string;

  const inSite = (args: string[]) => [`--namespace=${site.namespace}`, ...args];
  const kubectl = (...args: string[]) => cluster.kubectl(inSite(args));
  const background = async (...args: string[]) =>
    new Child(await cluster.kubectlCommand(inSite(args)), { env: plainEnv() });
  const statusOf = async (path: string, asking: Asking = {}) => (await ask(port, path, asking)).status;
  const advertisedPort = async () =>
    (await cluster.api.get(nodePath(host.name))).status.daemonEndpoints.kubeletEndpoint.Port;
  const requests = async () =>
    (await cluster.api.list(CSRS)).filter(({ spec }) => spec.username === `system:node:${host.name}`);
  /** The agent's connections to the runtime's streaming server, and its open logs. */
  const held = async () => ({
    sessions:
      (await host.sh("ss -Htnp dst 127.0.0.1")).match(
        new RegExp(`^\\S+ +\\d+ +\\d+ +(?!\\S+:(${PORT}|${agent.healthPort}) )\\S+ .*"limpet"`, "gm"),
      )?.length ?? 0,
    logs: (await run(["ls", "-l", `/proc/${agent.process.pid}/fd`])).stdout.match(/\.log/g)?.length ?? 0,
  });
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
    manifests = tempDir("manifests");
    const config = {
      containerLogMaxSize: "100Ki",
      containerLogMaxFiles: 20,
      staticPodPath: manifests,
      authorization: { webhook: { cacheUnauthorizedTTL: "0s" } },
    };
    ({ agent, site } = await startSite(cluster, host, { ...agentOptions(config, [`--port=${PORT}`]), env }));
    port = await host.expose(PORT);
    const web = "mkdir /tmp/www; echo served >/tmp/www/index.html; httpd -p 8080 -h /tmp/www; seq 3";
    await Promise.all([site.run("web", { containers: [container({ command: staying(web) })] }), site.run("talker")]);
  });

  afterAll(async () => {
    await agent?.stop("SIGKILL");
    await host?.powerCut();
  });

  test("is advertised in the Node's status, and stores nothing until it is called", async () => {
    expect(await advertisedPort()).toBe(PORT);
    expect(await Bun.file(join(agent.rootDir, "pki/kubelet.key")).exists()).toBe(false);
    expect(await statusOf("/pods")).toBe(401);
    expect(await Bun.file(join(agent.rootDir, "pki/kubelet.key")).exists()).toBe(true);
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

  test("answers one request after another on the API server's kept connections", async () => {
    const path = `${site.path("pods", "talker")}/log?previous=true`;
    const caller = async () => {
      for (let round = 0; round < 30; round++) expect(await cluster.api.text(path)).toHaveLength(150_012);
    };
    await Promise.all([caller(), caller(), caller()]);
  });

  test("says why a container has no log", async () => {
    await site.create("stuck", { containers: [container({ image: "localhost/none:1", imagePullPolicy: "Never" })] });
    await site.untilWaiting("stuck", "ErrImageNeverPull");
    expect((await cluster.tryKubectl(inSite(["logs", "stuck"]))).stderr).toContain(
      "is waiting to start: ErrImageNeverPull",
    );
    expect((await cluster.tryKubectl(inSite(["logs", "web", "-p"]))).stderr).toContain("previous terminated container");
  });

  test("has the logs of init containers, of crashing and finished pods, and of static ones", async () => {
    const saying = (name: string, rest = "") => container({ name, command: ["sh", "-c", `echo ${name}; ${rest}`] });
    const spec = { containers: [saying("fixed", "exec sleep 3600")], terminationGracePeriodSeconds: 1 };
    const metadata = { name: "static", namespace: site.namespace };
    await Bun.write(join(manifests, "pod.json"), JSON.stringify({ apiVersion: "v1", kind: "Pod", metadata, spec }));
    await site.create("job", {
      restartPolicy: "Never",
      initContainers: [saying("first")],
      containers: [saying("done")],
    });
    await site.create("crashing", { containers: [saying("oops", "exit 1")] });
    await site.untilPhase("job", "Succeeded");
    expect(await kubectl("logs", "job", "-c", "first")).toBe("first\n");
    expect(await kubectl("logs", "-f", "job")).toBe("done\n");
    await site.untilWaiting("crashing", "CrashLoopBackOff");
    for (const previous of [false, true])
      expect(await kubectl("logs", "crashing", `--previous=${previous}`)).toBe("oops\n");
    const mirror = `static-${host.name}`;
    await site.untilReady(mirror);
    expect(await kubectl("logs", mirror)).toBe("fixed\n");
    expect(await kubectl("exec", mirror, "--", "echo", "inside")).toBe("inside\n");
  });

  test("reaches a container that kubectl debug adds", async () => {
    const adding = ["debug", "talker", "-c", "extra", "--profile=general", `--image=${BUSYBOX}`];
    await kubectl(...adding, "--", ...staying("echo added"));
    await agent.until("its log", async () => (await kubectl("logs", "talker", "-c", "extra")) === "added\n");
    expect(await kubectl("exec", "talker", "-c", "extra", "--", "echo", "inside")).toBe("inside\n");
  });

  describe.each(["WebSocket", "SPDY"])("with kubectl over %s", (protocol) => {
    const webSockets = String(protocol === "WebSocket");
    const env = plainEnv({
      KUBECTL_REMOTE_COMMAND_WEBSOCKETS: webSockets,
      KUBECTL_PORT_FORWARD_WEBSOCKETS: webSockets,
    });
    const start = async (...args: string[]) => new Child(await cluster.kubectlCommand(inSite(args)), { env });

    test("runs exec with stdin and an exit code", async () => {
      const args = inSite(["exec", "-i", "web", "--", "sh", "-c", "cat; echo 'a&b=c +%20' >&2; exit 7"]);
      const { exitCode, stdout, stderr } = await cluster.tryKubectl(args, { stdin: "in", env });
      expect([exitCode, stdout, stderr]).toEqual([7, "in", expect.stringContaining("a&b=c +%20\n")]);
      const missing = await cluster.tryKubectl(inSite(["exec", "web", "--", "no-such-program"]), { env });
      expect([missing.exitCode, missing.stderr]).toEqual([1, expect.stringContaining("executable file not found")]);
    });

    test("says why a very long command is refused", async () => {
      const { stderr } = await cluster.tryKubectl(inSite(["exec", "web", "--", "echo", "x".repeat(40_000)]), { env });
      expect(stderr).toContain("over 16 KiB. Send a long command on stdin");
    });

    test("gives exec -t a terminal of the caller's size", async () => {
      const command = await cluster.kubectlCommand(
        inSite(["exec", "-it", "web", "--", "sh", "-c", "until stty size | grep '33 111'; do sleep 0.1; done; tty"]),
      );
      const output: Buffer[] = [];
      const terminal = { cols: 111, rows: 33, data: (_, bytes) => void output.push(Buffer.from(bytes)) };
      const child = Bun.spawn(command, { env, terminal, timeout: 60_000 });
      expect(await child.exited).toBe(0);
      await agent.until("the terminal's name", () => /33 111\s+\/dev\/pts\/\d/.test(output.join("")));
      child.terminal?.close();
    });

    test("copies a large file both ways", async () => {
      const folder = tempDir();
      const bytes = randomBytes(20 << 20);
      await Bun.write(join(folder, "out"), bytes);
      await cluster.kubectl(inSite(["cp", join(folder, "out"), "web:/tmp/www/file"]), { env });
      await cluster.kubectl(inSite(["cp", "web:/tmp/www/file", join(folder, "back")]), { env });
      expect(bytes.equals(await Bun.file(join(folder, "back")).bytes())).toBe(true);
    });

    test("attaches to a container's input and output", async () => {
      const name = `echo-${protocol.toLowerCase()}`;
      await site.run(name, {
        containers: [container({ command: ["sh", "-c", "read a; echo got $a"], stdin: true, stdinOnce: true })],
      });
      expect(await cluster.kubectl(inSite(["attach", "-i", name]), { stdin: "it\n", env })).toContain("got it\n");
    });

    test("forwards a port, and keeps nothing open for clients that are killed", async () => {
      const local = await freePort();
      const clients = await Promise.all([
        start("port-forward", "--address=127.0.0.1", "web", `${local}:8080`),
        start("exec", "web", "--", "sh", "-c", "echo up; sleep 3600"),
        start("logs", "-f", "web"),
      ]);
      await agent.until("each client to start", () => clients.every(({ stdout }) => stdout));
      const page = async () => (await fetch(`http://127.0.0.1:${local}/`)).text();
      expect(await Promise.all([page(), page(), page()])).toEqual(Array(3).fill("served\n"));
      expect(await held()).toEqual({ sessions: 2, logs: 1 });
      await Promise.all(clients.map((client) => client.stop()));
      await agent.until("their sockets and files to close", async () =>
        Bun.deepEquals(await held(), { sessions: 0, logs: 0 }),
      );
    });
  });

  test("keeps nothing open for a client that is killed while its command leaves its input unread", async () => {
    const command = await cluster.kubectlCommand(inSite(["exec", "-i", "web", "--", "sleep", "3600"]));
    const env = plainEnv({ KUBECTL_REMOTE_COMMAND_WEBSOCKETS: "false" });
    const client = new Child(["sh", "-c", 'exec "$@" </dev/zero', "sh", ...command], { env });
    let unread = 0;
    await agent.until("the input to back up, all the way to kubectl", async () => {
      await Bun.sleep(2000);
      const before = unread;
      const sockets = await host.sh(`ss -Htn state established sport :${PORT}`);
      unread = Math.max(...sockets.split("\n").map((line) => Number.parseInt(line, 10)));
      return unread > 0 && unread === before;
    });
    expect((await held()).sessions).toBe(1);
    await client.stop("SIGKILL");
    await agent.until("the session to close", async () => (await held()).sessions === 0, 60_000);
  });

  test("brings all of a command's output over a link so slow that the command ends long before", async () => {
    await host.sh("tc qdisc add dev eth0 root tbf rate 4mbit burst 16kb latency 200ms");
    try {
      for (const stdin of [false, true]) {
        const output = await kubectl("exec", `--stdin=${stdin}`, "web", "--", "head", "-c", "6000000", "/dev/zero");
        expect(output.length).toBe(6_000_000);
      }
    } finally {
      await host.sh("tc qdisc del dev eth0 root");
    }
  });

  test("has TCP look for a caller whose link died without a word", async () => {
    const clients = await Promise.all([
      background("logs", "-f", "web"),
      background("exec", "web", "--", "sh", "-c", "echo up; sleep 3600"),
    ]);
    await agent.until("each client to start", () => clients.every(({ stdout }) => stdout));
    await agent.until("a keep-alive timer on each connection", async () => {
      const sockets = (await host.sh(`ss -Htno state established sport :${PORT}`)).split("\n");
      return sockets.length >= 2 && sockets.every((line) => line.includes("timer:(keepalive,"));
    });
    await Promise.all(clients.map((client) => client.stop()));
  });

  test("frees a session and a log whose link died while they were sending", async () => {
    const ticking = ["sh", "-c", "while echo tick; do sleep 0.2; done"];
    await site.run("ticker", { containers: [container({ command: ticking })], terminationGracePeriodSeconds: 1 });
    const clients = await Promise.all([
      background("logs", "-f", "ticker"),
      background("exec", "web", "--", ...ticking),
    ]);
    await agent.until("each client to start", () => clients.every(({ stdout }) => stdout));
    // The kernel would go on resending for a quarter of an hour.
    const retries = "/proc/sys/net/ipv4/tcp_retries2";
    const usual = await host.sh(`cat ${retries}; echo 3 >${retries}`);
    try {
      await host.wire.filter(`tcp sport ${PORT} drop`);
      await agent.until("their sockets and files to close", async () =>
        Bun.deepEquals(await held(), { sessions: 0, logs: 0 }),
      );
    } finally {
      await host.wire.heal();
      await host.sh(`echo ${usual} >${retries}`);
      await Promise.all(clients.map((client) => client.stop()));
    }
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
    for (const method of ["POST", "GET"]) expect(await statusOf(exec, { ...viewer, method, upgrade: true })).toBe(403);
  });

  test("refuses even an administrator while it cannot ask the API server", async () => {
    const admin = await cluster.ca.issue("O=system:masters, CN=not-seen-before");
    const token = { token: (await kubectl("create", "token", "default", "--duration=2h")).trim() };
    await host.wire.filter(`tcp dport ${cluster.port} drop`);
    try {
      expect(await Promise.all([statusOf("/pods", admin), statusOf("/pods", token)])).toEqual([403, 401]);
    } finally {
      await host.wire.heal();
    }
    await agent.until("the refusal to end", async () => (await statusOf("/pods", admin)) === 200);
  });

  test("gets its certificate by CSR, serves logs meanwhile, and keeps it over a restart", async () => {
    await restart("--rotate-server-certificates");
    await agent.untilProblem("csr-pending");
    await agent.until("logs", () => kubectl("logs", "web"));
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

  test("renews its certificate while it runs, outlives its expiry, and resumes a pending request", async () => {
    const brief = await cluster.ca.issueNode(host.name, {
      hosts: [host.name, host.wire.address],
      notAfter: new Date(Date.now() + 12_000),
    });
    await Bun.write(join(agent.rootDir, "pki/kubelet-server-current.pem"), brief.cert + brief.key);
    const { fingerprint256 } = new X509Certificate(brief.cert);
    await restart("--rotate-server-certificates");
    expect((await servedCertificate(port)).fingerprint256).toBe(fingerprint256);
    await agent.untilProblem("csr-pending");
    await agent.until("the expiry", async () => (await servedCertificate(port)).fingerprint256 !== fingerprint256);
    expect(await kubectl("logs", "web", "--limit-bytes=1")).toBe("1");

    await agent.stop("SIGKILL");
    await agent.start(["--rotate-server-certificates"]);
    await agent.untilProblem("csr-pending");
    const pending = (await requests()).filter(({ status }) => !status.certificate);
    expect(pending).toHaveLength(1);
    await cluster.kubectl(["certificate", "approve", pending[0].metadata.name]);
    const { publicKey } = new X509Certificate(cluster.ca.cert);
    await agent.until("the renewed certificate", async () => (await servedCertificate(port)).verify(publicKey));
  });

  test("serves a certificate from files, and takes its successor under an open stream", async () => {
    const [cert, key] = [join(tempDir(), "tls.crt"), join(tempDir(), "tls.key")];
    const replace = async () => {
      const pair = await cluster.ca.issue("CN=device", { hosts: [host.wire.address] });
      await Promise.all([Bun.write(cert, pair.cert), Bun.write(key, pair.key)]);
      return new X509Certificate(pair.cert).fingerprint256;
    };
    const first = await replace();
    await restart(`--tls-cert-file=${cert}`, `--tls-private-key-file=${key}`);
    expect((await servedCertificate(port)).fingerprint256).toBe(first);
    await agent.until("logs", () => kubectl("logs", "web"));
    const follower = await background("logs", "-f", "web");
    await agent.until("kubectl to follow", () => follower.stdout);
    const second = await replace();
    await agent.until("the new certificate", async () => (await servedCertificate(port)).fingerprint256 === second);
    await print("web", "echo rotated");
    await agent.until("the next line", () => follower.stdout.endsWith("rotated\n"));
    await follower.stop();
  });

  test("still has a finished pod's log after those restarts, and every log while the runtime is down", async () => {
    expect(await kubectl("logs", "job")).toBe("done\n");
    await host.stopRuntime();
    try {
      expect(await kubectl("logs", "web", "--limit-bytes=1")).toBe("1");
      for (const webSockets of ["true", "false"]) {
        const env = plainEnv({ KUBECTL_REMOTE_COMMAND_WEBSOCKETS: webSockets });
        const { stderr } = await cluster.tryKubectl(inSite(["exec", "web", "--", "true"]), { env });
        expect(stderr).toContain("the container runtime: ");
      }
    } finally {
      await host.startRuntime();
    }
    await agent.until("exec", () => kubectl("exec", "web", "--", "echo", "back"));
  });

  test("is advertised again by a Node that was deleted", async () => {
    const { metadata } = await cluster.api.get(nodePath(host.name));
    await cluster.api.delete(nodePath(host.name));
    await agent.until(
      "a new Node",
      async () => (await cluster.api.get(nodePath(host.name))).metadata.uid !== metadata.uid,
    );
    await agent.until("the port", async () => (await advertisedPort()) === PORT);
    expect(await kubectl("logs", "web", "--limit-bytes=1")).toBe("1");
  });

  test("can be left with logs alone, or turned off", async () => {
    await restart("--logs-only");
    await agent.until("logs", () => kubectl("logs", "web"));
    expect((await cluster.tryKubectl(inSite(["exec", "web", "--", "true"]))).stderr).toContain("serves only logs");

    await restart("--enable-server=false");
    await agent.until("the port to be withdrawn", async () => (await advertisedPort()) === 0);
    await expect(ask(port, "/pods")).rejects.toThrow();
  });
});
