import { expect, test } from "bun:test";
import { MINUTE } from "../../world/time.ts";
import { PodWorld } from "../pod-world.ts";

const MIB = 1 << 20;

async function bootWith(features) {
  const podWorld = PodWorld.off();
  Object.assign(podWorld.host.features, features);
  podWorld.world.device.boot();
  await podWorld.world.until("Ready", () => podWorld.world.isReady, 2 * MINUTE);
  return podWorld;
}

test("without AppArmor a pod that asks for a profile is rejected, and an unconfined one runs", async () => {
  const podWorld = await bootWith({ appArmor: false });
  const profile = (type) => ({ securityContext: { appArmorProfile: { type } } });
  podWorld.create("confined", profile("RuntimeDefault"));
  await podWorld.run("free", profile("Unconfined"));
  expect(podWorld.pod("confined").status).toMatchObject({ phase: "Failed", reason: "AppArmor" });
});

test("with memory reserved, a pod is evicted once pods have used what is allocatable, though the device has room", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--system-reserved=memory=724Mi"] });
  const { world, runtime } = podWorld;
  podWorld.excused.add((await podWorld.run("hog")).metadata.uid);
  runtime.memoryBytes.set("hog", 190 * MIB);
  await world.run(MINUTE);
  expect(podWorld.isReady("hog")).toBe(true);
  runtime.memoryBytes.set("hog", 210 * MIB);
  await world.until("evicted", () => podWorld.pod("hog").status.reason === "Evicted", MINUTE);
});

test("on a small device, a pod is evicted near the limit of all pods, though the device has room", async () => {
  const podWorld = PodWorld.off();
  const { world, runtime } = podWorld;
  world.device.memoryBytes = 210 * MIB;
  world.device.boot();
  await world.until("Ready", () => world.isReady, 2 * MINUTE);
  podWorld.excused.add((await podWorld.run("hog")).metadata.uid);
  runtime.memoryBytes.set("hog", 70 * MIB);
  await world.run(MINUTE);
  expect(podWorld.isReady("hog")).toBe(true);
  runtime.memoryBytes.set("hog", 83 * MIB);
  await world.until("evicted", () => podWorld.pod("hog").status.reason === "Evicted", MINUTE);
});
