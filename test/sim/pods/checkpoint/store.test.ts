import { expect, test } from "bun:test";
import type { Json } from "../../../support/api.ts";
import { textIn } from "../../world/disk.ts";
import { MINUTE, SECOND } from "../../world/time.ts";
import { ROOT } from "../../world/world.ts";
import { PodWorld } from "../pod-world.ts";

const MOUNTING = {
  volumes: [{ name: "v", configMap: { name: "c" } }],
  containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }] }],
};

function put({ world }: PodWorld, kind: string, data: Json): void {
  world.server.objects.put(`/api/v1/namespaces/default/${kind}/c`, { metadata: { name: "c" }, data });
}

function filesWith({ world }: PodWorld, text: string): string[] {
  return [...world.disk.live.keys()].filter((path) => textIn(world.disk.live, path)?.includes(text));
}

async function rebootOffline({ world }: PodWorld): Promise<() => void> {
  const heal = world.wire.partition();
  world.device.cutPower();
  world.device.boot();
  await world.run(20 * SECOND);
  return heal;
}

test("a ConfigMap is stored once for all its pods, a change writes only that, and it goes with the last of them", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  put(podWorld, "configmaps", { a: "first-value" });
  await podWorld.run("env", {
    containers: [{ name: "main", image: "app:1", envFrom: [{ configMapRef: { name: "c" } }] }],
  });
  for (const name of ["a", "b"]) await podWorld.run(name, MOUNTING);
  await world.run(MINUTE);
  const [file, ...others] = filesWith(podWorld, "first-value");
  expect([file.startsWith(`${ROOT}/objects/`), others]).toEqual([true, []]);
  const renames: string[] = [];
  world.disk.writing.subscribe((step) => step.startsWith("rename") && renames.push(step));
  put(podWorld, "configmaps", { a: "second-value" });
  await world.run(MINUTE);
  expect(renames).toEqual([`rename ${file}`]);

  // The pod that read the first value stores its entry again as it is deleted.
  podWorld.delete("env");
  await world.run(MINUTE);
  const heal = await rebootOffline(podWorld);
  expect([...podWorld.host.volumes.values()]).toEqual([{ a: "second-value" }, { a: "second-value" }]);
  heal();
  podWorld.delete("a");
  await world.until("one deleted", () => !podWorld.pod("a"), 2 * MINUTE);
  await world.run(MINUTE);
  expect(filesWith(podWorld, "second-value")).toEqual([file]);
  podWorld.delete("b");
  await world.until("removed", () => filesWith(podWorld, "second-value").length === 0, MINUTE);
});

test("a pod whose stored ConfigMap is damaged waits for the API server, and says so", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  put(podWorld, "configmaps", { a: "first-value" });
  await podWorld.run("a", MOUNTING);
  await world.run(MINUTE);
  const [file] = filesWith(podWorld, "first-value");
  world.disk.put(file, textIn(world.disk.live, file)?.replace("first", "worst"));
  const heal = await rebootOffline(podWorld);
  expect(runtime.running()).toEqual([]);
  expect(world.problems).toContain("pod-not-starting");
  heal();
  await world.until(
    "stored again",
    () => podWorld.isReady("a") && filesWith(podWorld, "first-value").length === 1,
    2 * MINUTE,
  );
});

test("a pod that is deleted while the disk is full does not come back at an offline reboot", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  await podWorld.run("a", { containers: [{ name: "main", image: "app:1", command: ["deaf"] }] });
  await world.run(MINUTE);
  world.disk.full = true;
  podWorld.delete("a");
  await world.run(5 * SECOND);
  await rebootOffline(podWorld);
  expect(runtime.running()).toEqual([]);
});

test("the Services' variables are stored once for all pods, and are there after an offline reboot", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  const spec = { clusterIP: "10.96.0.7", ports: [{ port: 80, protocol: "TCP" }] };
  world.server.objects.put("/api/v1/namespaces/default/services/db", { metadata: { name: "db" }, spec });
  for (const name of ["a", "b", "c"]) await podWorld.run(name);
  await world.run(MINUTE);
  expect(filesWith(podWorld, "DB_SERVICE_HOST")).toEqual([expect.stringContaining(`${ROOT}/objects/`)]);
  await rebootOffline(podWorld);
  const hosts = runtime
    .running()
    .map(({ envs }: Json) => envs.find(({ key }: Json) => key === "DB_SERVICE_HOST").value);
  expect(hosts).toEqual(Array(3).fill("10.96.0.7"));
});
