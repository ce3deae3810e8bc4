import { expect, test } from "bun:test";
import { HOUR } from "../../world/time.ts";
import { PodWorld } from "../pod-world.ts";

test("a pull that takes hours is not cancelled", async () => {
  const podWorld = await PodWorld.ready();
  podWorld.runtime.slowMs.PullImage = 3 * HOUR;
  podWorld.create("app", { containers: [{ name: "main", image: "app:1", imagePullPolicy: "Always" }] });
  await podWorld.world.until("Ready", () => podWorld.isReady("app"), 4 * HOUR);
  expect(podWorld.runtime.pulls).toEqual(["app:1"]);
});
