import { expect, test } from "bun:test";
import { link, symlink } from "node:fs/promises";
import { join } from "node:path";
import { nodeImagesOf } from "../../../../src/pods/images/node-images.ts";
import { CgroupStats } from "../../../../src/pods/stats/cgroup-stats.ts";
import { CpuRates } from "../../../../src/pods/stats/cpu-rates.ts";
import { FolderSizes } from "../../../../src/pods/stats/disk-stats.ts";
import { podInterfaces } from "../../../../src/pods/stats/pod-stats.ts";
import { realClock } from "../../../../src/system/clock.ts";
import { tempDir } from "../../../support/cleanup.ts";
import { must } from "../../../support/process.ts";

async function folderOf(files) {
  const root = tempDir("stats");
  for (const [name, text] of Object.entries(files)) await Bun.write(join(root, name), text);
  return root;
}

const VERSIONS = {
  1: {
    "cpuacct/p/cpuacct.usage": "2500000000\n",
    "cpuacct/p/cpuacct.stat": "user 200\nsystem 50\n",
    "cpu/p/cpu.stat": "nr_periods 40\nnr_throttled 7\nthrottled_time 1500000000\n",
    "cpu/p/cpu.cfs_quota_us": "20000\n",
    "cpu/p/cpu.cfs_period_us": "100000\n",
    "memory/p/memory.usage_in_bytes": "9000\n",
    "memory/p/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/p/memory.stat": `cache 1\nrss 1\ninactive_file 1\ntotal_cache 3000\ntotal_rss_huge 0\ntotal_rss 5000
total_swap 4\ntotal_pgfault 11\ntotal_pgmajfault 2\ntotal_inactive_file 1000\n`,
    "blkio/p/blkio.throttle.io_service_bytes_recursive": "4095:0 Read 512\n4095:0 Write 1024\nTotal 1536\n",
    "blkio/p/blkio.throttle.io_serviced_recursive": "4095:0 Read 1\n4095:0 Write 2\nTotal 3\n",
  },
  2: {
    "cgroup.controllers": "cpu io memory\n",
    "p/cpu.stat": `usage_usec 2500000\nuser_usec 2000000\nsystem_usec 500000\nnr_periods 40\nnr_throttled 7
throttled_usec 1500000\n`,
    "p/cpu.max": "20000 100000\n",
    "p/memory.current": "9000\n",
    "p/memory.max": "max\n",
    "p/memory.swap.current": "4\n",
    "p/memory.stat": "anon 5000\nfile 3000\nfile_mapped 1\ninactive_file 1000\npgfault 11\npgmajfault 2\n",
    "p/io.stat": "4095:0 rbytes=512 wbytes=1024 rios=1 wios=2 dbytes=0 dios=0\n",
  },
};

test.each([1, 2])("cgroups of version %d give the same figures, and none for one that is gone", async (version) => {
  const cgroups = await CgroupStats.open(await folderOf(VERSIONS[version]));
  expect(await cgroups.usage("/p")).toEqual({
    cpu: { usageSeconds: 2.5, userSeconds: 2, systemSeconds: 0.5 },
    memory: { usage: 9000, workingSet: 8000, rss: 5000, cache: 3000, swap: 4, pageFaults: 11, majorPageFaults: 2 },
  });
  expect(await cgroups.throttling("/p")).toEqual({
    ...{ periods: 40, throttledPeriods: 7, throttledSeconds: 1.5 },
    ...{ quotaUs: 20_000, periodUs: 100_000 },
  });
  expect(await cgroups.io("/p")).toEqual([
    { device: "4095:0", reads: 1, writes: 2, readBytes: 512, writtenBytes: 1024 },
  ]);
  expect([await cgroups.usage("/gone"), await cgroups.io("/gone")]).toEqual([undefined, []]);
});

test("a rate is that since the last request, and is not taken across a step of the clock", () => {
  const rates = new CpuRates();
  const at = (atMs, usageSeconds) => [
    rates.update([{ path: "/p", atMs, cpu: { usageSeconds } }]),
    rates.nanoCores("/p"),
  ];
  expect(at(5000, 1)).toEqual([false, undefined]);
  expect(at(7000, 2)).toEqual([true, 5e8]);
  expect(at(7010, 2.01)).toEqual([true, 5e8]);
  expect(at(1000, 3)).toEqual([false, undefined]);
  expect(at(1e9, 4)).toEqual([false, undefined]);
});

test("a folder's size is du's, is kept for a minute, and is not waited for beyond the limit", async () => {
  const outside = await folderOf({ big: "x".repeat(1 << 20) });
  const root = await folderOf({ "a/b/file": "x".repeat(100_000), other: "y" });
  await link(join(root, "a/b/file"), join(root, "again"));
  await symlink(outside, join(root, "out"));
  let nowMs = 0;
  const sizes = new FolderSizes({ ...realClock(), monotonicMs: () => nowMs });
  const measured = async () => (await sizes.measure([root], 60_000)).get(root);
  const usedBytes = 1024 * Number.parseInt(await must(["du", "-sk", root]), 10);
  expect(await measured()).toEqual({ usedBytes, inodesUsed: 6 });
  await Bun.write(join(root, "new"), "z");
  expect((await measured()).inodesUsed).toBe(6);
  nowMs += 60_000;
  expect((await measured()).inodesUsed).toBe(7);
  const after = (_, action) => {
    action();
    return () => {};
  };
  expect((await new FolderSizes({ monotonicMs: () => 0, after }).measure([root], 0)).get(root)).toBeUndefined();
});

test("the Node lists the largest images first, by at most five names", () => {
  const image = (id, sizeBytes, repoTags) => ({ id, sizeBytes, repoTags, repoDigests: [`${id}@sha256:0`] });
  const images = [image("a", 1, ["a:1"]), image("b", 9, ["b:6", "b:5", "b:4", "b:3", "b:2"]), image("c", 5, [])];
  expect(nodeImagesOf(images, 2)).toEqual([
    { names: ["b@sha256:0", "b:2", "b:3", "b:4", "b:5"], sizeBytes: 9 },
    { names: ["c@sha256:0"], sizeBytes: 5 },
  ]);
  expect([nodeImagesOf(images, -1).length, nodeImagesOf(images, 0).length]).toEqual([3, 0]);
});

test("a pod's network is read through a container if its sandbox's cgroup is empty, as under CRI-O", async () => {
  const files = { "cgroup.controllers": "", "p/crio-a/cgroup.procs": "", "p/crio-b/cgroup.procs": `${process.pid}\n` };
  const cgroups = await CgroupStats.open(await folderOf(files));
  const asked = [];
  const pids = (path) => (asked.push(path) ? cgroups.pids(path) : []);
  await podInterfaces(
    { pids },
    { sandbox: { path: "/p/crio-a" }, containers: [{ path: "/p/crio-b" }, { path: "/p/c" }] },
  );
  expect(asked).toEqual(["/p/crio-a", "/p/crio-b"]);
});

test("pressure stalls are read where the kernel keeps them", async () => {
  const text = "some avg10=1.50 avg60=0.25 avg300=0.00 total=1234\nfull avg10=0.50 avg60=0.00 avg300=0.00 total=12\n";
  const cgroups = await CgroupStats.open(await folderOf({ "cgroup.controllers": "", "p/io.pressure": text }));
  expect(await cgroups.stalls("/p", "io")).toEqual({
    some: { avg10: 1.5, avg60: 0.25, avg300: 0, total: 1234 },
    full: { avg10: 0.5, avg60: 0, avg300: 0, total: 12 },
  });
  expect(await cgroups.stalls("/p", "cpu")).toBeUndefined();
});
