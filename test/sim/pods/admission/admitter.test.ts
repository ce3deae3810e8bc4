/** Which pods are let in, and how fast the others are rejected. */
import { expect, test } from "bun:test";
import { type Json, nodePath } from "../../../support/api.ts";
import { DAY, HOUR, MINUTE, SECOND } from "../../world/time.ts";
import { NAME } from "../../world/world.ts";
import { PODS, PodWorld } from "../pod-world.ts";

const EMPTY_LIST = { json: { metadata: { resourceVersion: "1" }, items: [] } };

function mounting(volume: Json): Json {
  return {
    volumes: [{ name: "v", ...volume }],
    containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }] }],
  };
}

test("a pod with a node selector runs after an empty first list of Nodes and a watch that dies at once", async () => {
  const podWorld = PodWorld.off();
  const { world } = podWorld;
  const heal = world.server.inject(({ path, method }) => {
    if (!path.startsWith("/api/v1/nodes")) return undefined;
    if (path.includes("watch=")) return "empty";
    return method === "GET" && path.includes("?") ? EMPTY_LIST : { status: 503 };
  });
  world.device.boot();
  await world.run(5 * SECOND);
  podWorld.create("picky", { nodeSelector: { site: "quay" } });
  await world.run(2 * MINUTE);
  expect([podWorld.pod("picky").status, podWorld.runtime.sandboxes.size]).toEqual([{ phase: "Pending" }, 0]);
  expect(world.problems).toContain("node-not-in-view");
  heal();
  await world.until("Ready", () => podWorld.isReady("picky"), 2 * MINUTE);
  expect(world.problems).not.toContain("node-not-in-view");
});

test("a pod is not rejected for a label that only a stale view of the Node lacks", async () => {
  const podWorld = PodWorld.off();
  const { world } = podWorld;
  world.server.inject(({ path }) => path.startsWith("/api/v1/nodes?watch") && { delayMs: DAY });
  world.device.boot();
  await world.until("Ready", () => world.isReady, MINUTE);
  await world.run(10 * SECOND);
  world.server.objects.patch(nodePath(NAME), { metadata: { labels: { camera: "yes" } } });
  const heal = world.server.inject(
    ({ path, method }) => method === "GET" && path === nodePath(NAME) && { status: 500 },
  );
  podWorld.create("fits", { nodeSelector: { camera: "yes" } });
  podWorld.create("misfit", { nodeSelector: { camera: "no" } });
  await world.run(30 * SECOND);
  expect(["fits", "misfit"].map((name) => podWorld.pod(name).status.phase)).toEqual(["Pending", "Pending"]);
  heal();
  await world.until(
    "decided",
    () => podWorld.isReady("fits") && podWorld.pod("misfit").status.reason === "NodeAffinity",
    MINUTE,
  );
});

test("a controller that replaces each rejected pod gets five at once, then four an hour", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  let made = 0;
  const replace = (): unknown =>
    podWorld.create(`doomed${made++}`, { hostUsers: false }, undefined, {
      ownerReferences: [{ kind: "ReplicaSet", name: "r", uid: "r" }],
    });
  world.server.objects.changed.subscribe(
    ({ path, object }) => path.startsWith(PODS) && object.status.phase === "Failed" && world.time.after(10, replace),
  );
  replace();
  await world.run(2 * HOUR + MINUTE);
  expect(made - 1).toBe(5 + 8);
});

test("a pod with a value from a newer Kubernetes is rejected by name, and costs no other pod anything", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  await podWorld.run("old");
  world.server.objects.patch(`${PODS}/old`, { spec: { dnsPolicy: "FromTheFuture" } });
  podWorld.create("odd", { containers: [{ name: "main", image: "app:1", imagePullPolicy: "Sometimes" }] });
  await podWorld.run("plain", mounting({ projected: { sources: null } }));
  await world.run(MINUTE);
  expect(podWorld.pod("odd").status.message).toEndWith(
    "does not support the value of spec.containers[0].imagePullPolicy",
  );
  expect(podWorld.isReady("old")).toBe(true);
});
