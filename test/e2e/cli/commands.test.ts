import { describe, expect, test } from "bun:test";
import { chmod, chown, copyFile, rename } from "node:fs/promises";
import { join } from "node:path";
import { COMMANDS } from "../../../src/cli/commands.ts";
import { Agent, binary, limpet } from "../../support/agent.ts";
import { tempDir } from "../../support/cleanup.ts";
import { sharedCluster } from "../../support/cluster.ts";
import { FAST, Plugin, replaceFile, untilRenewals } from "../../support/device.ts";
import { freePort } from "../../support/ports.ts";
import { must } from "../../support/process.ts";
import { Relay } from "../../support/relay.ts";
import { Renewals } from "../../support/renewals.ts";
import { lacksRoot } from "../../support/tools.ts";

const cluster = await sharedCluster();

describe.concurrent("the health routes", () => {
  test("answer in Kubernetes's format, read-only, on both ports, and show no secret", async () => {
    const { name, tokens } = cluster.takeTokenNode();
    const port = await freePort();
    const flags = [...FAST, `--read-only-port=${port}`, "--address=127.0.0.1", "-v=10"];
    await using agent = await Agent.start(cluster, {
      name,
      flags,
      kubeconfig: cluster.kubeconfig({ token: tokens[0] }),
    });
    await agent.untilReady();
    for (const route of ["/healthz", "/healthz/syncloop", "/readyz"])
      expect(await agent.get(route)).toEqual({ status: 200, text: "ok" });
    expect((await agent.get("/healthz?verbose")).text).toBe("[+]ping ok\n[+]syncloop ok\nhealthz check passed\n");
    expect(await agent.get("/healthz", { method: "HEAD" })).toEqual({ status: 200, text: "" });
    expect((await agent.get("/status", { method: "POST" })).status).toBe(405);
    expect((await agent.get("/nothing")).status).toBe(404);
    expect(JSON.parse((await agent.get("/pods")).text)).toMatchObject({ kind: "PodList", items: [] });
    expect(await (await fetch(`http://127.0.0.1:${port}/readyz`)).text()).toBe("ok");
    const metrics = (await agent.get("/metrics")).text;
    for (const line of metrics.trimEnd().split("\n"))
      expect(line).toMatch(/^(# (HELP|TYPE) \w+ .+|\w+(\{.*\})? [\d.e+-]+)$/);
    expect(metrics).toContain("\nlimpet_ready 1\n");
    expect(metrics + (await agent.get("/status")).text + agent.log).not.toContain(tokens[0]);
  });

  test("are up while the first API call still hangs, and /readyz says what is lacking", async () => {
    await using relay = await Relay.start(cluster);
    relay.blackHole();
    await using agent = await Agent.start(cluster, { server: relay.server });
    await agent.until("a dial", () => relay.totalConnections > 0);
    expect((await agent.get("/healthz")).text).toBe("ok");
    expect(await agent.get("/readyz")).toEqual({
      status: 500,
      text: `[+]credential ok\n${["node", "node-ready", "lease"].map((name) => `[-]${name} failed: reason withheld\n`).join("")}readyz check failed\n`,
    });
    expect((await agent.get("/readyz/lease")).text).toContain("the Lease has not been renewed yet");
    expect((await agent.get("/readyz?exclude=node&exclude=node-ready&exclude=lease")).text).toBe("ok");
  });

  test("fail when a loop is stuck on a read that never returns, while the heartbeat goes on", async () => {
    await using agent = await Agent.start(cluster, { flags: FAST });
    await agent.untilReady();
    await must(["mkfifo", join(agent.rootDir, "pipe")]);
    await rename(join(agent.rootDir, "pipe"), agent.kubeconfigFile);
    await agent.until("/healthz to fail", async () => (await agent.get("/healthz")).status === 500, 100_000);
    expect((await agent.get("/healthz/syncloop")).text).toContain("the credential loop is stuck");
    await agent.untilProblem("loop-stuck");
    await untilRenewals(agent, 2);
    expect(await agent.stop()).toBe(0);
  });

  test("count the bytes that cross the wire", async () => {
    await using relay = await Relay.start(cluster);
    await using agent = await Agent.start(cluster, { server: relay.server, flags: FAST });
    // Nobody asks the agent anything before the reset, after which the kernel has no count to give.
    using renewals = await Renewals.record(cluster.api, agent.name);
    await renewals.next(8);
    await relay.refuse();
    await agent.untilLogged("connection-refused");
    const { sent, received, projectedPerMonth } = (await agent.status()).bytes;
    const headerBytes = 8 * 2 * 52;
    expect(sent).toBeGreaterThan(relay.bytes.up + headerBytes);
    expect(received).toBeGreaterThan(relay.bytes.down);
    expect(sent + received).toBeLessThan(2 * (relay.bytes.up + relay.bytes.down));
    expect(projectedPerMonth).toBeGreaterThan(30 * 86_400 * 100);
  });
});

describe.concurrent("the process", () => {
  test("exits 0 on SIGTERM in the middle of a dial that hangs", async () => {
    await using relay = await Relay.start(cluster);
    relay.blackHole();
    await using agent = await Agent.start(cluster, { server: relay.server });
    await agent.until("a dial", () => relay.totalConnections > 0);
    expect(await agent.stop("SIGTERM")).toBe(0);
    expect(agent.log).toContain("stopping signal=SIGTERM");
  });

  test("refuses a second agent on its root folder, and frees the folder when killed", async () => {
    await using agent = await Agent.start(cluster);
    await agent.untilReady();
    const second = await agent.run([]);
    expect([second.exitCode, second.stderr]).toEqual([
      1,
      expect.stringContaining(`already running on ${agent.rootDir}`),
    ]);
    await agent.stop("SIGKILL");
    await agent.start();
    await agent.untilReady();
  });

  test("logs one JSON object a line when asked", async () => {
    await using agent = await Agent.start(cluster, { config: { logging: { format: "json" } } });
    await agent.untilLogged("registered the Node");
    const lines = agent.log
      .trimEnd()
      .split("\n")
      .map((line) => JSON.parse(line));
    expect(lines[0]).toMatchObject({ level: "info", message: "limpet started", node: agent.name });
  });

  test.skipIf(lacksRoot("running as another user"))(
    "runs without root, and can use what root's join wrote",
    async () => {
      const dir = tempDir("public");
      await chmod(dir, 0o755);
      await copyFile(await binary(), join(dir, "limpet"));
      const rootDir = tempDir("nobody");
      await chown(rootDir, 65534, 65534);
      const { name } = await Agent.prepare(undefined).then(async (device) => {
        const joined = await limpet([...cluster.joinArgs(), `--root-dir=${rootDir}`, `--node-name=${device.name}`]);
        expect(joined.exitCode).toBe(0);
        return device;
      });
      const command = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", join(dir, "limpet")];
      await using agent = await Agent.start(cluster, { name, rootDir, command, kubeconfig: false, cwd: dir });
      await agent.untilReady();
      expect((await agent.status()).problems).toEqual([]);
    },
  );
});

describe.concurrent("bad usage exits 2 and says what to do", () => {
  test.each([
    [["--node-lables=a=b"], '"--node-lables": unknown flag. Did you mean --node-labels?'],
    [["stauts"], "Did you mean limpet status?"],
    [["--healthz-port"], "--healthz-port: it needs a value"],
    [["--healthz-port=70000"], '--healthz-port: "70000" is not allowed. Give a whole number from 0 to 65535.'],
    [["--node-labels=node-role.kubernetes.io/worker="], "may not give itself the label node-role.kubernetes.io/worker"],
    [["--register-with-taints=a=b"], "Write key=value:Effect"],
    [["--config=/nonexistent/limpet.yaml"], "--config: cannot read /nonexistent/limpet.yaml: no such file or folder"],
    [["--kubeconfig=/nonexistent/kubeconfig"], "--kubeconfig: there is no file /nonexistent/kubeconfig"],
    [["--write"], "--write: it belongs to --once"],
    [["--metered", "false"], "--NAME=false"],
    [["wait", "--timeout=soon"], '--timeout: "soon" is not a duration'],
    [["--root_dir", "status", "wait", "--timeout=soon"], '--timeout: "soon" is not a duration'],
  ])("%j", async (args, message) => {
    const { exitCode, stderr } = await limpet([...args, `--root-dir=${tempDir()}`]);
    expect([exitCode, stderr]).toEqual([2, expect.stringContaining(message)]);
  });

  test("a misspelt key names the file, the key and the likely one", async () => {
    const file = await replaceFile(join(tempDir(), "config.yaml"), "metered: true\nnodeLables: {}\n");
    const { exitCode, stderr } = await limpet([`--config=${file}`]);
    expect([exitCode, stderr]).toEqual([
      2,
      expect.stringContaining(`${file}: nodeLables: unknown key. Did you mean nodeLabels?`),
    ]);
  });

  test("a health port that is taken is named", async () => {
    await using agent = await Agent.start(undefined);
    await agent.untilHealthy();
    const { exitCode, stderr } = await limpet([`--root-dir=${tempDir()}`, `--healthz-port=${agent.healthPort}`]);
    expect([exitCode, stderr]).toEqual([2, expect.stringContaining(`port ${agent.healthPort}: the address is in use`)]);
  });

  test.each([...Object.keys(COMMANDS), "--once"])("%s --help is its own, and fits a screen", async (command) => {
    const { exitCode, stdout } = await limpet([command, "--help"]);
    expect([exitCode, stdout.split("\n")[0]]).toEqual([0, expect.stringContaining(`limpet ${command}`)]);
    expect(stdout.split("\n").length).toBeLessThan(25);
  });

  test("the main help fits a screen, and points to the list of settings", async () => {
    const { stdout } = await limpet(["--help"]);
    expect(stdout.split("\n").length).toBeLessThan(25);
    expect((await limpet(/limpet (help settings)/.exec(stdout)[1].split(" "))).stdout).toContain("--node-ip");
  });

  test("but --help and --version exit 0", async () => {
    expect(await limpet(["--help"])).toMatchObject({ exitCode: 0, stdout: expect.stringContaining("Examples:") });
    expect((await limpet(["--version"])).stdout).toMatch(/^Kubernetes v1\.34\.0\+limpet\.[\d.]+\n$/);
  });
});

describe.concurrent("limpet wait and limpet status", () => {
  test("wait returns once an agent that starts later is Ready, whatever proxy is set", async () => {
    await using agent = await Agent.prepare(cluster);
    const env = { HTTP_PROXY: `http://127.0.0.1:${await freePort()}` };
    const waiting = agent.run(["wait", "--ready"], { env });
    await Bun.sleep(1000);
    await agent.start();
    expect(await waiting).toMatchObject({ exitCode: 0, stdout: expect.stringContaining("The agent is Ready") });
    expect(await cluster.api.isReady(agent.name)).toBe(true);
  });

  test("wait fails with no agent, and says where to look", async () => {
    const device = await Agent.prepare(undefined);
    const { exitCode, stdout, stderr } = await device.run(["wait", "--timeout=1s"]);
    expect([exitCode, stdout]).toEqual([1, expect.stringContaining("Waiting up to 1 s for the agent to be healthy")]);
    for (const text of ["connection refused", "Likely causes", "systemctl status limpet", "journalctl -u limpet"])
      expect(stderr).toContain(text);
    expect((await device.run(["status"])).exitCode).toBe(1);
  });

  test("wait does not take a web server that answers 200 to everything for the agent", async () => {
    const device = await Agent.prepare(undefined);
    const fetch = () => new Response("<html>Welcome</html>");
    await using _server = Bun.serve({ hostname: "127.0.0.1", port: device.healthPort, fetch });
    const { exitCode, stderr } = await device.run(["wait", "--ready", "--timeout=1s"]);
    expect([exitCode, stderr]).toEqual([1, expect.stringContaining(`:${device.healthPort} is not limpet`)]);
  });

  test("status and wait say what is awaited while a plugin's first run hangs", async () => {
    const plugin = await Plugin.create("sleep 600");
    const kubeconfig = cluster.kubeconfig(plugin.user());
    await using agent = await Agent.start(cluster, { kubeconfig, flags: ["--exec-timeout=5m"] });
    await agent.until("the plugin to run", () => plugin.runs());
    expect((await agent.run(["status"])).stdout).toEndWith("Not Ready: it is waiting for its credential.\n");
    expect((await agent.run(["wait", "--ready", "--timeout=2s"])).stderr).toContain("waiting for its credential");
    await agent.stop();
  });

  test("a healthy agent without a cluster passes wait, and fails wait --ready with its own problem", async () => {
    await using agent = await Agent.start(undefined);
    await agent.untilProblem("credential-missing");
    expect((await agent.run(["wait"])).exitCode).toBe(0);
    const { exitCode, stderr } = await agent.run(["wait", "--ready", "--timeout", "2s"]);
    expect([exitCode, stderr]).toEqual([1, expect.stringMatching(/not Ready after .*credential-missing.*limpet join/)]);
    expect((await agent.run(["status"])).stdout).toMatch(/not registered[\s\S]*credential-missing/);
  });

  test("status shows the Node, its reconnects, how long it may stay off and its data", async () => {
    await using relay = await Relay.start(cluster);
    await using agent = await Agent.start(cluster, { server: relay.server, flags: FAST });
    await agent.untilReady();
    relay.cut();
    await untilRenewals(agent, 4);
    const { credential } = JSON.parse((await agent.run(["status", "--output", "json"])).stdout);
    const { stdout } = await agent.run(["status"]);
    expect(stdout).toMatch(new RegExp(`Node +${agent.name}, Ready`));
    expect(stdout).toMatch(/Reconnects +1 \(1 closed\)/);
    expect(stdout).toContain(`Can stay off until  ${credential.expiresAt}`);
    expect(stdout).toMatch(/Data used .* per month/);
    expect(stdout).not.toContain("\u001b");
  });
});

test("a report strikes out the secrets that a failing credential plugin repeats", async () => {
  const cluster = await sharedCluster();
  const token = "abcdef.0123456789abcdef";
  const plugin = await Plugin.create(
    `echo "denied $LOGIN $FROM_UNIT $1 ${token} https://me:url-password@a.test" >&2; exit 1`,
  );
  const user = plugin.user({ env: [{ name: "LOGIN", value: "from-kubeconfig" }], args: ["an-argument"] });
  await using agent = await Agent.start(cluster, {
    kubeconfig: cluster.kubeconfig(user),
    env: { FROM_UNIT: "from-the-unit" },
  });
  await agent.untilProblem("exec-plugin-failed");
  const file = join(tempDir("report"), "report.tar.gz");
  await agent.run(["report", `--file=${file}`]);
  const all = await must(["tar", "-xzOf", file]);
  expect(all).toContain("denied [redacted]");
  expect(all).not.toMatch(/from-kubeconfig|from-the-unit|an-argument|0123456789abcdef|url-password/);
});

describe("status", () => {
  test("says that an edited config is not in use, and still answers when the edit is bad", async () => {
    await using agent = await Agent.start(await sharedCluster(), { config: { maxPods: 5 } });
    await agent.untilReady();
    expect((await agent.run(["status"])).stdout).not.toContain("restart-needed");
    for (const text of ["maxPods: 6\n", "maxPods: [\n"]) {
      await Bun.write(agent.configFile, text);
      expect(await agent.run(["status"])).toMatchObject({
        exitCode: 0,
        stdout: expect.stringContaining("restart-needed"),
      });
    }
  });

  test("does not call a node unregistered when it cannot ask", async () => {
    await using agent = await Agent.start(await sharedCluster(), { server: "https://127.0.0.1:1" });
    await agent.untilProblem("connection-refused");
    expect((await agent.run(["status"])).stdout).toContain("state unknown while offline");
  });
});
