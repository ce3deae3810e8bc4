/** When a container, or a step that failed, is tried again. */
import { expect, test } from "bun:test";
import type { Json } from "../../../support/api.ts";
import { HOUR, MINUTE, SECOND } from "../../world/time.ts";
import { PODS, PodWorld } from "../pod-world.ts";

const pulling = (image: string, fields: Json = {}): Json => ({
  containers: [{ name: "main", image, imagePullPolicy: "Always", ...fields }],
});

test("restarts wait 0, then 10 s doubling to 5 min, and the agent's own restart does not reset that", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  podWorld.create("crash", {}, ["exit", "1", "100"]);
  await world.run(100 * SECOND);
  podWorld.killAgent();
  world.device.boot();
  await world.run(15 * MINUTE);
  const starts = podWorld.starts.get("crash") ?? [];
  const gaps = starts.slice(1).map((atMs, at) => 10 * Math.floor((atMs - starts[at]) / (10 * SECOND)));
  expect(gaps).toEqual([0, 10, 20, 40, 80, 160, 300, 300]);
  expect(podWorld.runtime.containers.size).toBe(2);
});

test("a container that waits for a Secret does not pull or list Services at each try, and starts once it comes", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  const seen = world.observe();
  podWorld.create("early", pulling("app:1", { envFrom: [{ secretRef: { name: "s" } }] }));
  await world.run(HOUR);
  expect(runtime.pulls.length).toBeWithin(1, 8);
  expect(seen.requests.filter(({ path }) => path.includes("/services")).length).toBeWithin(1, 9);
  world.server.objects.put("/api/v1/namespaces/default/secrets/s", { metadata: { name: "s" } });
  await world.until("Ready", () => podWorld.isReady("early"), 65 * SECOND);
});

test("a failure whose text differs only by an id costs no new Event or status", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  runtime.fault = (method) =>
    method === "CreateContainer" && `no room for ${Bun.SHA256.hash(`${runtime.calls}`, "hex")}`;
  podWorld.create("cramped");
  await world.run(10 * MINUTE);
  const seen = world.observe();
  await world.run(HOUR);
  const writes = seen.requests.filter(({ method, path }) => method !== "GET" && /\/(pods|events)/.test(path));
  expect(writes.filter(({ path }) => !path.includes("/events/"))).toEqual([]);
  expect(podWorld.pod("cramped").status.containerStatuses[0].state.waiting.message).toContain("no room for");
});

test("a mended image name is tried at once, however long the old one's back-off", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  runtime.fault = (method, request) => method === "PullImage" && request.image.image === "typo:1" && "not found";
  podWorld.create("app", pulling("typo:1"));
  await world.until("a long back-off", () => runtime.pulls.length === 7, HOUR);
  world.server.objects.patch(`${PODS}/app`, { spec: pulling("app:1") });
  await world.until("Ready", () => podWorld.isReady("app"), 10 * SECOND);
});
