import { describe, expect, test } from "bun:test";
import { PodWorld } from "../pods/pod-world.ts";
import { isMounted, mounting, putConfigMap, spentBytes } from "../transfers.ts";
import { MINUTE, SECOND } from "../world/time.ts";

describe("an unchanged ConfigMap is not downloaded again", () => {
  const SIZE = 500_000;
  const fromEnvironment = {
    containers: [{ name: "main", image: "app:1", envFrom: [{ configMapRef: { name: "large" } }] }],
  };

  test.each([
    ["when its watch expires", async ({ world }) => [world.server.objects.compact(), await world.run(61 * MINUTE)]],
    [
      "for a pod that takes the place of another",
      async (pods) => [pods.delete("reader"), await pods.world.run(MINUTE), await pods.run("next", mounting("large"))],
    ],
    ["for another pod's environment", (pods) => pods.run("other", fromEnvironment)],
    ["after a power cut", async ({ world }) => [world.device.cutPower(), world.device.boot(), await world.run(MINUTE)]],
  ])("%s", async (_, happen) => {
    const pods = await PodWorld.ready();
    putConfigMap(pods, "large", "x".repeat(SIZE));
    await pods.run("reader", mounting("large"));
    await pods.world.run(10 * SECOND);
    const downloads = () =>
      pods.world.seen.requests.filter(({ headers }) => headers.accept.endsWith("protobuf")).length;
    expect(downloads()).toBe(1);
    await happen(pods);
    expect(downloads()).toBe(1);
  });

  test("and of the versions that an outage missed, only the last is", async () => {
    const pods = await PodWorld.ready();
    const { world } = pods;
    putConfigMap(pods, "large", "x".repeat(SIZE));
    await pods.run("reader", mounting("large"));
    world.wire.killFlows();
    const before = spentBytes(world);
    for (const letter of "abcdefgh") putConfigMap(pods, "large", letter.repeat(SIZE));
    await world.run(MINUTE);
    expect(isMounted(pods, "h".repeat(SIZE))).toBe(true);
    expect(spentBytes(world) - before).toBeLessThan(1.3 * SIZE);
  });
});
