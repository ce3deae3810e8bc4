import { describe, expect, test } from "bun:test";
import { existsSync } from "node:fs";
import { join, relative } from "node:path";
import { Agent } from "../../support/agent.ts";
import { tempDir } from "../../support/cleanup.ts";
import { sharedCluster, uniqueName } from "../../support/cluster.ts";
import {
  EXEC_V1,
  FAST,
  inSeconds,
  Plugin,
  pairStatus,
  printing,
  untilRenewals,
  untilRotations,
} from "../../support/device.ts";
import { base64 } from "../../support/kubeconfig.ts";
import { Relay } from "../../support/relay.ts";

const cluster = await sharedCluster();
const problems = async (agent) => (await agent.status()).problems.map(({ code }) => code);

function start(plugin, name, { exec, fields, flags = [], ...options } = {}) {
  const kubeconfig = cluster.kubeconfig(plugin.user(exec), fields);
  return Agent.start(cluster, { name, kubeconfig, flags: [...FAST, ...flags], ...options });
}

describe.concurrent("an exec plugin", () => {
  test("gets its arguments as they are, its environment, and the cluster's details", async () => {
    const { name, tokens } = cluster.takeTokenNode();
    const apiVersion = `${EXEC_V1}beta1`;
    const record = 'printf "%s\\n" "$1" "$SITE" "$INHERITED" "$KUBERNETES_EXEC_INFO" > seen\n';
    const plugin = await Plugin.create(record + printing({ token: tokens[0] }, apiVersion));
    const rootDir = tempDir();
    const command = relative(rootDir, plugin.path);
    const exec = {
      apiVersion,
      command,
      interactiveMode: undefined,
      provideClusterInfo: true,
      args: ["$(id); a b"],
      env: [{ name: "SITE", value: "007" }],
    };
    const fields = {
      extensions: [{ name: "client.authentication.k8s.io/exec", extension: { audience: "edge", tries: 3 } }],
    };
    await using agent = await start(plugin, name, { exec, fields, rootDir, env: { INHERITED: "yes" } });
    await agent.untilReady();
    const [argument, site, inherited, info] = (await Bun.file(join(plugin.dir, "seen")).text()).split("\n");
    expect([argument, site, inherited]).toEqual(["$(id); a b", "007", "yes"]);
    const details = {
      server: cluster.server,
      "certificate-authority-data": base64(cluster.ca.cert),
      config: { audience: "edge", tries: 3 },
    };
    expect(JSON.parse(info)).toEqual({
      apiVersion,
      kind: "ExecCredential",
      spec: { interactive: false, cluster: details },
    });
    await untilRenewals(agent, 3);
    expect(await plugin.runs()).toBe(1);
  });

  test("is run again on a 401, and the request is replayed", async () => {
    const { name, tokens } = cluster.takeTokenNode();
    await using relay = await Relay.start(cluster, { terminate: "http2" });
    const plugin = await Plugin.create(printing({ token: tokens[0] }));
    await using agent = await start(plugin, name, { fields: { server: relay.server } });
    await agent.untilReady();
    await plugin.prints({ token: tokens[1] });
    relay.balancer.intercept = ({ headers }) =>
      headers.authorization.endsWith(tokens[0]) ? { status: 401 } : undefined;
    await untilRotations(agent, 1);
    await untilRenewals(agent, 2);
    expect([await plugin.runs(), (await agent.status()).heartbeat.failures]).toEqual([2, 0]);
    await agent.until("one connection", () => relay.openConnections === 1);
  });

  test.each([
    ["fails", "echo SECRET-OUT; echo vault is sealed >&2; exit 3", "ended with exit code 3: vault is sealed"],
    ["prints junk", "echo '{SECRET-OUT'; echo odd >&2", "printed no usable credential"],
    [
      "prints another version",
      printing({ token: "SECRET-OUT" }, `${EXEC_V1}beta1`),
      `its apiVersion is not ${EXEC_V1}`,
    ],
    ["prints without end", "yes SECRET-OUT", "printed more than the limit of 1 MiB"],
    ["hangs", "echo SECRET-OUT; echo waiting >&2; sleep 600", "timed out after 3 s: waiting"],
  ])(
    "that %s leaves the credential in use, shows stderr and never stdout, and is tried again",
    async (_, script, message) => {
      const { name, tokens } = cluster.takeTokenNode();
      const good = `printf '{"apiVersion":"${EXEC_V1}","kind":"ExecCredential","status":{"token":"${tokens[0]}","expirationTimestamp":"%s"}}' $(date -u -d +30sec +%FT%TZ)`;
      const plugin = await Plugin.create(good);
      await using agent = await start(plugin, name, { flags: ["--exec-timeout=3s"] });
      await agent.untilReady();
      await plugin.does(script);
      expect((await agent.untilProblem("exec-plugin-failed")).message).toContain(message);
      const status = await agent.status();
      await plugin.prints({ token: tokens[1] });
      expect([status.ready, status.heartbeat.failures]).toEqual([true, 0]);
      expect(agent.log + JSON.stringify(status)).not.toContain("SECRET-OUT");
      await untilRotations(agent, 1);
      await agent.until("no problem", async () => (await problems(agent)).length === 0);
    },
  );

  test("that repeats a secret in its error has it struck out of the log and the status", async () => {
    const script = 'echo "no $TOKEN_FILE for $VAULT_KEY at https://me:SECRET-IN-URL@vault.test" >&2; exit 1';
    const env = { VAULT_KEY: "SECRET-IN-ENV", TOKEN_FILE: "/run/device/token" };
    await using agent = await start(await Plugin.create(script), uniqueName(), { env });
    const { message } = await agent.untilProblem("exec-plugin-failed");
    expect(message).toEndWith("no /run/device/token for [redacted] at https://[redacted]@vault.test");
    expect(agent.log + JSON.stringify(await agent.status())).not.toContain("SECRET-IN");
  });

  test("that times out is ended with its whole process group, as is one that runs when the agent stops", async () => {
    const plugin = await Plugin.create("sleep 600 &\necho $! >> children\nwait");
    const children = async () => (await Bun.file(join(plugin.dir, "children")).text()).trim().split("\n");
    const alive = async (pid) => existsSync(`/proc/${pid}`) && !/\) Z/.test(await Bun.file(`/proc/${pid}/stat`).text());
    await using agent = await start(plugin, uniqueName(), { flags: ["--exec-timeout=3s"] });
    await agent.until("a second run", async () => (await children()).length >= 2);
    expect(await alive((await children())[0])).toBe(false);
    expect(await agent.stop()).toBe(0);
    await Bun.sleep(200);
    for (const pid of await children()) expect(await alive(pid)).toBe(false);
  });

  test("that keeps giving the same credential, until long after its end, is not run in a hot loop", async () => {
    const { name, tokens } = cluster.takeTokenNode();
    await using relay = await Relay.start(cluster, { terminate: "http2" });
    const end = inSeconds(20);
    const plugin = await Plugin.create(printing({ token: tokens[0], expirationTimestamp: end.toISOString() }));
    await using agent = await start(plugin, name, { fields: { server: relay.server } });
    expect((await agent.untilProblem("exec-plugin-failed")).message).toContain("expired at");
    await Bun.sleep(6000);
    expect(await plugin.runs()).toBeLessThan(12);
    const late = relay.balancer.requests.filter(
      ({ time, headers }) => headers.authorization && performance.timeOrigin + time > +end + 2000,
    );
    expect(late).toEqual([]);
  });

  test("that is missing shows its installHint", async () => {
    const exec = { command: "no-such-plugin", installHint: "apt install edge-login" };
    await using agent = await start(await Plugin.create(), uniqueName(), { exec });
    expect(await agent.untilProblem("exec-plugin-failed")).toMatchObject({ remedy: "apt install edge-login" });
  });

  test("beside a static token is not run, with a warning", async () => {
    const { name, tokens } = cluster.takeTokenNode();
    const plugin = await Plugin.create();
    await using agent = await Agent.start(cluster, {
      name,
      kubeconfig: cluster.kubeconfig({ ...plugin.user(), token: tokens[0] }),
    });
    await agent.untilReady();
    expect([await problems(agent), await plugin.runs()]).toEqual([["exec-plugin-disabled"], 0]);
  });

  test("gives a certificate whose own end counts when it is earlier than expirationTimestamp", async () => {
    const name = uniqueName();
    const notAfter = new Date(Math.floor(+inSeconds(3600) / 1000) * 1000);
    const status = {
      ...pairStatus(await cluster.ca.issueNode(name, { notAfter })),
      expirationTimestamp: inSeconds(9999),
    };
    await using agent = await start(await Plugin.create(printing(status)), name);
    await agent.untilReady();
    const { credential } = await agent.status();
    expect(credential).toMatchObject({ source: "exec", subject: `system:node:${name}`, canStayOffUntil: null });
    expect(new Date(credential.expiresAt)).toEqual(notAfter);
    expect(+new Date(credential.nextRenewalAt)).toBeLessThan(+notAfter - 1000_000);
  });
});

test("the example plugin in the manual works", async () => {
  const page = await Bun.file(join(import.meta.dir, "../../../docs/identity.md")).text();
  const { name, tokens } = cluster.takeTokenNode();
  const plugin = await Plugin.create(/```sh\n(#!\/bin\/sh[^`]*)```/.exec(page)[1]);
  await Bun.write(join(plugin.dir, "token"), `${tokens[0]}\n`);
  await using agent = await start(plugin, name, {
    exec: { env: [{ name: "TOKEN_FILE", value: join(plugin.dir, "token") }] },
  });
  await agent.untilReady();
  expect(Date.parse((await agent.status()).credential.expiresAt)).toBeWithin(Date.now(), +inSeconds(601));
});
