import { expect, test } from "bun:test";
import { MINUTE } from "../../world/time.ts";
import { PodWorld } from "../pod-world.ts";

test("a pull that takes over an hour is not cancelled", async () => {
  const podWorld = await PodWorld.ready();
  podWorld.runtime.slowMs.PullImage = 70 * MINUTE;
  podWorld.create("app", { containers: [{ name: "main", image: "app:1", imagePullPolicy: "Always" }] });
  await podWorld.world.until("Ready", () => podWorld.isReady("app"), 80 * MINUTE);
  expect(podWorld.runtime.pulls).toEqual(["app:1"]);
});
