import { expect, test } from "bun:test";
import { formatMicroTime } from "../../../src/values/time.ts";
import { condition, leasePath, nodePath } from "../../support/api.ts";
import { PodWorld } from "../pods/pod-world.ts";
import { HOUR, MINUTE, SECOND } from "../world/time.ts";
import { NAME, World } from "../world/world.ts";

const statusWrites = ({ seen }) => seen.requests.filter(({ path }) => path === `${nodePath(NAME)}/status`).length;

/** Undoes each write at once, as a controller or a twin with a watch would. */
function keepOverwriting({ server, time }, status) {
  const overwrite = () => server.objects.patch(nodePath(NAME), { status });
  overwrite();
  return server.objects.changed.subscribe(({ path }) => path === nodePath(NAME) && time.after(50, overwrite));
}

test.each([
  ["the boot ID", { nodeInfo: { bootID: "other" } }],
  ["Ready", { conditions: [{ type: "Ready", status: "False" }] }],
])("a fight over %s costs a few writes an hour, and is a problem while it lasts", async (_, status) => {
  const world = await World.ready();
  const stop = keepOverwriting(world, status);
  await world.run(HOUR);
  world.observe();
  await world.run(HOUR);
  expect(statusWrites(world)).toBeWithin(2, 8);
  expect(world.problems).toEqual(["node-status-overwritten"]);
  stop();
  await world.until("mended", () => world.problems.length === 0 && world.isReady, 16 * MINUTE);
});

test("a fight over the status does not hold back the device's own news", async () => {
  const world = await World.ready();
  keepOverwriting(world, { nodeInfo: { bootID: "other" } });
  await world.run(5 * MINUTE);
  world.disk.full = true;
  await world.until("reported", () => condition(world.node, "DiskPressure").status === "True", 11 * SECOND);
});

test("a twin that fights over the status shows on the Node as NodeNameInUse", async () => {
  const world = await World.ready();
  keepOverwriting(world, { nodeInfo: { bootID: "the twin's" } });
  world.time.every(10 * SECOND, () =>
    world.server.objects.patch(leasePath(NAME), { spec: { renewTime: formatMicroTime(world.time.dateMs) } }),
  );
  const isShown = () => condition(world.node, "LimpetProblem")?.reason === "NodeNameInUse";
  await world.until("shown", isShown, 90 * SECOND);
  expect(await world.time.run(HOUR, () => !isShown())).toBe(false);
  expect(statusWrites(world)).toBeLessThan(20);
});

test("a status that the server keeps refusing is sent a few times an hour", async () => {
  const world = await World.ready();
  world.server.inject(({ path }) => path.endsWith("/status") && { status: 422 });
  world.disk.full = true;
  await world.run(HOUR);
  world.observe();
  await world.run(HOUR);
  expect(statusWrites(world)).toBeWithin(10, 25);
  expect(world.problems).toContain("request-refused");
});

test("a read-only state folder keeps new pods away by DiskPressure, and evicts none", async () => {
  const pods = await PodWorld.ready();
  const { world } = pods;
  await pods.run("kept");
  await world.run(MINUTE);
  const pressure = () => condition(world.node, "DiskPressure").status;
  world.disk.readOnly = true;
  await world.until("reported", () => pressure() === "True", 25 * SECOND);
  await world.run(HOUR);
  expect([world.isReady, pods.isReady("kept"), pods.starts.get("kept").length]).toEqual([true, true, 1]);
  expect(world.problems).toContain("state-unwritable");
  world.disk.readOnly = false;
  await world.until("cleared", () => pressure() === "False", MINUTE);
});
