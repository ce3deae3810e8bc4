import { expect, test } from "bun:test";
import { condition } from "../../support/api.ts";
import { FOLLOWS, publish } from "../identity/ca-rotation.ts";
import { HOUR, MINUTE, SECOND } from "../world/time.ts";
import { World } from "../world/world.ts";

const shown = (world) => condition(world.node, "LimpetProblem");
const writes = ({ requests }) => requests.filter(({ body }) => String(body).includes("LimpetProblem")).length;

async function following(flags = []) {
  const world = new World({ flags: [...FOLLOWS, ...flags] });
  const mend = () => publish(world, [world.authority.roles.server]);
  mend();
  world.device.boot();
  await world.until("Ready", () => world.isReady, MINUTE);
  await world.run(2 * MINUTE);
  return { world, mend, spoil: () => publish(world, "<html>") };
}

test("a warning that needs an administrator is written once, outlasts a restart, and is removed once", async () => {
  const { world, mend, spoil } = await following();
  expect(shown(world)).toBeUndefined();
  const seen = world.observe();
  spoil();
  await world.until("shown", () => shown(world), 45 * SECOND);
  const first = shown(world);
  expect(first).toMatchObject({ status: "True", reason: "CaBundleUnusable" });
  expect(first.message).toMatch(/no whole PEM certificate.*\[ca-bundle-unusable\]/);
  await world.run(3 * HOUR);
  world.device.kill();
  world.device.boot();
  await world.run(HOUR);
  expect([shown(world), writes(seen)]).toEqual([first, 1]);
  mend();
  await world.until("removed", () => !shown(world), 45 * SECOND);
  await world.run(HOUR);
  expect([writes(seen), world.seen.lostReady]).toEqual([2, []]);
});

test("a problem that ended while the agent was off is removed", async () => {
  const { world, mend, spoil } = await following();
  spoil();
  await world.until("shown", () => shown(world), MINUTE);
  world.device.kill();
  mend();
  world.device.boot();
  await world.until("removed", () => !shown(world), 90 * SECOND);
});

test("a brief problem, an outage and a wrong clock cost no write", async () => {
  const { world, mend, spoil } = await following();
  const seen = world.observe();
  spoil();
  await world.until("found", () => world.problems.includes("ca-bundle-unusable"), MINUTE);
  mend();
  for (const outageMs of [20 * SECOND, 2 * MINUTE, HOUR]) {
    await world.run(MINUTE);
    const heal = world.wire.partition();
    await world.run(outageMs);
    heal();
  }
  world.device.clock.skewMs = HOUR;
  await world.run(HOUR);
  expect([world.problems, writes(seen)]).toEqual([["clock-skew"], 0]);
});

test.each([
  [[], 48],
  [["--metered"], 24],
])("with %j, a problem that comes and goes for hours stays shown, at a bounded cost", async (flags, changes) => {
  const { world, mend, spoil } = await following(flags);
  const seen = world.observe();
  const rounds = (3 * HOUR) / (4 * MINUTE);
  let shownRounds = 0;
  for (let round = 0; round < rounds; round++) {
    spoil();
    await world.run(2 * MINUTE);
    if (shown(world)) shownRounds++;
    mend();
    await world.run(2 * MINUTE);
  }
  expect(shownRounds).toBe(rounds);
  expect(writes(seen)).toBeWithin(10, 2 * (5 + changes / 8) + 2);
  await world.until("removed", () => !shown(world), HOUR + MINUTE);
});
