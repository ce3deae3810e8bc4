import { describe, expect, test } from "bun:test";
import { join } from "node:path";
import { OPTIONS } from "../../../../src/config/options.ts";
import { GRPC, GrpcError } from "../../../../src/grpc/protocol.ts";
import { containerResources } from "../../../../src/pods/executor/linux-resources.ts";
import { readHostFeatures } from "../../../../src/pods/host/features.ts";
import { cgroupProblems, driverProblems, programProblems } from "../../../../src/pods/host/host-problems.ts";
import { learnRuntimeFacts } from "../../../../src/pods/runtime/runtime-facts.ts";
import { thresholdAmount } from "../../../../src/values/threshold.ts";
import { tempDir } from "../../../support/cleanup.ts";
import { must } from "../../../support/process.ts";
import { box, podOf } from "../examples.ts";

const MIB = 1 << 20;
const V2 = {
  "sys/fs/cgroup/cgroup.controllers": "cpuset cpu io memory pids\n",
  "sys/fs/cgroup/cpu.stat": "usage_usec 1\nnr_periods 0\n",
  "sys/fs/cgroup/init.scope/memory.swap.max": "max\n",
  "proc/meminfo": "SwapTotal:       65536 kB\n",
};
const NO_MEMORY = { "sys/fs/cgroup/cgroup.controllers": "cpuset cpu io pids\n" };

async function deviceWith(files, path = process.env.PATH) {
  const root = tempDir("features");
  for (const [name, text] of Object.entries(files)) await Bun.write(join(root, name), text);
  return { root, features: await readHostFeatures(path, root) };
}

function resourcesOn(features, resources, swapBehavior = "NoSwap", settings = {}) {
  const pod = podOf({ containers: [box("main", { resources })] });
  return containerResources(pod, pod.spec.containers[0], features, 256 * MIB, {
    cpuCFSQuota: true,
    "memorySwap.swapBehavior": swapBehavior,
    ...settings,
  });
}

describe("a kernel", () => {
  test("that has it all gets every limit, and its containers may not swap", async () => {
    const { features } = await deviceWith(V2);
    expect(cgroupProblems(features)).toEqual([]);
    expect(resourcesOn(features, { limits: { cpu: "500m", memory: "8Mi" } })).toMatchObject({
      ...{ cpuPeriod: 100_000, cpuQuota: 50_000, cpuShares: 512, memoryLimitBytes: 8 * MIB },
      unified: { "memory.oom.group": "1", "memory.swap.max": "0" },
    });
  });

  test("with swap gives a container that may grow its share, under LimitedSwap", async () => {
    const { features } = await deviceWith(V2);
    const swap = (resources) => resourcesOn(features, resources, "LimitedSwap").unified["memory.swap.max"];
    const [requests, limits] = [{ memory: "64Mi" }, { memory: "64Mi" }];
    expect([swap({ requests }), swap({ requests, limits }), swap({})]).toEqual([String(16 * MIB), "0", "0"]);
  });

  test("without the memory cgroup runs only containers that have no memory limit", async () => {
    const { features } = await deviceWith(NO_MEMORY);
    expect(resourcesOn(features, {}).unified).toBeUndefined();
    expect(() => resourcesOn(features, { limits: { memory: "8Mi" } })).toThrow("resources.limits.memory");
  });

  test("of a Raspberry Pi is mended by the command in the remedy", async () => {
    const { root, features } = await deviceWith({
      ...NO_MEMORY,
      "boot/firmware/cmdline.txt": "root=/dev/a rootwait\n",
    });
    const [{ code, remedy }] = cgroupProblems(features);
    await must(["sh", "-c", /sudo (sed .*) &&/.exec(remedy)[1].replace("/boot", `${root}/boot`)]);
    const line = await Bun.file(join(root, "boot/firmware/cmdline.txt")).text();
    expect([code, line]).toEqual(["cgroup-missing", "root=/dev/a rootwait cgroup_enable=memory\n"]);
  });

  test.each([
    ["version 2", { ...V2, "sys/fs/cgroup/cpu.stat": "usage_usec 1\n" }],
    ["version 1", Object.fromEntries(["cpu", "memory", "pids"].map((name) => [`sys/fs/cgroup/${name}/tasks`, ""]))],
  ])("without CFS bandwidth control gets neither quota nor period, on %s", async (_, files) => {
    const { features } = await deviceWith(files);
    expect(resourcesOn(features, { limits: { cpu: "1" } })).toMatchObject({
      cpuPeriod: 0,
      cpuQuota: 0,
      cpuShares: 1024,
    });
    expect(cgroupProblems(features)).toMatchObject([{ remedy: "Boot a kernel with CONFIG_CFS_BANDWIDTH=y." }]);
  });
});

test("a device with no cgroups, no programs and no systemd is told of each", async () => {
  const { features } = await deviceWith({}, tempDir("empty"));
  const found = [...cgroupProblems(features), ...programProblems(features), ...driverProblems(features, "systemd")];
  expect(found.map(({ message }) => message)).toEqual([
    "no cgroups are mounted at /sys/fs/cgroup, so no container can start",
    "pods' volumes need mount and umount and du, which PATH does not have",
    "the cgroup driver is systemd, but systemd is not running",
  ]);
});

test.each([
  ["runc", "systemd", "cgroupfs"],
  ["crun", "cgroupfs", "systemd"],
  ["kata", "systemd", "systemd"],
])("with %s as containerd's default handler and %s set, the driver is %s", async (defaultRuntimeName, set, used) => {
  const runtimes = {
    runc: { runtimeType: "io.containerd.runc.v2", options: null },
    crun: { runtimeType: "io.containerd.runc.v2", options: { SystemdCgroup: true } },
    kata: { runtimeType: "io.containerd.kata.v2" },
  };
  const call = async (method) => {
    if (method === "RuntimeConfig") throw new GrpcError(GRPC.unimplemented, "");
    return {
      info: { config: JSON.stringify({ containerd: { defaultRuntimeName, runtimes } }) },
      features: {},
      handlers: [],
    };
  };
  expect((await learnRuntimeFacts({ call }, set, new AbortController().signal)).cgroupDriver).toBe(used);
});

test("by default a fifth of a small device's memory is kept free, and 100 MiB of a large one's", () => {
  const threshold = OPTIONS.get("evictionHard").fallback["memory.available"];
  expect([200, 4096].map((total) => thresholdAmount(threshold, total * MIB) / MIB)).toEqual([40, 100]);
});
