/** Eviction under memory pressure. */
import { expect, test } from "bun:test";
import { MINUTE } from "../../world/time.ts";
import { PodWorld } from "../pod-world.ts";

test("under memory pressure the pod furthest over its request goes first, and a critical one never", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--eviction-hard=memory.available<600Mi"] });
  const { world, runtime } = podWorld;
  const sizes = { modest: 50, greedy: 90, within: 120, critical: 200 };
  for (const name of Object.keys(sizes)) {
    const resources = { requests: { memory: name === "within" ? "128Mi" : "10Mi" } };
    const { metadata } = await podWorld.run(name, {
      priority: name === "critical" ? 2e9 : 0,
      containers: [{ name: "main", image: "app:1", resources }],
    });
    podWorld.excused.add(metadata.uid);
  }
  for (const [name, mebibytes] of Object.entries(sizes)) runtime.memoryBytes.set(name, mebibytes << 20);
  const evicted = new Set<string>();
  world.server.objects.changed.subscribe(
    ({ object }) => object.status?.reason === "Evicted" && evicted.add(object.metadata.name),
  );
  await world.run(3 * MINUTE);
  expect([...evicted]).toEqual(["greedy", "modest", "within"]);
});

test("a full disk is still relieved while memory is short and no eviction would help that", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--eviction-hard=memory.available<600Mi,nodefs.available<10%"] });
  const { world, runtime } = podWorld;
  const job = { name: "main", image: "app:1", command: ["exit", "0", "100"], resources: { requests: { cpu: "1m" } } };
  podWorld.create("done", { restartPolicy: "OnFailure", containers: [job] });
  await world.run(MINUTE);
  expect([podWorld.pod("done").status.phase, runtime.containers.size]).toEqual(["Succeeded", 1]);
  world.disk.full = true;
  await world.until("its container removed", () => runtime.containers.size + runtime.sandboxes.size === 0, MINUTE);
  podWorld.killAgent();
  world.wire.partition();
  world.device.boot();
  await world.run(MINUTE);
  expect(podWorld.starts.get("done")).toHaveLength(1);
});
