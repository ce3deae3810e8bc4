import { describe, expect, test } from "bun:test";
import { condition } from "../../support/api.ts";
import { PODS, PodWorld } from "../pods/pod-world.ts";
import { MINUTE, SECOND } from "../world/time.ts";

describe("with --metered", () => {
  test("a flapping pod is reported not ready at once, and ready only once that has held", async () => {
    const pods = PodWorld.off({ flags: ["--metered"] });
    const { world, runtime } = pods;
    let exitCode = 0;
    const client = runtime.client.bind(runtime);
    runtime.client = (...args) => {
      const model = client(...args);
      const output = { stdout: Buffer.alloc(0), stderr: Buffer.alloc(0) };
      return {
        ...model,
        call: async (method, ...rest) =>
          method === "ExecSync" ? { ...output, exitCode } : model.call(method, ...rest),
      };
    };
    world.device.boot();
    const readinessProbe = { exec: { command: ["probe"] }, periodSeconds: 2, failureThreshold: 1 };
    await pods.run("flapper", { containers: [{ name: "main", image: "app:1", readinessProbe }] });
    const isReady = () => condition(pods.pod("flapper"), "Ready").status === "True";
    exitCode = 1;
    await world.until("not ready", () => !isReady(), 2.5 * SECOND);
    const { requests } = world.observe();
    const stop = world.time.every(10 * SECOND, () => (exitCode = 1 - exitCode));
    await world.run(10 * MINUTE);
    expect(requests.filter(({ path }) => path.startsWith(`${PODS}/flapper`))).toEqual([]);
    stop();
    exitCode = 0;
    expect(await world.until("ready", isReady, 35 * SECOND)).toBeGreaterThan(20 * SECOND);
  });

  test("a pod's life costs one Event and two writes of its status, and no write comes back", async () => {
    const pods = await PodWorld.ready({ flags: ["--metered"] });
    const { requests } = pods.world.observe();
    await pods.run("brief");
    pods.delete("brief");
    await pods.world.until("gone", () => !pods.pod("brief"), MINUTE);
    const sent = (end) => requests.filter(({ path }) => path.endsWith(end));
    expect(sent("/events").map(({ body }) => JSON.parse(body).reason)).toEqual(["Started"]);
    expect(sent("/brief/status")).toHaveLength(2);
    // When it is made, and when it is marked for deletion.
    expect(requests.filter(({ path }) => path.includes("metadata.name%3Dbrief"))).toHaveLength(2);
  });

  test("a slow read of a pod does not undo the agent's own write, which would have every later one refused", async () => {
    const pods = await PodWorld.ready({ flags: ["--metered"] });
    const { world, runtime } = pods;
    await pods.run("web");
    const namesake = "/api/v1/namespaces/other/pods/web";
    const metadata = { name: "web", namespace: "other", annotations: { large: "x".repeat(100_000) } };
    world.wire.bytesPerSecond = 4000;
    world.server.objects.put(namesake, { ...pods.pod("web"), metadata, status: { phase: "Succeeded" } });
    await world.run(2 * SECOND);
    for (const restarts of [1, 2]) {
      runtime.exit(runtime.running()[0], 1);
      await world.run(MINUTE);
      expect(pods.pod("web").status.containerStatuses[0].restartCount).toBe(restarts);
    }
  });

  test("a change that someone makes to a pod just before the agent's own write is not missed", async () => {
    const pods = await PodWorld.ready({ flags: ["--metered"] });
    const { world } = pods;
    const disarm = world.server.arrived.subscribe(({ path }) => {
      if (path !== `${PODS}/brief/status`) return;
      disarm();
      pods.delete("brief");
    });
    pods.create("brief");
    await world.until("gone", () => !pods.pod("brief"), MINUTE);
  });
});
