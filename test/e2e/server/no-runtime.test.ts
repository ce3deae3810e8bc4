import { expect, test } from "bun:test";
import { join } from "node:path";
import { Agent } from "../../support/agent.ts";
import { nodePath } from "../../support/api.ts";
import { ask } from "../../support/callers.ts";
import { issue, USAGE, usage } from "../../support/chains.ts";
import { sharedCluster } from "../../support/cluster.ts";
import { freePort } from "../../support/ports.ts";

const cluster = await sharedCluster();

test("with --enable-server, a node with no runtime serves its own routes to authorized callers only", async () => {
  const port = await freePort();
  await using agent = await Agent.start(cluster, {
    flags: ["--enable-server", "--address=127.0.0.1", `--port=${port}`],
  });
  await agent.untilReady();
  const { status } = await cluster.api.get(nodePath(agent.name));
  expect([status.daemonEndpoints.kubeletEndpoint.Port, status.nodeInfo.containerRuntimeVersion]).toEqual([
    port,
    "none",
  ]);
  const pem = await Bun.file(join(cluster.dir, "admin.pem")).text();
  const asAdmin = (path) => ask(port, path, { cert: pem, key: pem });
  expect(JSON.parse((await asAdmin("/status")).text).node.name).toBe(agent.name);
  expect(JSON.parse((await asAdmin("/events")).text).events[0].reason).toBe("AgentStarted");
  expect((await asAdmin("/metrics")).text).toContain("limpet_ready 1");
  for (const path of ["/healthz", "/readyz"]) expect((await asAdmin(path)).text).toBe("ok");
  expect(await asAdmin("/containerLogs/a/b/c")).toMatchObject({
    status: 404,
    text: expect.stringContaining("no runtime"),
  });
  expect((await ask(port, "/events")).status).toBe(401);
});

test("a caller may have P-521 alone, and the log explains one whose keyUsage lacks digitalSignature", async () => {
  const port = await freePort();
  await using agent = await Agent.start(cluster, {
    flags: ["--enable-server", "--address=127.0.0.1", `--port=${port}`],
  });
  await agent.untilReady();
  const caller = ({ pem, key }, ecdhCurve) => ({ cert: pem, key, ecdhCurve });
  const onP521 = caller(issue("caller", undefined, { key: "P-521" }), "P-521");
  expect((await ask(port, "/healthz", onP521)).status).toBe(401);
  const encipherer = caller(issue("caller", undefined, { key: 2048, extensions: [usage(USAGE.encipher)] }));
  for (let times = 0; times < 2; times++) await expect(ask(port, "/healthz", encipherer)).rejects.toThrow();
  await agent.until("the log's line", () => agent.process.output.includes("Issue that certificate again"));
  expect(agent.process.output.match(/keyUsage lacks digitalSignature/g)).toHaveLength(1);
});

test("without it, no port opens", async () => {
  const port = await freePort();
  await using agent = await Agent.start(cluster, { flags: ["--address=127.0.0.1", `--port=${port}`] });
  await agent.untilReady();
  await expect(ask(port, "/healthz")).rejects.toThrow();
});
