import { describe, expect, test } from "bun:test";
import { readdir } from "node:fs/promises";
import { createServer } from "node:net";
import { join } from "node:path";
import { Agent, binary, limpet } from "../../support/agent.ts";
import { CSRS, LEASES, leasePath, nodePath } from "../../support/api.ts";
import { tempDir } from "../../support/cleanup.ts";
import { sharedCluster, uniqueName } from "../../support/cluster.ts";
import { FAST, inSeconds, Plugin, printing, replaceFile, WrongClock } from "../../support/device.ts";
import { createBootstrapToken } from "../../support/joining.ts";
import { base64, certificateUser } from "../../support/kubeconfig.ts";
import { Authority } from "../../support/pki.ts";
import { freePort, listen } from "../../support/ports.ts";
import { must, plainEnv } from "../../support/process.ts";
import { Relay } from "../../support/relay.ts";
import { lacksRoot } from "../../support/tools.ts";

const cluster = await sharedCluster();
const { api } = cluster;
const CHAIN = [
  ...["config", "state-folder", "credential", "dns", "proxy", "tcp", "tls", "clock", "authentication", "permissions"],
  ...["version", "registration", "status", "lease", "watch"],
];

async function once(device, ...flags) {
  const { exitCode, stdout, stderr } = await device.run(["--once", "--output", "json", ...flags]);
  expect(stdout, stderr).toStartWith("{");
  const { ok, checks } = JSON.parse(stdout);
  const named = (status) => checks.filter((check) => check.status === status).map(({ name }) => name);
  return {
    exitCode,
    ok,
    checks,
    skipped: named("skipped"),
    warnings: checks.filter((c) => c.status === "warn").map((c) => c.problem.code),
  };
}

/** A device with a sound certificate, unless `user` or `validity` say otherwise. */
async function device({ fields, user, validity, name = uniqueName(), ...options } = {}) {
  const kubeconfig = cluster.kubeconfig(user ?? certificateUser(await cluster.ca.issueNode(name, validity)), fields);
  return Agent.prepare(cluster, { name, kubeconfig, ...options });
}

/** Only that check fails, with that code, and all that follow it are skipped. */
async function expectRootCause(faulty, check, code, detail, exitCode = 1) {
  const result = await once(await faulty);
  const problem = { code, message: expect.stringContaining(detail), remedy: expect.stringMatching(/\w/) };
  expect(result.checks.filter(({ status }) => status === "fail")).toEqual([
    { name: check, status: "fail", durationMs: expect.any(Number), problem },
  ]);
  expect(result.skipped).toEqual(expect.arrayContaining(CHAIN.slice(CHAIN.indexOf(check) + 1)));
  expect([result.ok, result.exitCode]).toEqual([false, exitCode]);
}

async function bootstrapping(token) {
  const file = await replaceFile(join(tempDir(), "bootstrap.conf"), cluster.kubeconfig({ token }));
  return Agent.prepare(cluster, { kubeconfig: false, flags: [`--bootstrap-kubeconfig=${file}`] });
}

describe.concurrent("on a healthy device, --once", () => {
  test("passes before registration and changes nothing, and with --write registers", async () => {
    const fresh = await device();
    const dry = await once(fresh);
    expect(dry).toMatchObject({ ok: true, exitCode: 0, skipped: ["status"] });
    expect(dry.checks.map(({ name }) => name)).toEqual(CHAIN);
    expect([await api.find(nodePath(fresh.name)), await api.find(leasePath(fresh.name))]).toEqual([
      undefined,
      undefined,
    ]);
    expect(await readdir(fresh.rootDir)).toEqual(["kubeconfig"]);
    expect(await once(fresh, "--write")).toMatchObject({ ok: true, skipped: [] });
    const { metadata } = await api.untilReady(fresh.name);
    const lease = await api.get(leasePath(fresh.name));
    expect(lease.metadata.ownerReferences[0].uid).toBe(metadata.uid);
    expect(await once(fresh)).toMatchObject({ ok: true, skipped: [] });
    expect(await api.get(leasePath(fresh.name))).toEqual(lease);
  });

  test("is safe beside a running agent, where --write is refused", async () => {
    await using agent = await Agent.start(cluster, { flags: FAST });
    await agent.untilReady();
    for (let run = 0; run < 3; run++) expect(await once(agent)).toMatchObject({ ok: true, skipped: [] });
    expect((await once(agent, "--write")).checks[1].problem.code).toBe("agent-running");
    expect(await agent.status()).toMatchObject({ problems: [], heartbeat: { failures: 0 } });
  });

  test("passes before bootstrap without asking for a certificate, and with --write gets one", async () => {
    const fresh = await bootstrapping(cluster.bootstrapToken);
    expect(await once(fresh)).toMatchObject({ ok: true, skipped: CHAIN.slice(-4) });
    expect((await api.list(CSRS)).filter(({ metadata }) => metadata.name.includes(fresh.name))).toEqual([]);
    expect(await readdir(fresh.rootDir)).toEqual([]);
    expect(await once(fresh, "--write")).toMatchObject({ ok: true, skipped: [] });
    expect(await api.isReady(fresh.name)).toBe(true);
    expect(await readdir(fresh.rootDir)).toContain("kubeconfig");
  });

  test("passes on a link so slow that the whole walk outlasts any one deadline", async () => {
    await using relay = await Relay.start(cluster, { roundTripMs: 1500 });
    expect(await once(await device({ fields: { server: relay.server } }))).toMatchObject({ ok: true });
  });

  test("trusts a CA that is an intermediate, with no root beside it, and not that CA's sibling", async () => {
    const root = await Authority.create("root");
    const [ours, sibling] = await Promise.all(["ours", "sibling"].map((name) => Authority.create(name, {}, root)));
    const serving = await ours.issue("CN=balancer", { hosts: ["127.0.0.1"] });
    await using relay = await Relay.start({ local: cluster.local, ca: cluster.ca, serving }, { terminate: "http2" });
    const trusting = ({ cert }) =>
      device({ fields: { server: relay.server, "certificate-authority-data": base64(cert) } });
    expect(await once(await trusting(ours))).toMatchObject({ ok: true });
    await expectRootCause(trusting(sibling), "tls", "server-untrusted", "not signed");
  });

  test("finds a plugin on its own PATH, though the kubeconfig gives the plugin another", async () => {
    const { name, tokens } = cluster.takeTokenNode();
    const plugin = await Plugin.create(printing({ token: tokens[0] }));
    const user = plugin.user({ command: "plugin", env: [{ name: "PATH", value: "/usr/bin:/bin" }] });
    expect(await once(await device({ name, user, env: { PATH: plugin.dir } }))).toMatchObject({ ok: true });
  });

  test("really runs the plugin", async () => {
    const { name, tokens } = cluster.takeTokenNode();
    const plugin = await Plugin.create(printing({ token: tokens[0] }));
    expect([(await once(await device({ name, user: plugin.user() }))).ok, await plugin.runs()]).toEqual([true, 1]);
  });

  test("prints an aligned list, in colour only on a terminal without NO_COLOR", async () => {
    const fresh = await device();
    const lines = (await fresh.run(["--once"])).stdout.split("\n").filter((line) => line.startsWith("ok"));
    expect(new Set(lines.map((line) => line.indexOf(" ms  "))).size).toBe(1);
    const onTerminal = async (env) =>
      must(["script", "-qec", [await binary(), "--once", ...fresh.flags].join(" "), "/dev/null"], {
        env: plainEnv(env),
      });
    expect(await onTerminal({})).toContain("\u001b[32mok");
    expect(await onTerminal({ NO_COLOR: "1" })).not.toContain("\u001b");
  });
});

describe.concurrent("--once finds the root cause:", () => {
  test("config-invalid", () =>
    expectRootCause(device({ config: { healthzPrt: 1 } }), "config", "config-invalid", "healthzPrt", 2));

  test("state-unwritable", async () => {
    const blocked = join(await replaceFile(join(tempDir(), "file"), ""), "pki");
    await expectRootCause(device({ flags: [`--cert-dir=${blocked}`] }), "state-folder", "state-unwritable", blocked);
  });

  test("credential-missing", () =>
    expectRootCause(device({ kubeconfig: false }), "credential", "credential-missing", "no kubeconfig"));

  test("credential-invalid", async () => {
    const damaged = await device({ kubeconfig: false });
    await damaged.run(cluster.joinArgs());
    await Bun.write(join(damaged.rootDir, "pki/kubelet-client-current.pem"), "\0".repeat(800));
    await expectRootCause(damaged, "credential", "credential-invalid", "kubelet-client-current.pem");
  });

  test("credential-expired", () => {
    const validity = { notBefore: inSeconds(-86_400), notAfter: inSeconds(-3 * 3600) };
    return expectRootCause(device({ validity }), "credential", "credential-expired", "3 h ago");
  });

  test("exec-plugin-failed", async () => {
    const plugin = await Plugin.create("echo no TPM >&2; exit 1");
    await expectRootCause(device({ user: plugin.user() }), "credential", "exec-plugin-failed", "no TPM");
  });

  test("node-name-mismatch, by certificate and by token", async () => {
    const user = certificateUser(await cluster.ca.issueNode("other"));
    await expectRootCause(device({ user }), "credential", "node-name-mismatch", "system:node:other");
    const { name, tokens } = cluster.takeTokenNode();
    await expectRootCause(device({ user: { token: tokens[0] } }), "authentication", "node-name-mismatch", name);
  });

  test("proxy-failed", async () => {
    const proxy = `127.0.0.1:${await freePort()}`;
    await expectRootCause(device({ fields: { "proxy-url": `http://${proxy}` } }), "proxy", "proxy-failed", proxy);
  });

  test("connection-refused", async () => {
    const address = `127.0.0.1:${await freePort()}`;
    await expectRootCause(device({ fields: { server: `https://${address}` } }), "tcp", "connection-refused", address);
  });

  test("connection-timeout, in a black hole and on a server that never answers", async () => {
    await using hole = await Relay.start(cluster);
    await using wedged = await Relay.start(cluster, { terminate: "http2" });
    hole.blackHole();
    wedged.balancer.intercept = () => "hang";
    await Promise.all([
      expectRootCause(device({ fields: { server: hole.server } }), "tls", "connection-timeout", "no answer"),
      expectRootCause(
        device({ fields: { server: wedged.server } }),
        "authentication",
        "connection-timeout",
        "no answer",
      ),
    ]);
  });

  test("tls-failed and connection-lost", async () => {
    for (const [reply, code] of [
      ["HTTP/1.1 400 Bad Request\r\n\r\n", "tls-failed"],
      ["", "connection-lost"],
    ]) {
      const server = createServer((socket) => socket.on("error", () => {}).once("data", () => socket.end(reply)));
      const port = await listen(server.unref());
      await expectRootCause(device({ fields: { server: `https://127.0.0.1:${port}` } }), "tls", code, `${port}`);
    }
  });

  test("server-untrusted, whatever NODE_TLS_REJECT_UNAUTHORIZED says", async () => {
    const fields = { "certificate-authority-data": base64((await Authority.create()).cert) };
    await expectRootCause(
      device({ fields, env: { NODE_TLS_REJECT_UNAUTHORIZED: "0" } }),
      "tls",
      "server-untrusted",
      "not signed",
    );
  });

  test("server-untrusted, not clock-wrong, when the server's certificate really has expired", async () => {
    const serving = await cluster.ca.issue("CN=old", {
      hosts: ["127.0.0.1"],
      notBefore: inSeconds(-7200),
      notAfter: inSeconds(-3600),
    });
    await using relay = await Relay.start({ local: cluster.local, ca: cluster.ca, serving }, { terminate: "http2" });
    await expectRootCause(device({ fields: { server: relay.server } }), "tls", "server-untrusted", "has expired");
  });

  test("server-name-mismatch", () =>
    expectRootCause(
      device({ fields: { "tls-server-name": "api.example" } }),
      "tls",
      "server-name-mismatch",
      "not for api.example, but for 127.0.0.1",
    ));

  test("credential-rejected", () =>
    expectRootCause(device({ user: { token: "revoked" } }), "authentication", "credential-rejected", "401"));

  test("forbidden", async () => {
    const user = certificateUser(await cluster.ca.issue("CN=visitor"));
    await expectRootCause(
      device({ user }),
      "permissions",
      "forbidden",
      "visitor is authenticated, but may not create nodes",
    );
  });

  test("a server written with http://, or with a stray path", async () => {
    const plain = { server: cluster.server.replace("https:", "http:") };
    await expectRootCause(device({ fields: plain }), "authentication", "tls-failed", "does not take plain HTTP");
    const stray = { server: `${cluster.server}/api/v1` };
    await expectRootCause(
      device({ fields: stray }),
      "permissions",
      "request-refused",
      "no Kubernetes API under /api/v1",
    );
  });

  test("a bootstrap token in the node's kubeconfig", async () => {
    const { checks, warnings } = await once(await device({ user: { token: cluster.bootstrapToken } }));
    expect(checks.find(({ status }) => status === "fail").problem.remedy).toContain("--bootstrap-kubeconfig");
    expect(warnings).toEqual(["not-a-node"]);
  });

  test.each([
    [503, "server-error"],
    [429, "server-throttling"],
    [422, "request-refused"],
  ])("a %d as %s", async (status, code) => {
    await using relay = await Relay.start(cluster, { terminate: "http2" });
    relay.balancer.intercept = ({ method, path }) =>
      method === "POST" && path.startsWith("/api/v1/nodes") ? { status } : undefined;
    await expectRootCause(device({ fields: { server: relay.server } }), "registration", code, `answered ${status}`);
  });

  test("node-name-in-use, by an agent on another folder and by another machine", async () => {
    await using owner = await Agent.start(cluster, { flags: FAST });
    await owner.untilReady();
    await expectRootCause(device({ name: owner.name }), "registration", "node-name-in-use", "moved just now");
    const name = uniqueName();
    await api.create("/api/v1/nodes", { metadata: { name }, status: { nodeInfo: { machineID: "elsewhere" } } });
    const renewTime = new Date().toISOString().replace("Z", "000Z");
    await api.create(LEASES, { metadata: { name }, spec: { renewTime, leaseDurationSeconds: 120 } });
    await expectRootCause(device({ name }), "registration", "node-name-in-use", "its machine ID is elsewhere");
  });

  test("runtime-unreachable", async () => {
    const { exitCode, checks } = await once(
      await device({ flags: [`--container-runtime-endpoint=unix://${tempDir()}/cri.sock`] }),
    );
    expect(checks.filter(({ status }) => status === "fail")).toMatchObject([
      { name: "runtime", problem: { code: "runtime-unreachable" } },
    ]);
    expect(exitCode).toBe(1);
  });

  test("discovery-failed, from join, for a token that the cluster does not know", async () => {
    const { exitCode, stderr } = await limpet([
      ...cluster.joinArgs("nosuch.0123456789abcdef"),
      "--timeout=3s",
      `--root-dir=${tempDir()}`,
    ]);
    expect([exitCode, stderr]).toEqual([1, expect.stringMatching(/no signature for this token.*\[discovery-failed\]/)]);
  });
});

describe.concurrent.skipIf(lacksRoot("--once with no network, a wrong clock or a full disk"))("--once finds", () => {
  test("dns-failed and network-unreachable on a device with no network", async () => {
    const command = ["unshare", "--net", await binary()];
    await expectRootCause(
      device({ command, fields: { server: "https://api.invalid:6443" } }),
      "dns",
      "dns-failed",
      "api.invalid",
    );
    await expectRootCause(
      device({ command, fields: { server: "https://192.0.2.7:6443" } }),
      "tcp",
      "network-unreachable",
      "192.0.2.7:6443",
    );
  });

  test("clock-skew and disk-nearly-full, as warnings", async () => {
    const small = tempDir();
    const mounted = `mount -t tmpfs -o size=1m tmpfs ${small} && exec "$@"`;
    const command = ["unshare", "--mount", "sh", "-c", mounted, "-", await binary()];
    const rootDir = tempDir();
    const flags = [`--root-dir=${small}`, `--kubeconfig=${rootDir}/kubeconfig`];
    expect(await once(await device({ command, rootDir, flags }))).toMatchObject({
      ok: true,
      warnings: ["disk-nearly-full"],
    });
    const skewed = await once(await device({ env: (await WrongClock.at("+10m")).env }));
    expect([skewed.ok, skewed.warnings]).toEqual([true, expect.arrayContaining(["clock-skew"])]);
  });
});

describe.concurrent("--once passes, and warns of", () => {
  const expectWarning = async (doubtful, code) =>
    expect(await once(await doubtful)).toMatchObject({
      exitCode: 0,
      ok: true,
      warnings: expect.arrayContaining([code]),
    });

  test("credential-expiring", () =>
    expectWarning(
      device({ validity: { notBefore: inSeconds(-300 * 86_400), notAfter: inSeconds(9 * 86_400) } }),
      "credential-expiring",
    ));

  test("http1-only", async () => {
    await using relay = await Relay.start(cluster, { terminate: "http1" });
    await expectWarning(device({ fields: { server: relay.server } }), "http1-only");
  });

  test("not-a-node", async () =>
    expectWarning(
      device({ user: certificateUser(await cluster.ca.issue("O=system:masters, CN=admin")) }),
      "not-a-node",
    ));

  test("version-skew", () => expectWarning(device({ config: { kubeletVersion: "v1.20.0" } }), "version-skew"));

  test("tls-unverified", () =>
    expectWarning(
      device({ fields: { "certificate-authority-data": "", "insecure-skip-tls-verify": true } }),
      "tls-unverified",
    ));

  test("a bootstrap token whose requests need approval by hand", async () =>
    expectWarning(bootstrapping(await createBootstrapToken(api, { autoApprove: false })), "csr-pending"));
});
