/** Whoever fights the node over its pods, the fight costs little data. */
import { expect, test } from "bun:test";
import { condition, type Json, nodePath } from "../../../support/api.ts";
import { HOUR, MINUTE, SECOND } from "../../world/time.ts";
import { NAME } from "../../world/world.ts";
import { PODS, PodWorld } from "../pod-world.ts";
import { boundBytes, Twin } from "../twin.ts";

const MANIFEST = "/etc/manifests/web.json";
const manifest = (image: string): string =>
  JSON.stringify({
    apiVersion: "v1",
    kind: "Pod",
    metadata: { name: "web" },
    spec: { containers: [{ name: "main", image }] },
  });
const writes = ({ world }: PodWorld): number =>
  world.seen.requests.filter(({ method, path }) => method !== "GET" && path.startsWith(PODS)).length;

async function withStaticPod(flags: string[] = []): Promise<PodWorld> {
  const podWorld = PodWorld.off({ flags: ["--pod-manifest-path=/etc/manifests", ...flags] });
  podWorld.world.disk.put(MANIFEST, manifest("app:1"));
  podWorld.world.device.boot();
  await podWorld.world.until("a mirror", () => podWorld.pod(`web-${NAME}`)?.status?.phase === "Running", 2 * MINUTE);
  return podWorld;
}

test.each([
  ["an ordinary", []],
  ["a metered", ["--metered"]],
])("on %s link, a twin that runs the same pods and another manifest costs under 24 MB a day", async (_, flags) => {
  const podWorld = await withStaticPod(flags);
  const { world } = podWorld;
  for (const name of ["a", "b"]) await podWorld.run(name);
  const twin = new Twin(podWorld);
  twin.disk.put(MANIFEST, manifest("app:2"));
  for (const wire of [world.wire, twin.wire]) boundBytes(podWorld, wire, 500_000, 1_000_000);
  twin.device.boot();
  await world.run(3 * HOUR);
  expect([twin.runtime.running().length, podWorld.runtime.running().length]).toEqual([3, 3]);
  expect(world.problems).toContain("node-name-in-use");
  twin.device.cutPower();
  await world.until("put right", () => podWorld.isReady("a") && podWorld.isReady("b"), 31 * MINUTE);
  await world.until("no problem", () => world.problems.length === 0, 2 * HOUR);
});

test("a status that another writer keeps changing is corrected twice an hour, and a crash is still told at once", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  await podWorld.run("app");
  world.observe();
  world.time.every(SECOND, () => {
    if (podWorld.pod("app").status.podIP !== "10.9.9.9")
      world.server.objects.patch(`${PODS}/app`, { status: { podIP: "10.9.9.9" } });
  });
  await world.run(HOUR + MINUTE);
  expect([writes(podWorld), world.problems]).toEqual([7, ["pod-status-contested"]]);
  runtime.exit(runtime.running()[0], 1);
  await world.until(
    "the restart",
    () => podWorld.pod("app").status.containerStatuses[0].restartCount === 1,
    3 * SECOND,
  );
});

test("a pod that the control plane marks unready with its Node is put right at once, however often", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  await podWorld.run("app");
  for (let round = 0; round < 12; round++) {
    const heal = world.wire.partition();
    await world.until("the Node unready", () => !world.isReady, 2 * MINUTE);
    const conditions = podWorld
      .pod("app")
      .status.conditions.map((it: Json) => (it.type === "Ready" ? { ...it, status: "False" } : it));
    world.server.objects.patch(`${PODS}/app`, { status: { conditions } });
    heal();
    await world.until(
      "the Node Ready",
      () => condition(world.server.objects.get(nodePath(NAME)), "Ready").status === "True",
      2 * MINUTE,
    );
    await world.until("the pod Ready", () => podWorld.isReady("app"), MINUTE);
  }
  expect(world.problems).not.toContain("pod-status-contested");
});

test("a mirror that is deleted again and again is made twice an hour, and an edit is mirrored at once", async () => {
  const podWorld = await withStaticPod();
  const { world } = podWorld;
  world.observe();
  const stop = world.time.every(
    3 * SECOND,
    () => podWorld.pod(`web-${NAME}`) && world.server.objects.delete(`${PODS}/web-${NAME}`),
  );
  await world.run(HOUR + MINUTE);
  expect(world.seen.requests.filter(({ method, path }) => method === "POST" && path.startsWith(PODS))).toHaveLength(11);
  expect(world.problems).toEqual(["pod-status-contested"]);
  stop();
  world.disk.put(MANIFEST, manifest("app:2"));
  await world.until("a mirror", () => podWorld.pod(`web-${NAME}`), MINUTE);
});

test("a token that is refused is asked for once a minute, however often its pod changes", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  world.server.inject(({ path }) => path.endsWith("/token") && { status: 403 });
  podWorld.create("app", {
    volumes: [{ name: "v", projected: { sources: [{ serviceAccountToken: { path: "token" } }] } }],
    containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }] }],
  });
  world.time.every(2 * SECOND, () =>
    world.server.objects.patch(`${PODS}/app`, { metadata: { labels: { at: `${world.time.elapsedMs}` } } }),
  );
  await world.run(20 * MINUTE);
  expect(world.seen.requests.filter(({ path }) => path.endsWith("/token")).length).toBeWithin(20, 41);
  expect(world.problems).toContain("pod-not-starting");
});
