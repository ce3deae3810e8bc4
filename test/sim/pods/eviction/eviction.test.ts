import { expect, test } from "bun:test";
import type { Json } from "../../../support/api.ts";
import { MINUTE, SECOND } from "../../world/time.ts";
import { PodWorld } from "../pod-world.ts";

const MIB = 1 << 20;
const ROOT = "/var/lib/limpet";

/** Runs a pod that the agent may stop, and gives its UID. */
async function expendable(podWorld: PodWorld, name: string, spec: Json = {}): Promise<string> {
  const { uid } = (await podWorld.run(name, spec)).metadata;
  podWorld.excused.add(uid);
  return uid;
}

function fillVolume(podWorld: PodWorld, uid: string, mebibytes: number): void {
  podWorld.host.fileBytes.set(`${ROOT}/pods/${uid}/mounts/volumes/v`, mebibytes * MIB);
}

async function untilEvicted(podWorld: PodWorld, name: string): Promise<string> {
  await podWorld.world.until(`${name} evicted`, () => podWorld.pod(name).status.reason === "Evicted", 2 * MINUTE);
  return podWorld.pod(name).status.message;
}

test("when process ids run short the pod with the most goes, and one with a handful never", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--eviction-hard=pid.available<1000"] });
  const { world } = podWorld;
  for (const [name, count] of Object.entries({ calm: 5, busy: 100, forking: 30_000 }))
    podWorld.host.processes.set(await expendable(podWorld, name), count);
  world.device.freePids = 999;
  expect(await untilEvicted(podWorld, "forking")).toEndWith("pids. The pod was using 30000 processes.");
  expect(podWorld.isReady("busy")).toBe(true);
  await world.run(2 * MINUTE);
  expect([podWorld.isReady("calm"), podWorld.isReady("busy")]).toEqual([true, false]);
});

test("when inodes run short the pod with the most files goes, however small, and no other once they are back", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  const large = await expendable(podWorld, "large");
  fillVolume(podWorld, large, 90);
  podWorld.host.inodes.set(large, 1000).set(await expendable(podWorld, "many"), 300_000);
  world.device.freeInodes = 100;
  expect(await untilEvicted(podWorld, "many")).toEndWith("inodes. The pod was using 300000 inodes.");
  world.device.freeInodes = 400_000;
  await world.run(2 * MINUTE);
  expect(podWorld.isReady("large")).toBe(true);
});

test("new pods are kept out for as long as the Node shows pressure, though its cause has gone", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  world.device.freeInodes = 100;
  await world.run(20 * SECOND);
  world.device.freeInodes = 400_000;
  await world.run(4 * MINUTE);
  podWorld.create("early");
  expect(await untilEvicted(podWorld, "early")).toContain("DiskPressure");
  await world.run(80 * SECOND);
  await podWorld.run("late");
});

test("a container whose files and logs together pass its own limit is evicted, though its pod is within the sum", async () => {
  const podWorld = await PodWorld.ready();
  const limited = (name: string, limit: string): Json => ({
    ...{ name, image: "app:1" },
    resources: { limits: { "ephemeral-storage": limit } },
  });
  const uid = await expendable(podWorld, "app", { containers: [limited("roomy", "1Gi"), limited("tight", "10Mi")] });
  podWorld.runtime.layerBytes.set("roomy", 50 * MIB).set("tight", 6 * MIB);
  await podWorld.world.run(MINUTE);
  expect(podWorld.isReady("app")).toBe(true);
  podWorld.host.fileBytes.set(`/var/log/pods/default_app_${uid}/tight/0.log`, 6 * MIB);
  expect(await untilEvicted(podWorld, "app")).toBe(
    'Container tight exceeded its local ephemeral storage limit "10Mi". ',
  );
});

test("an evicted pod whose network cannot be given back frees its files, and holds back no other eviction", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  fillVolume(podWorld, await expendable(podWorld, "first"), 90);
  fillVolume(podWorld, await expendable(podWorld, "second"), 50);
  runtime.fault = (method) => /^(Stop|Remove)PodSandbox$/.test(method) && "failed to destroy network";
  world.disk.full = true;
  await world.until("the first one's files gone", () => podWorld.host.fileBytes.size === 1, 30 * SECOND);
  expect(podWorld.isReady("second")).toBe(true);
  await world.until("both emptied", () => podWorld.host.fileBytes.size + runtime.containers.size === 0, MINUTE);
  runtime.fault = () => false;
  for (const name of ["first", "second"]) await untilEvicted(podWorld, name);
  await world.until("no sandbox", () => runtime.sandboxes.size === 0, MINUTE);
  expect(podWorld.pod("first").status.containerStatuses[0].state.terminated.exitCode).toBe(0);
});

test("an eviction that is stuck goes on after a restart of the agent", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  const volumes = [{ name: "v", emptyDir: { sizeLimit: "1Mi" } }];
  fillVolume(podWorld, await expendable(podWorld, "app", { volumes }), 2);
  runtime.fault = (method) => method === "StopPodSandbox" && "failed to destroy network";
  await world.until("stopped", () => runtime.running().length === 0, MINUTE);
  podWorld.killAgent();
  world.device.boot();
  await world.until("emptied", () => podWorld.host.fileBytes.size + runtime.containers.size === 0, MINUTE);
  expect(podWorld.starts.get("app")).toHaveLength(1);
});

test("what a full disk kept out of the checkpoint is stored once there is room, and the Node stays Ready", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  const configMap = (a: string): unknown =>
    world.server.objects.put("/api/v1/namespaces/default/configmaps/c", { metadata: { name: "c" }, data: { a } });
  configMap("old");
  await podWorld.run("app", {
    volumes: [{ name: "v", configMap: { name: "c" } }],
    containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }] }],
  });
  world.disk.full = true;
  configMap("new");
  expect(await world.time.run(30 * MINUTE, () => !world.isReady)).toBe(false);
  expect(world.problems).toContain("checkpoint-unwritable");
  world.disk.full = false;
  await world.until("stored", () => !world.problems.includes("checkpoint-unwritable"), 61 * SECOND);
  world.wire.partition();
  world.device.cutPower();
  world.device.boot();
  await world.until("running", () => runtime.running().length === 1, 10 * SECOND);
  expect([...podWorld.host.volumes.values()]).toEqual([{ a: "new" }]);
});

test("memory that a pod holds counts though none of its containers runs", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--eviction-hard=memory.available<600Mi"] });
  const containers = [
    { name: "main", image: "app:1", command: ["exit", "137", "1"], resources: { requests: { memory: "1Mi" } } },
  ];
  podWorld.excused.add(podWorld.create("hoarder", { containers }).metadata.uid);
  await podWorld.world.run(3 * MINUTE);
  podWorld.runtime.memoryBytes.set("hoarder", 100 * MIB);
  expect(await untilEvicted(podWorld, "hoarder")).toContain("low on resource: memory");
});

test("an eviction for process ids does not wait while another pod's files are slowly removed", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--eviction-hard=pid.available<1000"] });
  const { world, host } = podWorld;
  host.processes.set(await expendable(podWorld, "forking"), 30_000);
  const volumes = [{ name: "v", emptyDir: { sizeLimit: "1Mi" } }];
  const containers = [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }] }];
  fillVolume(podWorld, await expendable(podWorld, "writer", { volumes, containers }), 2);
  host.files.remove = () => new Promise(() => {});
  await untilEvicted(podWorld, "writer");
  world.device.freePids = 999;
  await world.run(15 * SECOND);
  expect(podWorld.pod("forking").status.reason).toBe("Evicted");
});
