import { expect } from "bun:test";
import { join } from "node:path";
import { type Json, nodePath } from "../../support/api.ts";
import { parseMetrics } from "../../support/metrics.ts";
import { mainStatus, staying } from "../../support/pods.ts";
import type { Device } from "../device.ts";
import type { Story } from "../story.ts";

const MIB = 1 << 20;
/** It uses some of everything, and then rests. Direct I/O is counted at once, and for this container. */
const WORK = `head -c ${4 * MIB} /dev/zero >/dev/shm/held
  dd if=/dev/zero of=/scratch/file bs=1M count=3 oflag=direct; dd if=/scratch/file of=/dev/null bs=1M count=2 iflag=direct
  head -c ${MIB} /dev/zero >/layer; sync /layer; ping -q -c 1 -s 20000 10.88.0.1; echo DONE`;
const FILES = "cpu.stat cpu.max memory.current memory.max memory.stat io.stat";
const CDI_SPEC = {
  cdiVersion: "0.5.0",
  kind: "example.com/probe",
  devices: [
    {
      name: "one",
      containerEdits: { env: ["PROBE=one"], deviceNodes: [{ path: "/dev/probe", hostPath: "/dev/kmsg" }] },
    },
  ],
};

type Figures = Record<string, number>;

/** What a cgroup's files say, by the names of cAdvisor's series and of the summary's fields. */
async function kernelFigures({ guest }: Device, cgroup: string): Promise<Figures> {
  const text = await guest.sh(`cd /sys/fs/cgroup${cgroup}; cat /sys/block/vda/dev; grep -H . ${FILES}`);
  const [disk] = text.split("\n");
  const after = (start: string): number => Number(new RegExp(`^${start}(\\d+)`, "m").exec(text)?.[1]);
  const cpu = (name: string): number => after(`cpu.stat:${name} `);
  const memory = (name: string): number => after(`memory.stat:${name} `);
  const io = (name: string): number => after(`io.stat:${disk} .*\\b${name}=`);
  const usage = after("memory.current:");
  const workingSet = usage - memory("inactive_file");
  return {
    cpu_usage_seconds_total: cpu("usage_usec") / 1e6,
    cpu_user_seconds_total: cpu("user_usec") / 1e6,
    cpu_system_seconds_total: cpu("system_usec") / 1e6,
    cpu_cfs_periods_total: cpu("nr_periods"),
    cpu_cfs_throttled_periods_total: cpu("nr_throttled"),
    cpu_cfs_throttled_seconds_total: cpu("throttled_usec") / 1e6,
    spec_cpu_quota: after("cpu.max:"),
    spec_cpu_period: after("cpu.max:\\w+ "),
    spec_memory_limit_bytes: after("memory.max:"),
    memory_usage_bytes: usage,
    memory_working_set_bytes: workingSet,
    memory_rss: memory("anon"),
    memory_cache: memory("file"),
    fs_reads_total: io("rios"),
    fs_reads_bytes_total: io("rbytes"),
    fs_writes_total: io("wios"),
    fs_writes_bytes_total: io("wbytes"),
    usageCoreNanoSeconds: cpu("usage_usec") * 1000,
    usageBytes: usage,
    workingSetBytes: workingSet,
    availableBytes: after("memory.max:") - workingSet,
    rssBytes: memory("anon"),
    pageFaults: memory("pgfault"),
    majorPageFaults: memory("pgmajfault"),
  };
}

/** Compares exactly, so it tries until the kernel's figures have stood still around limpet's. */
function untilSame(device: Device, cgroup: string, shown: () => Promise<Figures>): Promise<unknown> {
  return device.until(`limpet's figures for ${cgroup} to be the kernel's`, async () => {
    const ours = await shown();
    const kernel = await kernelFigures(device, cgroup);
    expect(ours).toMatchObject(kernel);
    return true;
  });
}

export async function containers(story: Story): Promise<void> {
  const device = await story.device({ binaries: ["bun"] });
  const { guest, cluster } = device;
  const read = (path: string): Promise<string> => cluster.api.text(`${nodePath(guest.name)}/proxy${path}`);
  const podSummary = async (): Promise<Json> => JSON.parse(await read("/stats/summary")).pods[0];
  const series = async (cgroup: string): Promise<Figures> => {
    const samples = parseMetrics(await read("/metrics/cadvisor"))
      .filter(({ labels }) => labels.id === cgroup && (labels.device ?? "/dev/vda") === "/dev/vda")
      .map(({ name, value }) => [name.replace("container_", ""), value]);
    return Object.fromEntries(samples);
  };
  await guest.sh(`sed -i '/^sandbox_image/a enable_cdi = true' /etc/containerd/config.toml
    mkdir -p /etc/cdi; echo '${JSON.stringify(CDI_SPEC)}' >/etc/cdi/probe.json; systemctl restart containerd`);
  await device.setUp();
  const main = {
    command: staying(WORK),
    resources: { limits: { cpu: "300m", memory: "32Mi" } },
    volumeMounts: [{ name: "scratch", mountPath: "/scratch" }],
  };
  const pod = await device.runPod("worker", main, { volumes: [{ name: "scratch", emptyDir: {} }] });
  await device.until("its work to end", () => guest.sh("grep -r DONE /var/log/pods"));
  const id = mainStatus(pod).containerID.replace(/.*\//, "");
  const ofContainer = await guest.sh(`find /sys/fs/cgroup -name '*${id}*' -printf /%P`);
  const ofPod = join(ofContainer, "..");

  await story.step("a container's and a pod's statistics are those of their cgroups", async () => {
    const both = async (cgroup: string, { cpu, memory }: Json): Promise<Figures> => ({
      ...(await series(cgroup)),
      ...cpu,
      ...memory,
    });
    await untilSame(device, ofContainer, async () => both(ofContainer, (await podSummary()).containers[0]));
    await untilSame(device, ofPod, async () => both(ofPod, await podSummary()));
    const shown = await series(ofContainer);
    expect(shown.fs_writes_bytes_total).toBeGreaterThanOrEqual(4 * MIB);
    expect(shown.fs_reads_bytes_total).toBeGreaterThanOrEqual(2 * MIB);
    expect(shown.memory_working_set_bytes).toBeGreaterThan(4 * MIB);
    expect(shown.cpu_cfs_throttled_periods_total).toBeGreaterThan(0);
  });

  await story.step("the summary has the pod's files, traffic and processes", async () => {
    const { containers, volume, network, process_stats } = await device.until("its layer to be measured", async () => {
      const found = await podSummary();
      return found.containers[0].rootfs.usedBytes >= MIB && found;
    });
    expect(containers[0].logs.usedBytes).toBeGreaterThan(0);
    expect(volume.find(({ name }: Json) => name === "scratch").usedBytes / MIB).toBeCloseTo(3, 1);
    expect(Math.min(network.rxBytes, network.txBytes)).toBeGreaterThan(20_000);
    expect(process_stats.process_count).toBe(
      Number(await guest.sh(`wc -l </sys/fs/cgroup${ofContainer}/cgroup.procs`)),
    );
  });

  await story.step("the whole device's and all pods' statistics hold the pod's", async () => {
    const [whole, allPods, own] = [await series("/"), await series("/kubepods.slice"), await series(ofPod)];
    for (const name of ["cpu_usage_seconds_total", "memory_working_set_bytes", "fs_writes_bytes_total"]) {
      expect(whole[name], name).toBeGreaterThan(allPods[name]);
      expect(allPods[name], name).toBeGreaterThanOrEqual(own[name]);
    }
    await device.deletePods("worker");
  });

  await story.step("the runtime gives a container the device that a plugin names by CDI", async () => {
    const { outputs } = await Bun.build({ entrypoints: [join(import.meta.dir, "../cdi-plugin.ts")], target: "bun" });
    const program = Buffer.from(await outputs[0].arrayBuffer()).toString("base64");
    await guest.sh(`echo ${program} | base64 -d >/root/plugin.js; systemd-run /media/bun /root/plugin.js`);
    await device.until("the Node to offer it", async () => {
      return (await cluster.api.get(nodePath(guest.name))).status.allocatable[CDI_SPEC.kind] === "1";
    });
    await device.runPod("probing", { resources: { limits: { [CDI_SPEC.kind]: 1 } } });
    expect(await device.exec("probing", "echo hello >/dev/probe && echo $PROBE; stat -c %t:%T /dev/probe")).toBe(
      "one\n1:b",
    );
    await device.deletePods("probing");
  });
}
