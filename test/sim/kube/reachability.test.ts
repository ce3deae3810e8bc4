import { expect, test } from "bun:test";
import { FEATURES } from "../../../src/agent/features.ts";
import { MINUTE, SECOND } from "../world/time.ts";
import { World } from "../world/world.ts";

async function observed() {
  const found = { resumptions: 0, connections: 0 };
  async function start({ api, client }) {
    found.reachability = api.reachability;
    found.reachability.resumed.subscribe(() => found.resumptions++);
    client.link.connected.subscribe(() => found.connections++);
    return {};
  }
  const world = await World.ready({ features: [{ enabled: () => true, load: async () => ({ start }) }, ...FEATURES] });
  return { world, found };
}

test.each([
  ["a server that stops", ({ server }) => server.stop(), 8 * SECOND],
  ["a partition", ({ wire }) => wire.partition(), 25 * SECOND],
  ["a balancer's 503", ({ server }) => server.inject(() => ({ status: 503, fromBalancer: true })), 11 * SECOND],
])("%s makes the API server unreachable, until it is over", async (_, begin, withinMs) => {
  const { world, found } = await observed();
  expect(found.reachability.state).toBe("reachable");
  const end = begin(world);
  await world.until("unreachable", () => found.reachability.state === "unreachable", withinMs);
  end();
  await world.until("reachable", () => found.reachability.isReachable, 20 * SECOND);
});

test("an outage that the connection outlasts ends in a resumption, and no connection is announced", async () => {
  const { world, found } = await observed();
  const before = { ...found };
  const end = world.server.inject(() => ({ status: 503, fromBalancer: true }));
  await world.until("unreachable", () => !found.reachability.isReachable, 11 * SECOND);
  end();
  await world.run(MINUTE);
  expect([found.resumptions - before.resumptions, found.connections - before.connections]).toEqual([1, 0]);
});
