/** What a pod holds is set up again until that works, and is a problem meanwhile. */
import { expect, test } from "bun:test";
import { type Json, nodePath } from "../../../support/api.ts";
import { systemError } from "../../world/disk.ts";
import { MINUTE, SECOND } from "../../world/time.ts";
import { NAME } from "../../world/world.ts";
import { PODS, PodWorld } from "../pod-world.ts";

const using = (memory: string): Json => ({
  containers: [{ name: "main", image: "app:1", resources: { limits: { memory } } }],
});

/** Gives the memory limits that pods' cgroups have been given. */
function recordLimits({ host }: PodWorld): number[] {
  const limits: number[] = [];
  host.cgroups.limit = async ({ names }, { memoryBytes }) =>
    void (names.at(-1).startsWith("pod") && limits.push(memoryBytes));
  return limits;
}

test("limits that cannot be set are a problem, and are set once they can be", async () => {
  const podWorld = await PodWorld.ready();
  const { world, host } = podWorld;
  host.cgroups.limit = () => Promise.reject(systemError("EIO"));
  await podWorld.run("app", using("64Mi"));
  await world.run(MINUTE);
  expect(world.problems).toEqual(["pod-update-failing"]);
  const limits = recordLimits(podWorld);
  await world.run(5 * MINUTE);
  expect([limits, world.problems]).toEqual([[64 << 20], []]);
});

test("a link to a log that cannot be made is a problem, and is made once it can be", async () => {
  const podWorld = await PodWorld.ready();
  const { world, host } = podWorld;
  host.files.link = () => Promise.reject(systemError("ENOSPC"));
  await podWorld.run("app");
  await world.run(MINUTE);
  expect(world.problems).toEqual(["pod-update-failing"]);
  const links: string[] = [];
  host.files.link = async (_, path) => void links.push(path);
  await world.run(5 * MINUTE);
  expect([links.length, world.problems]).toEqual([1, []]);
});

test("a token that cannot be renewed is a problem of its pod's if it is refused, and not during an outage", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  await podWorld.run("app", {
    volumes: [{ name: "v", projected: { sources: [{ serviceAccountToken: { path: "t", expirationSeconds: 600 } }] } }],
    containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }] }],
  });
  world.observe();
  const heal = world.wire.partition();
  await world.run(15 * MINUTE);
  heal();
  await world.run(3 * MINUTE);
  expect(world.seen.log.join()).not.toContain("pod-update-failing");
  const mend = world.server.inject(({ path }) => path.endsWith("/token") && { status: 403 });
  await world.until("a problem", () => world.problems.includes("pod-update-failing"), 10 * MINUTE);
  mend();
  await world.until("no problem", () => world.problems.length === 0, 2 * MINUTE);
});

test("a pod keeps the resources that it was allocated until the node has room for what it now asks for", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  const limits = recordLimits(podWorld);
  await podWorld.run("other", using("600Mi"));
  await podWorld.run("app", using("64Mi"));
  world.server.objects.patch(`${PODS}/app`, { metadata: { generation: 2 }, spec: using("500Mi") });
  await world.run(MINUTE);
  expect([limits.at(-1), world.problems]).toEqual([64 << 20, ["pod-update-failing"]]);
  podWorld.delete("other");
  await world.run(MINUTE);
  expect([limits.at(-1), world.problems]).toEqual([500 << 20, []]);
});

test("a pod CIDR that the runtime refuses is a problem, and is sent until it is taken", async () => {
  const { world, runtime } = await PodWorld.ready();
  runtime.fault = (method) => method === "UpdateRuntimeConfig" && "cannot write the CNI config";
  world.server.objects.patch(nodePath(NAME), { spec: { podCIDRs: ["10.244.7.0/24"] } });
  await world.run(10 * SECOND);
  expect(world.problems).toEqual(["pod-support-failing"]);
  runtime.fault = () => false;
  await world.run(2 * MINUTE);
  expect([runtime.podCidr, world.problems]).toEqual(["10.244.7.0/24", []]);
});

test("with a negative containerLogMaxSize no log is rotated", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--container-log-max-size=-1"] });
  const renamed = [];
  await podWorld.run("app");
  podWorld.host.files.sizeOf = async () => 1 << 30;
  podWorld.host.files.rename = async (path) => void renamed.push(path);
  await podWorld.world.run(30 * SECOND);
  expect(renamed).toEqual([]);
});

test("a log that cannot be rotated is a problem, until it can be", async () => {
  const podWorld = await PodWorld.ready();
  const { world, host } = podWorld;
  await podWorld.run("app");
  host.files.sizeOf = async () => 1 << 30;
  host.files.rename = () => Promise.reject(systemError("EROFS"));
  await world.run(30 * SECOND);
  expect(world.problems).toEqual(["pod-support-failing"]);
  host.files.rename = async () => {};
  await world.until("no problem", () => world.problems.length === 0, 15 * SECOND);
});
