/** `/metrics/resource`, as metrics-server reads it. Nothing is gathered between requests. */
import type { ContainerStats } from "../cri/messages.ts";
import { family, type Sample } from "../values/prometheus.ts";
import type { Context } from "./context.ts";
import { LIMITS } from "./limits.ts";

/** The unit of /proc/stat, on every architecture that limpet runs on. */
const TICKS_PER_SECOND = 100;

async function nodeUsage({ system }: Context): Promise<{ cpuSeconds: number; workingSetBytes: number }> {
  const read = (path: string): Promise<string> => system.disk.read(path, 1 << 20).then(String, () => "");
  const [stat, meminfo] = await Promise.all([read("/proc/stat"), read("/proc/meminfo")]);
  // User, nice and system, then past idle and iowait to the two kinds of interrupt.
  const busy = /^cpu +(\d+) (\d+) (\d+) \d+ \d+ (\d+) (\d+)/.exec(stat)?.slice(1) ?? [Number.NaN];
  const bytes = (name: string): number => 1024 * Number(new RegExp(`^${name}: +(\\d+)`, "m").exec(meminfo)?.[1]);
  return {
    cpuSeconds: busy.map(Number).reduce((sum, ticks) => sum + ticks) / TICKS_PER_SECOND,
    workingSetBytes: bytes("MemTotal") - bytes("MemFree") - bytes("Inactive\\(file\\)"),
  };
}

export async function resourceMetrics(context: Context, signal: AbortSignal): Promise<string> {
  const { runtime, pods, system } = context;
  const reply = await runtime.call("ListContainerStats", {}, signal, LIMITS.runtimeMs).catch(() => undefined);
  const node = await nodeUsage(context);
  // The runtime stamps its figures by the device's clock, so the node's are too.
  const nowMs = system.clock.wallMs();
  const statsById = new Map<string, ContainerStats>(reply?.stats.map((stats) => [stats.attributes.id, stats]));
  const [cpu, memory, starts]: [Sample[], Sample[], Sample[]] = [[], [], []];
  for (const pod of pods.all()) {
    for (const { name, current } of pod.containers) {
      const stats = current?.state === "running" && statsById.get(current.id);
      if (!stats || stats.cpu?.usageCoreNanoSeconds === undefined || stats.memory?.workingSetBytes === undefined)
        continue;
      const labels = { container: name, namespace: pod.namespace, pod: pod.name };
      cpu.push([labels, stats.cpu.usageCoreNanoSeconds / 1e9, stats.cpu.timestamp / 1e6 || nowMs]);
      memory.push([labels, stats.memory.workingSetBytes, stats.memory.timestamp / 1e6 || nowMs]);
      starts.push([labels, current.startedAtMs / 1000]);
    }
  }
  const ofNode = (value: number): Sample[] => (Number.isNaN(value) ? [] : [[{}, value, nowMs]]);
  const failed = !reply || Number.isNaN(node.cpuSeconds + node.workingSetBytes);
  return [
    family("container_cpu_usage_seconds_total", "CPU time that the container has used.", cpu),
    family("container_memory_working_set_bytes", "The container's working set.", memory),
    family("container_start_time_seconds", "When the container started.", starts),
    family("node_cpu_usage_seconds_total", "CPU time that the node has used.", ofNode(node.cpuSeconds)),
    family("node_memory_working_set_bytes", "The node's working set.", ofNode(node.workingSetBytes)),
    family("resource_scrape_error", "Whether some figures could not be read.", failed),
  ].join("");
}
