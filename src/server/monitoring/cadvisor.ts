/** `/metrics/cadvisor`: the series that dashboards and alerts read, with cAdvisor's names and labels. */
import type { DeviceIo, Throttling } from "../../pods/stats/cgroup-stats.ts";
import { podInterfaces, type Reading } from "../../pods/stats/pod-stats.ts";
import { interfacesOf } from "../../pods/stats/proc-stats.ts";
import type { InterfaceCounter, InterfaceStats } from "../../system/interfaces.ts";
import { family, type Sample } from "../../values/prometheus.ts";
import type { StatsContext } from "../context.ts";
import { gather } from "./gather.ts";

type Labels = Record<string, string>;

/** One cgroup. That of a pod has no `image`, and only that of a container has a `container`. */
interface Row extends Reading {
  labels: Labels;
  throttling: Throttling;
  io: DeviceIo[];
  interfaces: InterfaceStats[];
  startedAtMs?: number;
}

/** The values of one series for a cgroup, each with any labels that it adds. */
type Values = (row: Row) => [number | undefined, Labels?][];

const one =
  (figure: (row: Row) => number | undefined, labels?: Labels): Values =>
  (row) => [[figure(row), labels]];
const ifLimited = (name: keyof Throttling): Values => one(({ throttling }) => throttling.quotaUs && throttling[name]);
const byDevice =
  (name: Exclude<keyof DeviceIo, "device">): Values =>
  ({ io }) =>
    io.map((each) => [each[name], { device: each.device }]);
const byInterface =
  (name: InterfaceCounter): Values =>
  ({ interfaces }) =>
    interfaces.map((each) => [each[name], { interface: each.name }]);

// biome-ignore format: one series a line reads as a table
const SERIES: [name: string, help: string, values: Values][] = [
  ["cpu_usage_seconds_total", "CPU time used.", one(({ cpu }) => cpu.usageSeconds, { cpu: "total" })],
  ["cpu_user_seconds_total", "CPU time used by programs.", one(({ cpu }) => cpu.userSeconds)],
  ["cpu_system_seconds_total", "CPU time used by the kernel.", one(({ cpu }) => cpu.systemSeconds)],
  ["cpu_cfs_periods_total", "Periods in which the CPU limit applied.", ifLimited("periods")],
  ["cpu_cfs_throttled_periods_total", "Periods in which it was reached.", ifLimited("throttledPeriods")],
  ["cpu_cfs_throttled_seconds_total", "Time spent held back by it.", ifLimited("throttledSeconds")],
  ["memory_usage_bytes", "Memory in use, with all cache.", one(({ memory }) => memory.usage)],
  ["memory_working_set_bytes", "Memory in use, less the cache that can be dropped at once.", one(({ memory }) => memory.workingSet)],
  ["memory_rss", "Bytes of anonymous memory.", one(({ memory }) => memory.rss)],
  ["memory_cache", "Bytes of page cache.", one(({ memory }) => memory.cache)],
  ["memory_swap", "Bytes of swap.", one(({ memory }) => memory.swap ?? 0)],
  ["network_receive_bytes_total", "Bytes received.", byInterface("rxBytes")],
  ["network_receive_packets_total", "Packets received.", byInterface("rxPackets")],
  ["network_receive_packets_dropped_total", "Packets dropped on receipt.", byInterface("rxDropped")],
  ["network_receive_errors_total", "Errors in receiving.", byInterface("rxErrors")],
  ["network_transmit_bytes_total", "Bytes sent.", byInterface("txBytes")],
  ["network_transmit_packets_total", "Packets sent.", byInterface("txPackets")],
  ["network_transmit_packets_dropped_total", "Packets dropped in sending.", byInterface("txDropped")],
  ["network_transmit_errors_total", "Errors in sending.", byInterface("txErrors")],
  ["fs_reads_total", "Reads from a disk.", byDevice("reads")],
  ["fs_reads_bytes_total", "Bytes read from a disk.", byDevice("readBytes")],
  ["fs_writes_total", "Writes to a disk.", byDevice("writes")],
  ["fs_writes_bytes_total", "Bytes written to a disk.", byDevice("writtenBytes")],
  ["spec_cpu_period", "The period of the CPU limit, in microseconds.", one(({ throttling }) => throttling.periodUs)],
  ["spec_cpu_quota", "The CPU time allowed in each period, in microseconds.", ifLimited("quotaUs")],
  ["spec_memory_limit_bytes", "The memory limit, or 0.", one(({ memory }) => memory.limit ?? 0)],
  ["start_time_seconds", "When the container started.", one(({ startedAtMs }) => startedAtMs && Math.floor(startedAtMs / 1000))],
  ["last_seen", "When the cgroup was read.", one(({ atMs }) => Math.floor(atMs / 1000))],
];

export async function cadvisorMetrics(context: StatsContext): Promise<string> {
  const { cgroups, node, allPods, pods } = await gather(context);
  const { sandboxImage = "pause" } = context.pods.statsSources();
  const rows: Row[] = [];
  const add = async (reading: Reading, labels: Labels, more: Partial<Row> = {}): Promise<void> => {
    const { path } = reading;
    const [throttling, io] = await Promise.all([cgroups.throttling(path), cgroups.io(path)]);
    const all = { container: "", id: path, image: "", name: "", namespace: "", pod: "", ...labels };
    rows.push({ ...reading, labels: all, throttling, io, interfaces: [], ...more });
  };
  await add(node, {}, { interfaces: await interfacesOf("self") });
  if (allPods) await add(allPods, {});
  for (const pod of pods) {
    const { namespace, name } = pod.source.handle.pod.metadata;
    const ofPod = { namespace, pod: name };
    // A pod's network is counted once: on its sandbox, if that has a cgroup.
    const network = { interfaces: await podInterfaces(cgroups, pod) };
    await add(pod, ofPod, pod.sandbox ? {} : network);
    if (pod.sandbox) await add(pod.sandbox, { ...ofPod, image: sandboxImage, name: pod.sandboxId }, network);
    for (const each of pod.containers) {
      const { name: container, image, id, startedAtMs } = each.run;
      await add(each, { ...ofPod, container, image, name: id }, { startedAtMs });
    }
  }
  // The samples carry no time, so a device's wrong clock does not make Prometheus drop them.
  const samples = (values: Values): Sample[] =>
    rows.flatMap((row) => values(row).map(([value, more]): Sample => [{ ...row.labels, ...more }, value ?? null]));
  return [
    ...SERIES.map(([name, help, values]) => family(`container_${name}`, help, samples(values))),
    family("machine_cpu_cores", "The device's logical CPUs.", context.facts.cpus),
    family("machine_memory_bytes", "The device's memory.", node.memory.limit ?? null),
  ].join("");
}
