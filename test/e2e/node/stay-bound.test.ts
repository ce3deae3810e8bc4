import { expect, test } from "bun:test";
import { join } from "node:path";
import { REPOSITORY } from "../../../build/compile.ts";
import { Cluster } from "../../support/cluster.ts";
import { until } from "../../support/wait.ts";

const PODS = "/api/v1/namespaces/default/pods";
const LABELS = { "limpet/stay-bound": "true" };
const UNREACHABLE = { key: "node.kubernetes.io/unreachable", effect: "NoExecute" };
const FOR_EVER = [UNREACHABLE.key, "node.kubernetes.io/not-ready"].map((key) => ({
  key,
  operator: "Exists",
  effect: "NoExecute",
}));

test("the policy keeps labelled pods on an unreachable node, and no others", async () => {
  await using cluster = await Cluster.start({
    apiServerFlags: [
      "--feature-gates=MutatingAdmissionPolicy=true",
      "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
      "--default-unreachable-toleration-seconds=1",
    ],
  });
  const { api } = cluster;
  const create = (name, labels, tolerations, query = "") =>
    api.create(PODS + query, {
      metadata: { name, labels },
      spec: { nodeName: "edge", tolerations, containers: [{ name: "main", image: "app" }] },
    });
  await api.create("/api/v1/nodes", { metadata: { name: "edge" } });
  await until("the namespace to be usable", () => create("running"));
  await cluster.kubectl(["apply", "-f", join(REPOSITORY, "deploy/stay-bound.yaml")]);
  await until(
    "the policy to apply",
    async () => Bun.deepEquals((await create("trial", LABELS, [], "?dryRun=All")).spec.tolerations, FOR_EVER),
    { explain: () => cluster.log("kube-apiserver").slice(-2000) },
  );

  const own = [
    { key: "site", operator: "Equal", value: "quay", effect: "NoSchedule" },
    { operator: "Exists", effect: "NoExecute", tolerationSeconds: 1 },
  ];
  expect((await create("choosy", LABELS, own)).spec.tolerations).toEqual([...FOR_EVER, ...own]);
  const again = await api.patch(`${PODS}/choosy`, { metadata: { annotations: { note: "changed" } } });
  expect(again.spec.tolerations).toEqual([...FOR_EVER, ...own]);
  expect((await api.patch(`${PODS}/running`, { metadata: { labels: LABELS } })).spec.tolerations).toEqual(FOR_EVER);
  await create("labelled", LABELS);
  await create("plain");

  const evicted = async () => {
    // The node controller takes this taint off when it first sees the Node, which may be after it was put on.
    await api.patch("/api/v1/nodes/edge", { spec: { taints: [UNREACHABLE] } });
    const pods = await api.list(PODS);
    return pods.filter(({ metadata }) => metadata.deletionTimestamp).map(({ metadata }) => metadata.name);
  };
  await until("an eviction", async () => (await evicted()).length > 0);
  // This one's second begins after the others' have ended.
  await create("later");
  await until("the next eviction", async () => (await evicted()).includes("later"));
  expect(await evicted()).toEqual(["later", "plain"]);
}, 240_000);
