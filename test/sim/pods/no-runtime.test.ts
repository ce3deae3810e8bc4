/** A device whose setting of a runtime has gone. */
import { expect, test } from "bun:test";
import { HOUR, MINUTE, SECOND } from "../world/time.ts";
import { NAME, World } from "../world/world.ts";
import { PODS, PodWorld } from "./pod-world.ts";

/** Restarts the agent with this flag in place of the one for the runtime. */
async function restartWith(podWorld: PodWorld, flag: string): Promise<void> {
  const { world } = podWorld;
  podWorld.killAgent();
  world.device.flags[0] = flag;
  world.device.boot();
  await world.run(5 * MINUTE);
}

test("stored pods are neither failed nor deleted while no runtime is set, and are looked after again once one is", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  const [setting] = world.device.flags;
  for (const name of ["stays", "goes"]) await podWorld.run(name);
  podWorld.killAgent();
  podWorld.delete("goes");
  await restartWith(podWorld, "--v=2");
  expect([podWorld.isReady("stays"), podWorld.isReady("goes"), world.problems]).toEqual([
    true,
    true,
    ["runtime-not-set"],
  ]);
  await restartWith(podWorld, setting);
  expect([podWorld.starts.get("stays").length, runtime.running().length, podWorld.pod("goes")]).toEqual([
    1,
    1,
    undefined,
  ]);
});

test("a runtime that is set to nothing does refuse stored pods", async () => {
  const podWorld = await PodWorld.ready();
  await podWorld.run("app");
  await restartWith(podWorld, "--container-runtime-endpoint=");
  expect([podWorld.pod("app").status.reason, podWorld.world.problems]).toEqual(["NoContainerRuntime", []]);
});

test("a refusal that another writer keeps undoing is written twice an hour", async () => {
  const world = await World.ready();
  const pod = {
    metadata: { name: "app", namespace: "default" },
    spec: { nodeName: NAME },
    status: { phase: "Pending" },
  };
  world.server.objects.put(`${PODS}/app`, pod);
  world.time.every(5 * SECOND, () => world.server.objects.patch(`${PODS}/app`, { status: { phase: "Running" } }));
  await world.run(HOUR + MINUTE);
  expect(world.seen.requests.filter(({ path }) => path.startsWith(`${PODS}/app`))).toHaveLength(7);
});

test("a refusal that keeps getting no answer is a problem until it is written", async () => {
  const world = await World.ready();
  const heal = world.server.inject(({ path }) => path.startsWith(`${PODS}/app`) && { delayMs: HOUR });
  const pod = { metadata: { name: "app", namespace: "default" }, spec: { nodeName: NAME }, status: {} };
  world.server.objects.put(`${PODS}/app`, pod);
  await world.run(10 * MINUTE);
  expect(world.problems).toEqual(["pod-update-failing"]);
  heal();
  await world.run(10 * MINUTE);
  expect(world.problems).toEqual([]);
});
