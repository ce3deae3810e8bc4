/** `/metrics/resource`, as metrics-server reads it. Nothing is gathered between requests. */
import type { Reading } from "../../pods/stats/pod-stats.ts";
import { family, type Sample } from "../../values/prometheus.ts";
import type { StatsContext } from "../context.ts";
import { LIMITS } from "../limits.ts";
import { gather } from "./gather.ts";

interface ContainerUsage {
  seconds: number | undefined;
  bytes: number | undefined;
  atMs: number;
}

/** For a container that has no cgroup of its own, as in a virtual machine. CRI-O measures its files too, which is slow. */
async function askRuntime({ runtime, system }: StatsContext, id: string, signal: AbortSignal): Promise<ContainerUsage> {
  const { stats } = await runtime.call("ListContainerStats", { filter: { id } }, signal, LIMITS.runtimeMs);
  const { cpu, memory } = stats[0] ?? {};
  const nanoSeconds = cpu?.usageCoreNanoSeconds;
  const atMs = (cpu?.timestamp ?? 0) / 1e6 || system.clock.wallMs();
  return { seconds: nanoSeconds && nanoSeconds / 1e9, bytes: memory?.workingSetBytes, atMs };
}

export async function resourceMetrics(context: StatsContext, signal: AbortSignal): Promise<string> {
  const { node, pods: running } = await gather(context);
  const readings = new Map(running.flatMap(({ containers }) => containers).map((it) => [it.run.id, it]));
  const [cpu, memory, starts]: [Sample[], Sample[], Sample[]] = [[], [], []];
  let hasRuntimeFailed = false;
  for (const pod of context.pods.all()) {
    for (const { name, current } of pod.containers) {
      if (current?.state !== "running") continue;
      const read = readings.get(current.id);
      let usage = read && { seconds: read.cpu.usageSeconds, bytes: read.memory.workingSet, atMs: read.atMs };
      if (!usage && !hasRuntimeFailed) usage = await askRuntime(context, current.id, signal).catch(() => undefined);
      hasRuntimeFailed ||= !usage;
      if (usage?.seconds === undefined || usage.bytes === undefined) continue;
      const labels = { container: name, namespace: pod.namespace, pod: pod.name };
      cpu.push([labels, usage.seconds, usage.atMs]);
      memory.push([labels, usage.bytes, usage.atMs]);
      starts.push([labels, current.startedAtMs / 1000]);
    }
  }
  type Figure = (reading: Reading) => number | undefined;
  const seconds: Figure = (reading) => reading.cpu.usageSeconds;
  const bytes: Figure = (reading) => reading.memory.workingSet;
  const ofNode = (figure: Figure): Sample[] => [[{}, figure(node) ?? null, node.atMs]];
  const ofPods = (figure: Figure): Sample[] =>
    running.map((pod) => {
      const { namespace, name } = pod.source.handle.pod.metadata;
      return [{ namespace, pod: name }, figure(pod) ?? null, pod.atMs];
    });
  const failed = hasRuntimeFailed || seconds(node) === undefined || bytes(node) === undefined;
  return [
    family("container_cpu_usage_seconds_total", "CPU time that the container has used.", cpu),
    family("container_memory_working_set_bytes", "The container's working set.", memory),
    family("container_start_time_seconds", "When the container started.", starts),
    family("node_cpu_usage_seconds_total", "CPU time that the node has used.", ofNode(seconds)),
    family("node_memory_working_set_bytes", "The node's working set.", ofNode(bytes)),
    family("pod_cpu_usage_seconds_total", "CPU time that the pod has used.", ofPods(seconds)),
    family("pod_memory_working_set_bytes", "The pod's working set.", ofPods(bytes)),
    family("resource_scrape_error", "Whether some figures could not be read.", failed),
  ].join("");
}
