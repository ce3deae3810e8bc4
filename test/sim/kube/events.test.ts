import { expect, test } from "bun:test";
import { PodWorld } from "../pods/pod-world.ts";
import { MINUTE } from "../world/time.ts";

const started = ({ world }) =>
  world.server.objects.under("/api/v1/namespaces/default/events").filter(({ reason }) => reason === "Started").length;

test.each([40, 110])("when %d pods start at once, each has its Started Event within a minute", async (count) => {
  const pods = await PodWorld.ready();
  for (let at = 0; at < count; at++) pods.create(`pod${at}`);
  await pods.world.run(MINUTE);
  expect(started(pods)).toBe(count);
});

test("with --metered the Events past the burst come one a minute", async () => {
  const pods = await PodWorld.ready({ flags: ["--metered"] });
  for (let at = 0; at < 100; at++) pods.create(`pod${at}`);
  await pods.world.run(10 * MINUTE);
  expect(started(pods)).toBeWithin(68, 72);
});
