/** A status goes by the API server's date: a Job's back-off is counted from its container's end. */
import { expect, test } from "bun:test";
import { DAY, HOUR, MINUTE, SECOND } from "../../world/time.ts";
import { PodWorld } from "../pod-world.ts";

const SKEWS = [
  ["ahead", 200 * DAY],
  ["behind", -5 * HOUR],
] as const;

/** In whole minutes. */
const ageOf = ({ world }: PodWorld, time: string): number =>
  Math.floor((world.time.dateMs - Date.parse(time) + 2000) / MINUTE);

test.each(SKEWS)("with a clock that is %s, a container's start and end have the true date", async (_, skewMs) => {
  const podWorld = PodWorld.off();
  const { world } = podWorld;
  world.device.boot(skewMs);
  await world.until("Ready", () => world.isReady, 2 * MINUTE);
  podWorld.create("job", { restartPolicy: "Never" }, ["exit", "1", String(3 * MINUTE)]);
  await world.run(5 * MINUTE + 30 * SECOND);
  const { startedAt, finishedAt } = podWorld.pod("job").status.containerStatuses[0].state.terminated;
  expect([ageOf(podWorld, startedAt), ageOf(podWorld, finishedAt)]).toEqual([5, 2]);
});

test.each(SKEWS)(
  "a pod that ends after an offline boot with a clock that is %s gets the true date later",
  async (_, skewMs) => {
    const podWorld = await PodWorld.ready();
    const { world } = podWorld;
    podWorld.create("job", { restartPolicy: "OnFailure" }, ["exit", "0", String(3 * MINUTE)]);
    await world.run(MINUTE);
    const heal = world.wire.partition();
    world.device.cutPower();
    world.device.boot(skewMs);
    await world.run(10 * MINUTE);
    heal();
    await world.run(2 * MINUTE + 30 * SECOND);
    const { containerStatuses, conditions } = podWorld.pod("job").status;
    const { startedAt, finishedAt } = containerStatuses[0].state.terminated;
    const unready = conditions.find(({ type }) => type === "Ready").lastTransitionTime;
    expect([startedAt, finishedAt, unready].map((time) => ageOf(podWorld, time))).toEqual([12, 9, 9]);
  },
);
