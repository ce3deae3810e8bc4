/** Pods outlast an API server that is stale, silent or away. */
import { expect, test } from "bun:test";
import type { Json } from "../../../support/api.ts";
import { DAY, HOUR, MINUTE, SECOND } from "../../world/time.ts";
import { PODS, PodWorld } from "../pod-world.ts";

const EMPTY_LIST = { json: { metadata: { resourceVersion: "1" }, items: [] } };

function mounting(volume: Json): Json {
  return {
    volumes: [{ name: "v", ...volume }],
    containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }] }],
  };
}
const WITH_TOKEN = mounting({
  projected: { sources: [{ serviceAccountToken: { path: "token", expirationSeconds: 3600 } }] },
});

test("a stale list stops no pod, and a consistent read that lacks it does", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  for (const name of ["kept", "gone"]) await podWorld.run(name);
  podWorld.killAgent();
  world.server.objects.delete(`${PODS}/gone`);
  world.server.inject(
    ({ path }) => path.startsWith("/api/v1/pods?") && (path.includes("watch=") ? { delayMs: DAY } : EMPTY_LIST),
  );
  world.device.boot();
  await world.run(10 * MINUTE);
  expect(runtime.running().map(({ labels }) => labels["io.kubernetes.pod.name"])).toEqual(["kept"]);
  expect(podWorld.starts.get("kept")).toHaveLength(1);
});

test("hours of silence stop nothing, and a crash meanwhile is mended", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  await podWorld.run("app", WITH_TOKEN);
  const heal = world.wire.partition();
  await world.run(2 * HOUR);
  runtime.exit(runtime.running()[0], 1);
  await world.until("restarted", () => runtime.running().length === 1, 3 * SECOND);
  heal();
  await world.until("reported", () => podWorld.isReady("app"), 2 * MINUTE);
  expect(podWorld.starts.get("app")).toHaveLength(2);
});

test("after an offline reboot pods are up in seconds, even if the runtime forgot them, and finished ones stay so", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  await podWorld.run("app", WITH_TOKEN);
  await podWorld.run("once", { restartPolicy: "Never" });
  const heal = world.wire.partition();
  podWorld.excused.add(podWorld.pod("once").metadata.uid);
  await world.run(10 * SECOND);
  world.device.cutPower();
  runtime.containers.clear();
  runtime.sandboxes.clear();
  world.device.boot(-world.time.dateMs);
  await world.until("running", () => runtime.running().length === 1, 4 * SECOND);
  expect([...podWorld.host.volumes.values()]).toContainEqual({ token: undefined });
  world.device.clock.skewMs = 0;
  heal();
  await world.until(
    "reported",
    () => podWorld.isReady("app") && podWorld.pod("once").status.phase === "Failed",
    5 * MINUTE,
  );
  expect([podWorld.starts.get("app")?.length, podWorld.starts.get("once")?.length]).toEqual([2, 1]);
});

test("a list of pods that the API server keeps refusing is a problem, until it is given", async () => {
  const { world } = PodWorld.off();
  const mend = world.server.inject(({ path }) => path.startsWith("/api/v1/pods") && { status: 403 });
  world.device.boot();
  await world.run(3 * MINUTE);
  expect(world.problems).toEqual(["forbidden"]);
  mend();
  await world.until("no problem", () => world.problems.length === 0, 10 * MINUTE);
});

test("with a token, a pod arrives within minutes though a proxy has lost the watch's stream and kept the connection", async () => {
  const podWorld = await PodWorld.ready({ credential: "plugin token" });
  const { world, runtime } = podWorld;
  const isPodWatch = ({ path }) => path.startsWith("/api/v1/pods?") && path.includes("watch=");
  const mend = world.server.inject((request) => isPodWatch(request) && { trickleEveryMs: DAY });
  world.observe();
  await world.until("the next watch", () => world.seen.requests.some(isPodWatch), HOUR);
  mend();
  podWorld.create("app");
  await world.until("running", () => runtime.running().length === 1, 3 * MINUTE);
});
