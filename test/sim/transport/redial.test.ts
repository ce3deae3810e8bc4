import { describe, expect, test } from "bun:test";
import { watchInvariants } from "../invariants.ts";
import { DAY, Dice, MINUTE } from "../world/time.ts";
import { World } from "../world/world.ts";

describe.each(["h2", "http/1.1"])("on %s", (protocol) => {
  test.each([
    ["joined", 0.2],
    ["joined", 0.6],
    ["plugin token", 0.2],
    ["plugin certificate", 0.6],
  ])("with a %s credential, a server that rejects %p of the requests undoes no back-off", async (credential, share) => {
    const world = await World.ready({ protocol, credential, bootstrap: credential === "joined", roundTripMs: 2 });
    const peaks = watchInvariants(world);
    const dice = new Dice("rejections");
    const relent = world.server.inject(() => dice.chance(share) && { status: 401 });
    await world.run(10 * MINUTE);
    expect(peaks["requests a minute"]).toBeLessThan(100);
    expect(peaks["dials a minute"]).toBeLessThan(70);
    relent();
    await world.untilRenewal(90_000);
  });
});

test("a plugin's run that fails for a wrong clock is no problem once the clock is right", async () => {
  const world = await World.ready({ credential: "plugin token", lifeMs: 30 * MINUTE });
  world.device.cutPower();
  const heal = world.wire.partition();
  world.device.boot(3000 * DAY);
  await world.run(MINUTE);

  expect(world.seen.log.join()).toContain("gave a credential that expired");
  world.device.clock.skewMs = 0;
  heal();
  await world.until("free of problems", () => world.isReady && world.problems.length === 0, 2 * MINUTE);
});
