import { expect, test } from "bun:test";
import { PodWorld } from "../pods/pod-world.ts";
import { spentBytes } from "../transfers.ts";
import { HOUR, MINUTE } from "../world/time.ts";
import { World } from "../world/world.ts";

test.each([[[]], [["--metered"]]])("with %j, a pod that starts each minute for a while is no alarm", async (flags) => {
  const pods = await PodWorld.ready({ flags });
  for (let at = 0; at < 8; at++) {
    pods.create(`pod${at}`, {}, undefined, { annotations: { padding: "x".repeat(20_000) } });
    await pods.world.run(MINUTE);
  }
  await pods.world.run(2 * HOUR);
  expect(pods.world.seen.log.join()).not.toContain("data-use-high");
});

test.each([[[]], [["--metered"]]])("with %j, a runtime adds nothing to what an idle node costs", async (flags) => {
  const costs = [];
  for (const world of [await World.ready({ flags }), (await PodWorld.ready({ flags })).world]) {
    const before = spentBytes(world);
    await world.run(6 * HOUR);
    costs.push(spentBytes(world) - before);
  }
  expect(costs[1]).toBeLessThan(1.01 * costs[0]);
});
