/** Claims over hours, and through restarts. */
import { expect, test } from "bun:test";
import type { Json } from "../../../support/api.ts";
import { MINUTE } from "../../world/time.ts";
import { ROOT } from "../../world/world.ts";
import { PodWorld } from "../pod-world.ts";

const SPEC = {
  securityContext: { fsGroup: 7 },
  volumes: [{ name: "constructor", persistentVolumeClaim: { claimName: "data" } }],
  containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "constructor", mountPath: "/v" }] }],
};

function bind({ world }: PodWorld, source: Json): void {
  const { metadata } = world.server.objects.put("/api/v1/namespaces/default/persistentvolumeclaims/data", {
    metadata: { name: "data", namespace: "default" },
    spec: { volumeName: "disk" },
    status: { phase: "Bound" },
  });
  const spec = { claimRef: { uid: metadata.uid }, ...source };
  world.server.objects.put("/api/v1/persistentvolumes/disk", { metadata: { name: "disk" }, spec });
}

test("a pod waits for its claim, and fsGroup is applied once, whatever restarts and whoever shares it", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  podWorld.create("db", SPEC);
  await world.run(5 * MINUTE);
  expect(podWorld.starts.size).toBe(0);
  bind(podWorld, { local: { path: "/data" } });
  await world.until("Ready", () => podWorld.isReady("db"), 2 * MINUTE);
  await podWorld.run("backup", { ...SPEC, securityContext: { fsGroup: 8 } });
  await world.run(MINUTE);
  const heal = world.wire.partition();
  world.device.cutPower();
  world.device.boot();
  await world.until("both to run", () => podWorld.runtime.running().length === 2, MINUTE);
  expect(podWorld.host.groupChanges).toEqual(["/data 7"]);

  heal();
  podWorld.killAgent();
  for (const name of ["db", "backup"])
    world.disk.put(`${ROOT}/checkpoint/${podWorld.pod(name).metadata.uid}.json`, undefined);
  world.device.boot();
  await world.run(MINUTE);
  expect([podWorld.isReady("db"), podWorld.host.groupChanges]).toEqual([true, ["/data 7"]]);
});

test("a container that crashes after its volume's path has gone waits for the path", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  bind(podWorld, { local: { path: "/data" } });
  await podWorld.run("db", { ...SPEC, containers: [{ ...SPEC.containers[0], command: ["exit", "1", "60000"] }] });
  podWorld.host.missingPaths.add("/data");
  await world.run(10 * MINUTE);
  expect(podWorld.starts.get("db")).toHaveLength(1);
  expect(podWorld.pod("db").status.containerStatuses[0].state.waiting.message).toContain("/data of the Persistent");
  podWorld.host.missingPaths.clear();
  await world.until("Ready", () => podWorld.isReady("db"), 2 * MINUTE);
});

test("one owner's pods with a CSI claim are refused at the pace of any rejection", async () => {
  const podWorld = await PodWorld.ready();
  bind(podWorld, { csi: { driver: "disk.example.com" } });
  const names = [..."abcdefg"];
  const ownerReferences = [{ kind: "ReplicaSet", name: "app", uid: "owner" }];
  for (const name of names) podWorld.create(name, SPEC, undefined, { ownerReferences });
  const failed = (): number => names.filter((name) => podWorld.pod(name).status.phase === "Failed").length;
  await podWorld.world.run(5 * MINUTE);
  expect(failed()).toBe(5);
  await podWorld.world.run(15 * MINUTE);
  expect([failed(), podWorld.starts.size]).toEqual([6, 0]);
});
