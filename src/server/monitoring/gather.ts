import { CgroupStats } from "../../pods/stats/cgroup-stats.ts";
import { type PodReading, type Reading, readCgroup, readPods } from "../../pods/stats/pod-stats.ts";
import { nodeUsage } from "../../pods/stats/proc-stats.ts";
import type { StatsContext } from "../context.ts";

/** CPU and memory, as they are now. */
export interface Readings {
  cgroups: CgroupStats;
  node: Reading;
  /** Undefined until the first pod has run. */
  allPods: Reading | undefined;
  pods: PodReading[];
}

/** It needs no answer from the runtime. */
export async function gather({ pods, system }: StatsContext): Promise<Readings> {
  const nowMs = (): number => system.clock.wallMs();
  const cgroups = await CgroupStats.open();
  const sources = pods.statsSources();
  return {
    cgroups,
    node: { ...(await nodeUsage()), path: "/", atMs: nowMs() },
    allPods: await readCgroup(cgroups, sources.cgroup, nowMs),
    pods: await readPods(cgroups, sources.pods, nowMs),
  };
}
