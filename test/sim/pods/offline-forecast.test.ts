import { expect, test } from "bun:test";
import { MINUTE } from "../world/time.ts";
import { PodWorld } from "./pod-world.ts";

test("a pod that can reach a Service, by name or by its variables, is not promised to survive", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  for (const [name, clusterIP] of Object.entries({ kubernetes: "10.96.0.1", db: "10.96.0.7" })) {
    const spec = { clusterIP, ports: [{ port: 443, protocol: "TCP" }] };
    world.server.objects.put(`/api/v1/namespaces/default/services/${name}`, { metadata: { name }, spec });
  }
  await podWorld.run("by-name", { enableServiceLinks: false });
  const dnsConfig = { nameservers: ["10.96.0.10"] };
  await podWorld.run("by-own-resolver", { dnsPolicy: "None", dnsConfig, enableServiceLinks: false });
  await podWorld.run("by-variable", { dnsPolicy: "Default" });
  await podWorld.run("neither", { dnsPolicy: "Default", enableServiceLinks: false });
  await world.run(MINUTE);
  expect(world.status.pods.map(({ offline }) => offline)).toEqual([
    { starts: true, survives: false, reason: expect.stringContaining("a Service by name") },
    { starts: true, survives: false, reason: expect.stringContaining("a Service by name") },
    { starts: true, survives: false, reason: expect.stringContaining("a Service by its variables") },
    { starts: true, survives: true },
  ]);
});

test("a pod is not promised to survive if its network plugin needs the cluster", async () => {
  const podWorld = PodWorld.off();
  const { world, runtime } = podWorld;
  runtime.networkPlugin = { type: "flannel" };
  world.device.boot();
  await world.run(MINUTE);
  await podWorld.run("on-host", { hostNetwork: true });
  await podWorld.run("own-network", { dnsPolicy: "Default" });
  await world.run(MINUTE);
  expect(world.status.pods.map(({ offline }) => offline.reason)).toEqual([
    undefined,
    expect.stringContaining("flannel"),
  ]);
});
