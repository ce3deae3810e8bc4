/** `/metrics`, `/metrics/probes` and `/metrics/slis`, with the kubelet's names for what limpet has too. */
import { currentSandbox } from "../../pods/plan/runtime-state.ts";
import type { FsStats } from "../../pods/stats/disk-stats.ts";
import { claimedVolumes } from "../../pods/stats/pod-stats.ts";
import type { StatsSource } from "../../pods/stats/source.ts";
import { family, type Sample } from "../../values/prometheus.ts";
import type { Context } from "../context.ts";

const VOLUME_SERIES: [name: string, help: string, figure: keyof FsStats][] = [
  ["capacity_bytes", "The size of the claim's file system.", "capacityBytes"],
  ["available_bytes", "Its free space.", "availableBytes"],
  ["used_bytes", "Its used space.", "usedBytes"],
  ["inodes", "Its inodes.", "inodes"],
  ["inodes_free", "Its free inodes.", "inodesFree"],
  ["inodes_used", "Its used inodes.", "inodesUsed"],
];
const PROBE_RESULTS = { passed: "successful", failed: "failed", unknown: "unknown" };

function startTime(): string {
  return family(
    "process_start_time_seconds",
    "When the agent started.",
    Math.round(Date.now() / 1000 - process.uptime()),
  );
}

/** A claim that several pods use is counted once. */
async function volumeMetrics(pods: StatsSource[]): Promise<string[]> {
  const claims = new Map<string, [Sample[0], FsStats]>();
  for (const source of pods) {
    const { namespace } = source.handle.pod.metadata;
    for (const { claim, stats } of await claimedVolumes(source))
      claims.set(`${namespace}/${claim}`, [{ namespace, persistentvolumeclaim: claim }, stats]);
  }
  return VOLUME_SERIES.map(([name, help, figure]) => {
    const samples = [...claims.values()].map(([labels, stats]): Sample => [labels, stats[figure]]);
    return family(`kubelet_volume_stats_${name}`, help, samples);
  });
}

export async function kubeletMetrics({ settings, pods, health }: Context): Promise<string> {
  const sources = pods.statsSources().pods;
  const observed = sources.map(({ handle }) => handle.observed);
  const runs = observed.flatMap(({ runs }) => runs.filter(({ lost }) => !lost));
  const states = [...Map.groupBy(runs, ({ state }) => state)];
  const { user, system } = process.cpuUsage();
  // biome-ignore format: one metric a line reads as a table
  return [
    health.metrics(),
    family("kubelet_node_name", "The Node's name.", [[{ node: settings.nodeName }, 1]]),
    family("kubelet_running_pods", "Pods that have a sandbox which is ready.", observed.filter(currentSandbox).length),
    family("kubelet_running_containers", "Containers, by state.", states.map(([state, all]): Sample => [{ container_state: state }, all.length])),
    ...(await volumeMetrics(sources)),
    family("process_cpu_seconds_total", "CPU time that the agent has used.", (user + system) / 1e6),
    startTime(),
  ].join("");
}

export function probeMetrics({ pods }: Pick<Context, "pods">): string {
  const samples = pods.statsSources().pods.flatMap(({ handle, probeCounts }) => {
    const { namespace, name: pod, uid } = handle.pod.metadata;
    return probeCounts.map(({ container, kind, result, count }): Sample => {
      return [{ container, namespace, pod, pod_uid: uid, probe_type: kind, result: PROBE_RESULTS[result] }, count];
    });
  });
  return family("prober_probe_total", "Probes, by result.", samples) + startTime();
}

/** The checks of `/healthz`. Each request runs them once. */
export class SliMetrics {
  readonly #counts = new Map<string, [Sample[0], number]>();

  constructor(private readonly context: Context) {}

  text(): string {
    const latest = this.context.health.liveness().map(({ name, failure }): Sample => {
      const status = failure ? "error" : "success";
      const count = this.#counts.get(`${name} ${status}`)?.[1] ?? 0;
      this.#counts.set(`${name} ${status}`, [{ name, status, type: "healthz" }, count + 1]);
      return [{ name, type: "healthz" }, !failure];
    });
    return [
      family("kubernetes_healthcheck", "Whether a health check passes.", latest),
      family("kubernetes_healthchecks_total", "Health checks, by result.", [...this.#counts.values()]),
      startTime(),
    ].join("");
  }
}
