/** Which version of a ConfigMap or Secret a pod starts on. */
import { expect, test } from "bun:test";
import { MINUTE, SECOND } from "../../world/time.ts";
import { ROOT } from "../../world/world.ts";
import { PodWorld } from "../pod-world.ts";

const mounting = (fields = {}) => ({
  volumes: [{ name: "v", configMap: { name: "c" } }],
  containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }], ...fields }],
});
const WITH_VARIABLE = mounting({
  env: [{ name: "VERSION", valueFrom: { configMapKeyRef: { name: "c", key: "version" } } }],
});
/** Text that gzip cannot shrink much. */
const BULK = Array.from({ length: 2000 }, (_, at) => Bun.SHA512.hash(String(at), "base64")).join("");

function put({ world }, version, bulk = "") {
  const object = { metadata: { name: "c", namespace: "default" }, data: { version, bulk } };
  world.server.objects.put("/api/v1/namespaces/default/configmaps/c", object);
}

function versionsOf({ runtime, host }, { metadata: { uid } }) {
  return {
    variable: runtime.running(uid)[0]?.envs.find(({ key }) => key === "VERSION")?.value,
    file: host.volumes.get(`${ROOT}/pods/${uid}/mounts/volumes/v`)?.version,
  };
}

async function rebootOffline({ world }) {
  world.wire.partition();
  world.device.cutPower();
  world.device.boot();
  await world.run(MINUTE);
}

async function slowlyChanging() {
  const podWorld = await PodWorld.ready();
  put(podWorld, "1", BULK);
  const first = await podWorld.run("first", WITH_VARIABLE);
  await podWorld.world.run(MINUTE);
  podWorld.world.wire.bytesPerSecond = 16_000;
  put(podWorld, "2", BULK);
  await podWorld.world.run(SECOND);
  return { podWorld, first, second: podWorld.create("second", WITH_VARIABLE) };
}

test("a pod that is created while a change is being downloaded waits for it", async () => {
  const { podWorld, second } = await slowlyChanging();
  await podWorld.world.until("started", () => podWorld.starts.has("second"), 2 * MINUTE);
  await podWorld.world.run(SECOND);
  expect(versionsOf(podWorld, second)).toEqual({ variable: "2", file: "2" });
});

test("a pod that was stored before its ConfigMap came does not start offline on another pod's older copy", async () => {
  const { podWorld, first, second } = await slowlyChanging();
  const entry = `${ROOT}/checkpoint/${second.metadata.uid}.json`;
  await podWorld.world.until("stored", () => podWorld.world.disk.live.has(entry), 30 * SECOND);
  await podWorld.world.run(SECOND);
  await rebootOffline(podWorld);
  expect([versionsOf(podWorld, first), versionsOf(podWorld, second)]).toEqual([{ variable: "1", file: "1" }, {}]);
});

/** Makes a change, and cuts the power at the instant when the pod's files have been swapped. */
async function cutAsProjected({ world, host: { mounts } }, change) {
  const { project } = mounts;
  mounts.project = async (...args) => {
    mounts.project = project;
    await project(...args);
    world.device.cutPower();
  };
  change();
  await world.until("the cut", () => mounts.project === project, MINUTE);
}

test("a power cut just as a pod is given a change does not bring the older version back", async () => {
  const podWorld = await PodWorld.ready();
  put(podWorld, "1");
  const pod = await podWorld.run("app", WITH_VARIABLE);
  await podWorld.world.run(MINUTE);
  await cutAsProjected(podWorld, () => put(podWorld, "2"));
  await rebootOffline(podWorld);
  expect(versionsOf(podWorld, pod)).toEqual({ variable: "2", file: "2" });
});

const OPTIONAL = { ...mounting(), volumes: [{ name: "v", configMap: { name: "c", optional: true } }] };

test("a power cut just as an optional ConfigMap appears does not take it away again", async () => {
  const podWorld = await PodWorld.ready();
  const pod = await podWorld.run("app", OPTIONAL);
  await podWorld.world.run(MINUTE);
  await cutAsProjected(podWorld, () => put(podWorld, "1"));
  await rebootOffline(podWorld);
  expect(versionsOf(podWorld, pod).file).toBe("1");
});

test("a deleted ConfigMap returns after a power cut only to the pod that cannot do without it", async () => {
  const podWorld = await PodWorld.ready();
  put(podWorld, "1");
  const [optional, required] = [await podWorld.run("optional", OPTIONAL), await podWorld.run("required", mounting())];
  await podWorld.world.run(MINUTE);
  await cutAsProjected(podWorld, () => podWorld.world.server.objects.delete("/api/v1/namespaces/default/configmaps/c"));
  await rebootOffline(podWorld);
  expect([versionsOf(podWorld, optional).file, versionsOf(podWorld, required).file]).toEqual([undefined, "1"]);
  expect(podWorld.runtime.running()).toHaveLength(2);
});

test("three changes during a stall of the disk, in which one pod is deleted, leave the last one stored", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  put(podWorld, "0");
  await podWorld.run("leaving", WITH_VARIABLE);
  const staying = await podWorld.run("staying", WITH_VARIABLE);
  await world.run(MINUTE);
  world.disk.stalled = new Promise((resume) => world.time.after(3 * SECOND, resume));
  for (const version of ["1", "2", "3"]) {
    if (version === "3") podWorld.delete("leaving");
    await world.run(400);
    put(podWorld, version);
    await world.run(400);
  }
  await world.run(MINUTE);
  await rebootOffline(podWorld);
  expect(versionsOf(podWorld, staying)).toEqual({ variable: "3", file: "3" });
});

test("a change that a full disk cannot hold is not undone by a reboot", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  put(podWorld, "1");
  const pod = await podWorld.run("app", WITH_VARIABLE);
  await world.run(MINUTE);
  world.disk.full = true;
  put(podWorld, "2");
  await world.until("changed", () => versionsOf(podWorld, pod).file === "2", MINUTE);
  expect(world.status.pods[0].offline).toMatchObject({ starts: false, reason: "the ConfigMap c has not been stored" });
  await rebootOffline(podWorld);
  expect(versionsOf(podWorld, pod)).toEqual({});
});

test("a change that a read-only disk can neither store nor rule out is held back until it can", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  put(podWorld, "1");
  const pod = await podWorld.run("app", WITH_VARIABLE);
  await world.run(MINUTE);
  world.disk.readOnly = true;
  put(podWorld, "2");
  await world.run(2 * MINUTE);
  expect(versionsOf(podWorld, pod).file).toBe("1");
  expect(world.problems).toContain("checkpoint-unwritable");
  world.disk.readOnly = false;
  await world.until("changed", () => versionsOf(podWorld, pod).file === "2", 2 * MINUTE);
  await rebootOffline(podWorld);
  expect(versionsOf(podWorld, pod)).toMatchObject({ file: "2" });
});

test("pods that arrive during one read of their ConfigMap share the next", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  put(podWorld, "1");
  await podWorld.run("first", mounting());
  world.wire.roundTripMs = 2 * SECOND;
  const before = world.time.elapsedMs;
  const names = Array.from({ length: 20 }, (_, at) => `pod-${at}`);
  for (const name of names) {
    podWorld.create(name, mounting());
    await world.run(50);
  }
  await world.until("all started", () => names.every((name) => podWorld.starts.has(name)), 2 * MINUTE);
  expect(world.time.elapsedMs - before).toBeLessThan(20 * SECOND);
});
