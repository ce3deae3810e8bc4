import { expect, test } from "bun:test";
import { Dates } from "../../../src/history/dates.ts";
import { History, MAX_ENTRIES } from "../../../src/history/history.ts";
import { PodWorld } from "../pods/pod-world.ts";
import { DAY, HOUR, MINUTE, SECOND } from "../world/time.ts";
import { NAME, ROOT, World } from "../world/world.ts";

const history = (world) => world.device.agent.health.history().events;
const entry = (world, reason) => history(world).find((it) => it.reason === reason);
const sent = (world, reason) =>
  world.server.objects.under("/api/v1/namespaces/default/events").filter((it) => it.reason === reason);

function countWrites(world) {
  const writes = { count: 0 };
  world.disk.writing.subscribe((step) => /rename.*history/.test(step) && writes.count++);
  return writes;
}

async function restart(world, stop, skewMs?) {
  stop();
  await world.run(10 * SECOND);
  world.device.boot(skewMs);
  await world.run(MINUTE);
}

test("two crashes of a container and a power cut during an outage are told on the device, and then in the cluster", async () => {
  const pods = await PodWorld.ready();
  const { world } = pods;
  await pods.run("app");
  const mend = world.wire.partition();
  for (const _ of [1, 2]) {
    await world.run(MINUTE);
    pods.runtime.exit(pods.runtime.running()[0], 3);
  }
  await world.run(30 * SECOND);
  await restart(world, () => {
    world.device.cutPower();
    pods.runtime.cutPower();
  });
  const crashed = { count: 2, message: "Container main exited with code 3" };
  expect(entry(world, "Crashed")).toMatchObject({ ...crashed, object: "Pod/default/app" });
  const reasons = history(world).map(({ reason }) => reason);
  expect(reasons.filter((it) => /^(OutageBegan|Crashed|PowerLost)$/.test(it))).toEqual([
    "OutageBegan",
    "Crashed",
    "PowerLost",
  ]);

  mend();
  await world.run(3 * MINUTE);
  expect(sent(world, "Crashed")).toMatchObject([crashed]);
  expect(sent(world, "PowerLost")).toMatchObject([{ count: 1 }]);
  expect(sent(world, "OutageEnded")[0].message).toMatch(/outage of [3-6] min, which began with connection-/);
});

test("an agent that is killed is told from a power cut", async () => {
  const world = await World.ready();
  const { device } = world;
  await restart(world, () => {
    device.kill();
    device.boots--;
  });
  expect([sent(world, "AgentCrashed").length, sent(world, "PowerLost").length]).toEqual([1, 0]);
});

test.each([
  ["in 1970", -56 * 365 * DAY],
  ["ten years ahead", 3650 * DAY],
])("what happened offline with the clock %s gets its true time once the date is known", async (_, skewMs) => {
  const world = await World.ready();
  const mend = world.wire.partition();
  await restart(world, () => world.device.cutPower(), skewMs);
  await world.run(HOUR);
  const secondCutMs = world.time.dateMs;
  await restart(world, () => world.device.cutPower(), skewMs);
  expect(history(world).at(-1).timeIsEstimate).toBe(true);
  mend();
  await world.run(5 * MINUTE);

  const boots = history(world).filter(({ reason }) => reason === "Booted");
  expect(Math.abs(Date.parse(boots.at(-1).lastTime) - secondCutMs)).toBeLessThan(20 * SECOND);
  const times = history(world).map(({ time }) => Date.parse(time));
  expect(times).toEqual(times.toSorted((a, b) => a - b));
  expect(times[0]).toBeGreaterThan(secondCutMs - 2 * HOUR);
  expect(times.at(-1)).toBeLessThanOrEqual(world.time.dateMs + SECOND);
  const [{ lastTimestamp }] = sent(world, "PowerLost");
  expect(Math.abs(Date.parse(lastTimestamp) - secondCutMs)).toBeLessThan(20 * SECOND);
});

test("an Event that was sent after an outage is not sent again after the next power cut", async () => {
  const world = await World.ready();
  const mend = world.wire.partition();
  await world.run(2 * MINUTE);
  mend();
  await world.run(2 * MINUTE);
  const [{ metadata }] = sent(world, "OutageEnded");
  const seen = world.observe();
  await restart(world, () => world.device.cutPower());
  expect(seen.requests.filter(({ path }) => path.includes(metadata.name))).toEqual([]);
  expect(sent(world, "OutageEnded")).toHaveLength(1);
});

test("unsent Events past what the device keeps arrive as one count", async () => {
  const world = await World.ready();
  const mend = world.wire.partition();
  await world.run(MINUTE);
  for (let at = 0; at < 200; at++)
    world.device.agent.events.record(
      { kind: "Pod", namespace: "default", name: `p${at}`, uid: `u${at}` },
      "Normal",
      "Many",
      "x",
    );
  await world.run(5 * SECOND);
  await restart(world, () => world.device.cutPower());
  mend();
  await world.run(5 * MINUTE);
  expect(sent(world, "Many").length).toBeLessThanOrEqual(64);
  expect(sent(world, "Many").length + sent(world, "EventsDropped")[0].count).toBe(200);
});

test("a container that keeps crashing is counted whole, and then costs about a write an hour", async () => {
  const pods = await PodWorld.ready();
  pods.create("crash", {}, ["exit", "1", "100"]);
  await pods.world.run(20 * MINUTE);
  const writes = countWrites(pods.world);
  await pods.world.run(2 * HOUR);
  expect(entry(pods.world, "Crashed").count).toBe(pods.starts.get("crash").length);
  expect(writes.count).toBeWithin(2, 6);
});

test("an agent that crashes every 10 s writes a burst, and then once in ten minutes", async () => {
  const world = await World.ready();
  const writes = countWrites(world);
  const { clock } = world.device;
  const bootedMs = world.time.elapsedMs - clock.uptimeMs();
  for (let crash = 0; crash < 90; crash++) {
    world.device.kill();
    world.device.boots--;
    world.device.boot();
    // The device stays up.
    world.device.clock.uptimeMs = () => world.time.elapsedMs - bootedMs;
    await world.run(10 * SECOND);
  }
  expect(writes.count).toBeWithin(10, 32);
});

test("a damaged history is said to be lost, and a new one begins", async () => {
  const world = await World.ready();
  await restart(world, () => {
    world.device.cutPower();
    world.disk.put(`${ROOT}/history.json`, '{"version":1,"entr');
  });
  await restart(world, () => world.device.cutPower());
  expect(entry(world, "HistoryLost").object).toBe(`Node/${NAME}`);
  expect(world.problems).toEqual([]);
});

test("what a probe printed is not kept", async () => {
  const world = await World.ready();
  const pod = { kind: "Pod", namespace: "default", name: "p", uid: "u" } as const;
  world.device.agent.events.record(pod, "Warning", "Unhealthy", "Readiness probe failed: password=hunter2");
  expect(entry(world, "Unhealthy").message).toBe("Readiness probe failed");
});

test("a flood of one reason pushes out only its own kind", () => {
  const time = { nowMs: () => 0, isDateKnown: () => true, floorMs: () => 0 };
  const kept = new History(new Dates({ uptimeMs: () => 0 }, time, "boot", []), [], undefined);
  kept.add("Node/a", "Warning", "PowerLost", "once");
  for (let at = 0; at < 1000; at++) kept.add("Node/a", "Warning", "OutageEnded", `after ${at} s`);
  expect(kept.entries).toHaveLength(MAX_ENTRIES);
  expect([kept.entries[0].message, kept.entries.at(-1).message]).toEqual(["once", "after 999 s"]);
});
