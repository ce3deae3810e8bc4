/** Watching the runtime, and telling it the pod CIDR. */
import { expect, test } from "bun:test";
import { nodePath } from "../../../support/api.ts";
import { MINUTE, SECOND } from "../../world/time.ts";
import { NAME } from "../../world/world.ts";
import { PodWorld } from "../pod-world.ts";

test("a crash is noticed within 2 s, whenever it comes", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  for (let round = 0; round < 12; round++) {
    const { metadata } = await podWorld.run(`app${round}`);
    await world.run(5 * SECOND + 137 * round);
    runtime.exit(runtime.running(metadata.uid)[0], 1);
    await world.until("restarted", () => runtime.running(metadata.uid).length === 1, 2 * SECOND);
  }
});

test("the runtime is told the Node's pod CIDR, again after it restarts, and a short restart leaves the Node Ready", async () => {
  const { world, runtime } = await PodWorld.ready();
  world.server.objects.patch(nodePath(NAME), { spec: { podCIDRs: ["10.5.0.0/24"] } });
  await world.until("told", () => runtime.podCidr === "10.5.0.0/24", 5 * SECOND);
  Object.assign(runtime, { up: false, podCidr: "" });
  world.time.after(5 * SECOND, () => Object.assign(runtime, { up: true }));
  expect(await world.time.run(MINUTE, () => !world.isReady)).toBe(false);
  expect(runtime.podCidr).toBe("10.5.0.0/24");
});

test("the sandbox's image is asked of a sandbox, once, where the runtime's own status lacks it", async () => {
  const podWorld = await PodWorld.ready();
  const asked: string[] = [];
  podWorld.runtime.fault = (method, { id, verbose }) =>
    void (method === "PodSandboxStatus" && verbose && asked.push(id)) ?? false;
  await podWorld.run("app");
  await podWorld.world.run(5 * MINUTE);
  expect(asked).toEqual([...podWorld.runtime.sandboxes.keys()]);
});
