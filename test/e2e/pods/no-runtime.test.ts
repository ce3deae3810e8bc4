import { expect, test } from "bun:test";
import { Agent } from "../../support/agent.ts";
import { sharedCluster, uniqueName } from "../../support/cluster.ts";

const PODS = "/api/v1/namespaces/default/pods";

test("with no runtime, a pod that is bound here anyway is rejected, and a drain still finishes", async () => {
  const cluster = await sharedCluster();
  await using agent = await Agent.start(cluster);
  await agent.untilReady();
  const bind = async (): Promise<string> => {
    const name = uniqueName("pod");
    await cluster.api.create(PODS, {
      metadata: { name },
      spec: { nodeName: agent.name, containers: [{ name: "a", image: "a" }] },
    });
    return name;
  };

  const name = await bind();
  await agent.until(
    "the pod to fail",
    async () => (await cluster.api.get(`${PODS}/${name}`)).status.phase === "Failed",
  );
  expect((await cluster.api.get(`${PODS}/${name}`)).status).toMatchObject({
    reason: "NoContainerRuntime",
    message: expect.stringContaining("containerRuntimeEndpoint"),
  });
  await agent.until("its Event", async () =>
    (await cluster.api.events(name)).some(({ reason }) => reason === "NoContainerRuntime"),
  );

  // The API server removes a failed pod by itself. One that is deleted while still Pending waits for its node.
  await agent.stop();
  const pending = await bind();
  await cluster.api.delete(`${PODS}/${pending}`);
  expect(await cluster.api.find(`${PODS}/${pending}`)).toBeDefined();
  await agent.start();
  await cluster.kubectl(["drain", agent.name, "--force", "--timeout=60s"]);
  expect(await cluster.api.list(`${PODS}?fieldSelector=spec.nodeName=${agent.name}`)).toEqual([]);
}, 180_000);

test("join prints a patch that keeps kube-proxy off a node with no runtime", async () => {
  const cluster = await sharedCluster();
  const path = "/apis/apps/v1/namespaces/kube-system/daemonsets";
  const labels = { app: "kube-proxy" };
  const spec = { nodeSelector: { test: "no-node-has-this" }, containers: [{ name: "a", image: "a" }] };
  await cluster.api.create(path, {
    metadata: { name: "kube-proxy" },
    spec: { selector: { matchLabels: labels }, template: { metadata: { labels }, spec } },
  });
  const device = await Agent.prepare(cluster, { kubeconfig: false });
  const [, words, patch] = /^ {2}kubectl (.* --patch) '(.*)'$/m.exec((await device.run(cluster.joinArgs())).stdout);
  await cluster.kubectl([...words.split(" "), patch]);
  const { affinity } = (await cluster.api.get(`${path}/kube-proxy`)).spec.template.spec;
  await cluster.api.delete(`${path}/kube-proxy`);
  expect(JSON.stringify(affinity)).toContain('"key":"limpet/runtime","operator":"NotIn","values":["none"]');
});
