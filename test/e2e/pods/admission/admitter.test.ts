/** Admission that rests on the Node object. */
import { beforeAll, describe, expect, test } from "bun:test";
import { type Json, nodePath } from "../../../support/api.ts";
import type { SeenRequest } from "../../../support/balancer.ts";
import { Cluster } from "../../../support/cluster.ts";
import { Host } from "../../../support/host.ts";
import type { Network } from "../../../support/network.ts";
import { agentOptions, container, podCluster, Site } from "../../../support/pods.ts";
import { Relay } from "../../../support/relay.ts";
import { lacksRoot } from "../../../support/tools.ts";

const STORY_MS = 300_000;
const EMPTY_LIST = JSON.stringify({ kind: "NodeList", metadata: { resourceVersion: "1" }, items: [] });

const isNodeWatch = ({ path }: SeenRequest): boolean => path.startsWith("/api/v1/nodes?watch=");

describe.skipIf(lacksRoot("the admission of pods")).concurrent("a pod", () => {
  let network: Network;
  let cluster: Cluster;

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
  }, 240_000);

  test(
    "with a node selector runs after an empty first list of Nodes and a watch that dies at once",
    async () => {
      await using host = await Host.start({ network });
      await using relay = await Relay.start(cluster, { terminate: "http2" });
      await network.publish(relay.port);
      let readable = false;
      relay.balancer.intercept = (request) => {
        if (isNodeWatch(request)) return { status: 200, body: "" };
        if (request.method !== "GET") return undefined;
        if (request.path.startsWith("/api/v1/nodes?")) return { status: 200, body: EMPTY_LIST };
        return request.path === nodePath(host.name) && !readable ? { status: 503 } : undefined;
      };
      const site = await Site.create(cluster, host);
      await site.create("early", { nodeSelector: { site: "quay" } });
      const agent = await host.startAgent(cluster, {
        ...agentOptions({ nodeWaitTimeout: "1s" }, ["--node-labels=site=quay"]),
        server: `https://${network.address}:${relay.port}`,
      });
      site.agent = agent;
      await agent.untilProblem("node-not-in-view");
      await agent.until("the pod to be seen", async () => (await agent.status()).pods.length > 0);
      expect([(await site.get("early")).status.phase, (await host.containerd.tasks()).size]).toEqual(["Pending", 0]);

      readable = true;
      await agent.until("a watch to die", () => relay.balancer.requests.some(isNodeWatch));
      await site.untilReady("early");

      // No list or watch ever shows this label.
      await cluster.api.patch(nodePath(host.name), { metadata: { labels: { camera: "yes" } } });
      await site.run("late", { nodeSelector: { camera: "yes" } });
      await site.create("misfit", { nodeSelector: { camera: "no" } });
      expect((await site.untilPhase("misfit", "Failed")).status.reason).toBe("NodeAffinity");
    },
    STORY_MS,
  );

  test(
    "is rejected for a NoExecute taint, unless it tolerates it",
    async () => {
      // A controller would race the agent to delete the pod.
      await using bare = await Cluster.start({ network, controllers: false });
      await using host = await Host.start({ network });
      const agent = await host.startAgent(bare, agentOptions({}, ["--register-with-taints=wet=yes:NoExecute"]));
      await agent.untilReady();
      const namespace = "/api/v1/namespaces/default";
      await bare.api.create(`${namespace}/serviceaccounts`, {
        metadata: { name: "default" },
        automountServiceAccountToken: false,
      });
      const outcome = async (name: string, tolerations: Json[]): Promise<Json> => {
        const spec = { nodeName: host.name, containers: [container()], tolerations };
        await bare.api.create(`${namespace}/pods`, { metadata: { name }, spec });
        return agent.until(`${name} to run or fail`, async () => {
          const { status } = await bare.api.get(`${namespace}/pods/${name}`);
          return status.phase !== "Pending" && status;
        });
      };
      expect(await outcome("dry", [])).toMatchObject({ phase: "Failed", reason: "TaintToleration" });
      expect((await outcome("diver", [{ key: "wet", value: "yes", effect: "NoExecute" }])).phase).toBe("Running");
      expect((await host.containerd.tasks()).size).toBe(2);
    },
    STORY_MS,
  );
});
