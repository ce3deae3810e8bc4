import { expect, test } from "bun:test";
import type { Json } from "../../support/api.ts";
import { MINUTE, SECOND } from "../world/time.ts";
import { Harbour } from "./harbour.ts";

const MIB = 1 << 20;
const ROOT = "/var/lib/limpet";

/** Runs a pod that the agent may stop, and gives its UID. */
async function expendable(harbour: Harbour, name: string, spec: Json = {}): Promise<string> {
  const { uid } = (await harbour.run(name, spec)).metadata;
  harbour.excused.add(uid);
  return uid;
}

function fillVolume(harbour: Harbour, uid: string, mebibytes: number): void {
  harbour.fileBytes.set(`${ROOT}/pods/${uid}/mounts/volumes/v`, mebibytes * MIB);
}

async function untilEvicted(harbour: Harbour, name: string): Promise<string> {
  await harbour.world.until(`${name} evicted`, () => harbour.pod(name).status.reason === "Evicted", 2 * MINUTE);
  return harbour.pod(name).status.message;
}

test("when process ids run short the pod with the most goes, and one with a handful never", async () => {
  const harbour = await Harbour.ready({ flags: ["--eviction-hard=pid.available<1000"] });
  const { world } = harbour;
  for (const [name, count] of Object.entries({ calm: 5, busy: 100, forking: 30_000 }))
    harbour.processes.set(await expendable(harbour, name), count);
  world.device.freePids = 999;
  expect(await untilEvicted(harbour, "forking")).toEndWith("pids. The pod was using 30000 processes.");
  expect(harbour.isReady("busy")).toBe(true);
  await world.run(2 * MINUTE);
  expect([harbour.isReady("calm"), harbour.isReady("busy")]).toEqual([true, false]);
});

test("when inodes run short the largest pod goes, whatever storage it requested, and no other once they are back", async () => {
  const harbour = await Harbour.ready();
  const { world } = harbour;
  const resources = { requests: { "ephemeral-storage": "1Gi" } };
  fillVolume(harbour, await expendable(harbour, "small"), 2);
  fillVolume(
    harbour,
    await expendable(harbour, "large", { containers: [{ name: "main", image: "a:1", resources }] }),
    90,
  );
  world.device.freeInodes = 100;
  expect(await untilEvicted(harbour, "large")).toContain("low on resource: inodes");
  world.device.freeInodes = 400_000;
  await world.run(2 * MINUTE);
  expect(harbour.isReady("small")).toBe(true);
});

test("new pods are kept out for as long as the Node shows pressure, though its cause has gone", async () => {
  const harbour = await Harbour.ready();
  const { world } = harbour;
  world.device.freeInodes = 100;
  await world.run(20 * SECOND);
  world.device.freeInodes = 400_000;
  await world.run(4 * MINUTE);
  harbour.create("early");
  expect(await untilEvicted(harbour, "early")).toContain("DiskPressure");
  await world.run(80 * SECOND);
  await harbour.run("late");
});

test("a container whose files and logs together pass its own limit is evicted, though its pod is within the sum", async () => {
  const harbour = await Harbour.ready();
  const limited = (name: string, limit: string): Json => ({
    ...{ name, image: "app:1" },
    resources: { limits: { "ephemeral-storage": limit } },
  });
  const uid = await expendable(harbour, "app", { containers: [limited("roomy", "1Gi"), limited("tight", "10Mi")] });
  harbour.runtime.layerBytes.set("roomy", 50 * MIB).set("tight", 6 * MIB);
  await harbour.world.run(MINUTE);
  expect(harbour.isReady("app")).toBe(true);
  harbour.fileBytes.set(`/var/log/pods/default_app_${uid}/tight/0.log`, 6 * MIB);
  expect(await untilEvicted(harbour, "app")).toBe(
    'Container tight exceeded its local ephemeral storage limit "10Mi". ',
  );
});

test("an evicted pod whose network cannot be given back frees its files, and holds back no other eviction", async () => {
  const harbour = await Harbour.ready();
  const { world, runtime } = harbour;
  fillVolume(harbour, await expendable(harbour, "first"), 90);
  fillVolume(harbour, await expendable(harbour, "second"), 50);
  runtime.fault = (method) => /^(Stop|Remove)PodSandbox$/.test(method) && "failed to destroy network";
  world.disk.full = true;
  await world.until("the first one's files gone", () => harbour.fileBytes.size === 1, 30 * SECOND);
  expect(harbour.isReady("second")).toBe(true);
  await world.until("both emptied", () => harbour.fileBytes.size + runtime.containers.size === 0, MINUTE);
  runtime.fault = () => false;
  for (const name of ["first", "second"]) await untilEvicted(harbour, name);
  await world.until("no sandbox", () => runtime.sandboxes.size === 0, MINUTE);
  expect(harbour.pod("first").status.containerStatuses[0].state.terminated.exitCode).toBe(0);
});

test("an eviction that is stuck goes on after a restart of the agent", async () => {
  const harbour = await Harbour.ready();
  const { world, runtime } = harbour;
  const volumes = [{ name: "v", emptyDir: { sizeLimit: "1Mi" } }];
  fillVolume(harbour, await expendable(harbour, "app", { volumes }), 2);
  runtime.fault = (method) => method === "StopPodSandbox" && "failed to destroy network";
  await world.until("stopped", () => runtime.running().length === 0, MINUTE);
  harbour.killAgent();
  world.device.boot();
  await world.until("emptied", () => harbour.fileBytes.size + runtime.containers.size === 0, MINUTE);
  expect(harbour.starts.get("app")).toHaveLength(1);
});

test("what a full disk kept out of the checkpoint is stored once there is room, and the Node stays Ready", async () => {
  const harbour = await Harbour.ready();
  const { world, runtime } = harbour;
  const configMap = (a: string): unknown =>
    world.server.objects.put("/api/v1/namespaces/default/configmaps/c", { metadata: { name: "c" }, data: { a } });
  configMap("old");
  await harbour.run("app", {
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
  expect([...harbour.volumes.values()]).toEqual([{ a: "new" }]);
});
