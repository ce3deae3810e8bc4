import { expect, test } from "bun:test";
import { MINUTE } from "../world/time.ts";
import { Harbour } from "./harbour.ts";

const MIB = 1 << 20;

async function bootWith(features) {
  const harbour = Harbour.off();
  Object.assign(harbour.features, features);
  harbour.world.device.boot();
  await harbour.world.until("Ready", () => harbour.world.isReady, 2 * MINUTE);
  return harbour;
}

test("without AppArmor a pod that asks for a profile is rejected, and an unconfined one runs", async () => {
  const harbour = await bootWith({ appArmor: false });
  const profile = (type) => ({ securityContext: { appArmorProfile: { type } } });
  harbour.create("confined", profile("RuntimeDefault"));
  await harbour.run("free", profile("Unconfined"));
  expect(harbour.pod("confined").status).toMatchObject({ phase: "Failed", reason: "AppArmor" });
});

test("with memory reserved, a pod is evicted once pods have used what is allocatable, though the device has room", async () => {
  const harbour = await Harbour.ready({ flags: ["--system-reserved=memory=724Mi"] });
  const { world, runtime } = harbour;
  harbour.excused.add((await harbour.run("hog")).metadata.uid);
  runtime.memoryBytes.set("hog", 190 * MIB);
  await world.run(MINUTE);
  expect(harbour.isReady("hog")).toBe(true);
  runtime.memoryBytes.set("hog", 210 * MIB);
  await world.until("evicted", () => harbour.pod("hog").status.reason === "Evicted", MINUTE);
});
