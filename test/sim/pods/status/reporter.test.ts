/** What pods' statuses cost. */
import { expect, test } from "bun:test";
import type { Json } from "../../../support/api.ts";
import { HOUR, MINUTE, SECOND } from "../../world/time.ts";
import { PodWorld } from "../pod-world.ts";

const CONFIG_MAPS = "/api/v1/namespaces/default/configmaps";
function mounting(volume: Json): Json {
  return {
    volumes: [{ name: "v", ...volume }],
    containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }] }],
  };
}

test("idle pods cost no write to the disk and no request about pods", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  world.server.objects.put(`${CONFIG_MAPS}/c`, { metadata: { name: "c" }, data: { a: "1" } });
  for (const name of ["a", "b", "c"]) await podWorld.run(name, mounting({ configMap: { name: "c" } }));
  await world.run(MINUTE);
  const writes: string[] = [];
  world.disk.writing.subscribe((step) => writes.push(step));
  const seen = world.observe();
  await world.run(25 * MINUTE);
  expect(writes).toEqual([]);
  expect(seen.requests.map(({ path }) => path).filter((path) => !/\/(leases|nodes)/.test(path))).toEqual([]);
  podWorld.killAgent();
  world.device.boot();
  await world.run(MINUTE);
  // The crash itself goes into the history.
  expect(new Set(writes.filter((step) => /^(create|remove)/.test(step)).map((step) => step.split("/").at(-1)))).toEqual(
    new Set([".history.json.tmp"]),
  );
  expect(seen.requests.filter(({ method, path }) => method !== "GET" && path.includes("/pods"))).toEqual([]);
});

test.each([
  ["no answer", { delayMs: HOUR }],
  ["an answer that is not the API server's", "empty"],
] as const)("a status write that keeps getting %s is a problem until it is written", async (_, fault) => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  const heal = world.server.inject(({ method, path }) => method === "PATCH" && path.includes("/pods/") && fault);
  podWorld.create("app");
  await world.run(10 * MINUTE);
  for (let look = 0; look < 20; look++) {
    expect([world.isReady, world.problems]).toEqual([true, ["pod-update-failing"]]);
    await world.run(7 * SECOND);
  }
  heal();
  await world.run(10 * MINUTE);
  expect([podWorld.isReady("app"), world.problems]).toEqual([true, []]);
});
