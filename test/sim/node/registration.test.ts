import { expect, test } from "bun:test";
import { leasePath, nodePath } from "../../support/api.ts";
import { HOUR, MINUTE, SECOND } from "../world/time.ts";
import { NAME, World } from "../world/world.ts";

test("a Node that a controller keeps deleting is made a dozen times an hour, and that is a problem", async () => {
  const world = await World.ready();
  const stop = world.time.every(5 * SECOND, () =>
    [nodePath(NAME), leasePath(NAME)].map((path) => world.server.objects.delete(path)),
  );
  await world.run(HOUR);
  const { requests } = world.observe();
  await world.run(HOUR);
  expect(requests.filter(({ method, path }) => `${method} ${path}` === "POST /api/v1/nodes").length).toBeWithin(10, 14);
  await world.until("reported", () => world.problems.includes("node-deleted"), MINUTE);
  stop();
  await world.until("Ready", () => world.isReady, 6 * MINUTE);
});

test("labels that a policy refuses are a problem, and are set once it allows them", async () => {
  const world = await World.ready();
  world.device.kill();
  world.server.objects.patch(nodePath(NAME), { metadata: { labels: { "kubernetes.io/arch": "other" } } });
  const relent = world.server.inject(
    ({ method, path }) => method === "PATCH" && path === nodePath(NAME) && { status: 403 },
  );
  world.device.boot();
  await world.run(HOUR);
  expect([world.problems, world.seen.lostReady]).toEqual([["forbidden"], []]);
  relent();
  await world.until("labelled", () => world.node.metadata.labels["kubernetes.io/arch"] === "arm64", 11 * MINUTE);
  await world.until("free of problems", () => world.problems.length === 0, SECOND);
});

test("a cordon that cannot be stored is a problem until it is", async () => {
  const world = await World.ready();
  world.disk.readOnly = true;
  world.server.objects.patch(nodePath(NAME), { spec: { unschedulable: true } });
  await world.until("reported", () => world.problems.includes("state-unwritable"), SECOND);
  world.disk.readOnly = false;
  await world.until("stored", () => world.problems.length === 0, 31 * SECOND);
});

test("an edit of nodeLabels reaches an existing Node, and leaves the administrator's other changes", async () => {
  const world = await World.ready({ flags: ["--node-labels=site=a,row=1,old=yes"] });
  world.server.objects.patch(nodePath(NAME), { metadata: { labels: { row: "theirs", team: "blue" } } });
  world.device.cutPower();
  world.device.flags.splice(0, 1, "--node-labels=site=b,row=1,new=");
  world.device.boot();
  await world.run(MINUTE);
  expect(world.node.metadata.labels).toMatchObject({ site: "b", row: "theirs", team: "blue", new: "" });
  expect(world.node.metadata.labels).not.toHaveProperty("old");
});
