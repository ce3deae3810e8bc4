/** `/metrics/resource`, as metrics-server reads it. Nothing is gathered between requests. */
import type { ContainerStats } from "../../cri/messages.ts";
import type { Reading } from "../../pods/stats/pod-stats.ts";
import { family, type Sample } from "../../values/prometheus.ts";
import type { Context } from "../context.ts";
import { LIMITS } from "../limits.ts";
import { gather } from "./gather.ts";

export async function resourceMetrics(context: Context, signal: AbortSignal): Promise<string> {
  const { runtime, pods, system } = context;
  const reply = await runtime.call("ListContainerStats", {}, signal, LIMITS.runtimeMs).catch(() => undefined);
  const { node, pods: running } = await gather(context);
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
  type Figure = (reading: Reading) => number | undefined;
  const seconds: Figure = (reading) => reading.cpu.usageSeconds;
  const bytes: Figure = (reading) => reading.memory.workingSet;
  const ofNode = (figure: Figure): Sample[] => [[{}, figure(node) ?? null, node.atMs]];
  const ofPods = (figure: Figure): Sample[] =>
    running.map((pod) => {
      const { namespace, name } = pod.source.handle.pod.metadata;
      return [{ namespace, pod: name }, figure(pod) ?? null, pod.atMs];
    });
  const failed = !reply || seconds(node) === undefined || bytes(node) === undefined;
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
