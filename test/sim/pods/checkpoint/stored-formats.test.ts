/**
 * Whatever a release has stored must open in every later one. The .jsonl file holds entries as a real agent wrote
 * them, one a line. Never change it: a new format gets a file of its own.
 */
import { expect, test } from "bun:test";
import { unseal } from "../../../../src/pods/checkpoint/envelope.ts";
import { EntrySchema } from "../../../../src/pods/checkpoint/migrate.ts";
import { MINUTE } from "../../world/time.ts";
import { ROOT } from "../../world/world.ts";
import { PodWorld } from "../pod-world.ts";

const entries = (await Bun.file(`${import.meta.dir}/checkpoint-format-1.jsonl`).text()).split(/(?<=\n)/);

test("every field of a format 1 entry is still read", () => {
  expect(entries).toHaveLength(5);
  for (const entry of entries) expect(unseal(entry, EntrySchema)).toMatchObject(JSON.parse(entry).record);
});

test("a checkpoint of format 1 brings its pod back offline, and none that is over", async () => {
  const podWorld = PodWorld.off({ flags: ["--checkpoint-secrets"] });
  const { world, runtime } = podWorld;
  for (const entry of entries)
    world.disk.put(`${ROOT}/checkpoint/${JSON.parse(entry).record.pod.metadata.uid}.json`, entry);
  world.wire.partition();
  world.device.boot();
  await world.run(MINUTE);
  expect([...podWorld.starts.keys()]).toEqual(["app"]);
  expect([...podWorld.host.volumes.values()]).toContainEqual({ key: "value", raw: "bytes", token: undefined });
  expect(runtime.running()[0]).toMatchObject({
    envs: expect.arrayContaining([
      { key: "key", value: "example" },
      { key: "KUBERNETES_SERVICE_HOST", value: "10.96.0.1" },
    ]),
  });
  expect(world.problems).not.toContain("checkpoint-damaged");
});
