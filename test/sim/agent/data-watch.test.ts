import { describe, expect, test } from "bun:test";
import { PodWorld } from "../pods/pod-world.ts";
import { mounting, putConfigMap, spentBytes } from "../transfers.ts";
import { HOUR, MINUTE, SECOND } from "../world/time.ts";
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

describe("the use of data", () => {
  test("is divided among its purposes, and an idle day or one large download is no cause for a warning", async () => {
    const pods = await PodWorld.ready({ flags: ["--metered"] });
    const { world } = pods;
    putConfigMap(pods, "large", "x".repeat(600_000));
    await pods.run("reader", mounting("large"));
    await world.run(HOUR);
    const { sent, received, byPurpose } = world.status.bytes;
    expect(Object.values(byPurpose).reduce((sum, bytes) => sum + bytes)).toBeWithin(
      sent + received - 2000,
      sent + received + 1,
    );
    expect(byPurpose.configMapsAndSecrets).toBeWithin(600_000, 700_000);
    for (const purpose of ["heartbeat", "node", "pods", "events", "handshakes"])
      expect(byPurpose[purpose]).toBeGreaterThan(500);
    await world.run(23 * HOUR);
    expect(world.seen.log.join()).not.toContain("data-use-high");
  });

  test.each([
    ["every 20 s", 20 * SECOND, 5 * MINUTE],
    ["only every 10 minutes", 10 * MINUTE, 80 * MINUTE],
  ])("brings a warning that names a ConfigMap which changes %s, until it stops", async (_, periodMs, withinMs) => {
    const pods = await PodWorld.ready();
    const { world } = pods;
    const change = () => putConfigMap(pods, "large", `${world.time.elapsedMs}`.padEnd(600_000));
    change();
    await pods.run("reader", mounting("large"));
    const stop = world.time.every(periodMs, change);
    await world.until("warned", () => world.problems.includes("data-use-high"), withinMs);
    expect(world.status.problems[0].message).toMatch(/a month would cost [\d.]+ GB.* ConfigMaps and Secrets$/);
    stop();
    await world.until("free of problems", () => world.problems.length === 0, withinMs);
  });
});
