/** Finds the cgroups of the pods that run, and reads them. */
import { basename } from "node:path";
import type { InterfaceStats } from "../../system/interfaces.ts";
import { currentSandbox, type Run } from "../plan/runtime-state.ts";
import type { CgroupStats, Usage } from "./cgroup-stats.ts";
import { type FsStats, fsStats } from "./disk-stats.ts";
import { interfacesOf } from "./proc-stats.ts";
import type { StatsSource } from "./source.ts";

export interface Reading extends Usage {
  /** The cgroup's path. */
  path: string;
  /** By the device's clock. */
  atMs: number;
}

export interface PodReading extends Reading {
  source: StatsSource;
  sandboxId: string;
  /** CRI-O may run no process for a sandbox. */
  sandbox: Reading | undefined;
  containers: (Reading & { run: Run })[];
}

export async function readCgroup(
  cgroups: CgroupStats,
  path: string,
  nowMs: () => number,
): Promise<Reading | undefined> {
  const usage = await cgroups.usage(path);
  return usage && { ...usage, path, atMs: nowMs() };
}

/** Runtimes name a container's cgroup ID, crio-ID or cri-containerd-ID.scope. CRI-O's monitor has one beside it. */
function isCgroupOf(path: string, id: string): boolean {
  return basename(path).includes(id) && !basename(path).includes("conmon");
}

/** One pod at a time, so that few files are open however many pods there are. */
export async function readPods(
  cgroups: CgroupStats,
  sources: StatsSource[],
  nowMs: () => number,
): Promise<PodReading[]> {
  const pods: PodReading[] = [];
  for (const source of sources) {
    const { observed } = source.handle;
    const sandboxId = currentSandbox(observed)?.id;
    const pod = sandboxId && (await readCgroup(cgroups, source.cgroup, nowMs));
    if (!pod) continue;
    const children = await cgroups.children(source.cgroup);
    const read = async (id: string): Promise<Reading | undefined> => {
      const path = children.find((child) => isCgroupOf(child, id));
      return path === undefined ? undefined : readCgroup(cgroups, path, nowMs);
    };
    const containers: PodReading["containers"] = [];
    for (const run of observed.runs) {
      const reading = run.state === "running" && (await read(run.id));
      if (reading) containers.push({ ...reading, run });
    }
    pods.push({ ...pod, source, sandboxId, sandbox: await read(sandboxId), containers });
  }
  return pods;
}

/** The counters of the pod's network namespace, which any of its processes shows. */
export async function podInterfaces(
  cgroups: CgroupStats,
  { sandbox, containers }: PodReading,
): Promise<InterfaceStats[]> {
  // CRI-O makes a cgroup for a sandbox that has no process.
  for (const { path } of [...(sandbox ? [sandbox] : []), ...containers]) {
    const [pid] = await cgroups.pids(path);
    if (pid) return interfacesOf(pid);
  }
  return [];
}

export interface ClaimStats {
  name: string;
  claim: string;
  /** Those of its whole file system. */
  stats: FsStats;
}

/** One whose file system does not answer is left out. */
export async function claimedVolumes({ handle: { pod }, host, claimedPath }: StatsSource): Promise<ClaimStats[]> {
  const volumes: ClaimStats[] = [];
  for (const { name, persistentVolumeClaim } of pod.spec.volumes ?? []) {
    const path = claimedPath(name);
    const stats = path && (await fsStats(path, host.files.fsCounts));
    if (stats) volumes.push({ name, stats, claim: persistentVolumeClaim?.claimName ?? `${pod.metadata.name}-${name}` });
  }
  return volumes;
}
