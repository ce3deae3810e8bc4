import type { Host } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { ProbeCount } from "../prober/prober.ts";

/** What the agent holds in memory of one pod, from which its statistics are gathered. */
export interface StatsSource {
  handle: PodHandle;
  /** From the root of the hierarchy. */
  cgroup: string;
  /** Where the data of one of its claims is, once that volume is set up. */
  claimedPath(volume: string): string | undefined;
  host: Pick<Host, "files">;
  probeCounts: ProbeCount[];
}

export interface StatsSources {
  /** The cgroup that holds all pods. */
  cgroup: string;
  /** The image of sandboxes, if the runtime names it. */
  sandboxImage: string | undefined;
  pods: StatsSource[];
}
