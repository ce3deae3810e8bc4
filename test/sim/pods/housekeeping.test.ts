import { expect, test } from "bun:test";
import { MINUTE, SECOND } from "../world/time.ts";
import { ROOT } from "../world/world.ts";
import { PodWorld } from "./pod-world.ts";

const never = () => new Promise(() => {});
const ORPHAN = "0123abcd-0000-4000-8000-0123456789ab";

test("a pod is evicted for memory while its disk use is still being measured", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--eviction-hard=memory.available<600Mi"] });
  const { world, host, runtime } = podWorld;
  const containers = [{ name: "main", image: "app:1", resources: { requests: { memory: "1Mi" } } }];
  const volumes = [{ name: "v", emptyDir: { sizeLimit: "1Gi" } }];
  host.files.usedBytes = never;
  podWorld.excused.add((await podWorld.run("greedy", { containers, volumes })).metadata.uid);
  await world.run(MINUTE);
  runtime.fault = (method) => method === "ListContainerStats" && "too slow";
  runtime.memoryBytes.set("greedy", 100 << 20);
  await world.until("evicted", () => podWorld.pod("greedy").status.reason === "Evicted", 20 * SECOND);
});

test("a leftover that cannot be removed is a problem while that lasts, and the others go meanwhile", async () => {
  const podWorld = await PodWorld.ready();
  const { world, host } = podWorld;
  const left = new Set([ORPHAN, ORPHAN.replace("0123", "4567")]);
  let isBusy = true;
  host.files.list = async (folder) => (folder === `${ROOT}/pods` ? [...left] : []);
  host.files.remove = async (path) => {
    if (isBusy && path.endsWith(ORPHAN)) throw new Error("it is busy");
    left.delete(path.replace(/.*\//, ""));
  };
  await world.until("a problem", () => world.problems.includes("housekeeping-failing"), 2 * MINUTE);
  expect([...left]).toEqual([ORPHAN]);
  isBusy = false;
  await world.until("no problem", () => world.problems.length + left.size === 0, 20 * SECOND);
});

test("what is not a pod's stays in the folder of pods", async () => {
  const podWorld = await PodWorld.ready();
  const inside = { "lost+found": [], photos: ["1.jpg"], [ORPHAN]: ["anything"], old: ["mounts"] };
  const removed = new Set();
  podWorld.host.files.list = async (folder) =>
    folder === `${ROOT}/pods` ? Object.keys(inside) : (inside[folder.replace(`${ROOT}/pods/`, "")] ?? []);
  podWorld.host.files.remove = async (path) => void removed.add(path);
  await podWorld.world.run(2 * MINUTE);
  expect([...removed]).toEqual([`${ROOT}/pods/${ORPHAN}`, `${ROOT}/pods/old`]);
});
