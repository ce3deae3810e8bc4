/** Ends pods that take more than they may, or that the device can no longer afford. */

import { join } from "node:path";
import type { ContainerStats } from "../../cri/messages.ts";
import type { Runtime } from "../../cri/runtime.ts";
import type { Scarce } from "../../node/pressure.ts";
import { formatBytes } from "../../values/quantity.ts";
import type { CgroupManager } from "../cgroups/cgroup-manager.ts";
import { forEachDespiteFailures } from "../chore.ts";
import type { Host } from "../host/host.ts";
import { amountOf, limitOf, podLimit, podRequest } from "../spec/resources.ts";
import { hasCriticalPriority, POD_UID_LABEL, plannedContainers } from "../spec/traits.ts";
import type { PodWorker } from "../worker/worker.ts";

export interface EvictParts {
  runtime: Runtime;
  host: Pick<Host, "files" | "cgroups">;
  cgroups: Pick<CgroupManager, "cgroupOf">;
}

interface Candidate {
  priority: number;
  used: number;
  requested: number;
}

/** Evicting a pod that holds less than this would cost the pod and mend nothing. */
const WORTH_EVICTING: Record<Scarce, number> = {
  memory: 1 << 20,
  "ephemeral-storage": 1 << 20,
  inodes: 256,
  pids: 32,
};

/** Those over their request go first, then those of low priority, then those furthest over. */
function firstToEvict<T extends Candidate>(candidates: T[], scarce: Scarce): T | undefined {
  const over = ({ used, requested }: T): number => used - requested;
  return candidates
    .filter(({ used }) => used >= WORTH_EVICTING[scarce])
    .sort((a, b) => Number(over(b) > 0) - Number(over(a) > 0) || a.priority - b.priority || over(b) - over(a))[0];
}

/** Nothing would bring a static pod back, and a critical one is what the device is for. */
function evictable(workers: PodWorker[]): PodWorker[] {
  return workers.filter(
    ({ handle, lifecycle }) => lifecycle.state === "running" && !handle.manifest && !hasCriticalPriority(handle.pod),
  );
}

export function evict(worker: PodWorker, message: string, disruption?: true): void {
  worker.request({ type: "terminate", failure: { reason: "Evicted", message, disruption }, graceSeconds: 0 });
}

type AskStats = () => Promise<ContainerStats[]>;

/** The runtime may measure every container's files for this, so it is asked at most once, and only at need. */
function statsAtNeed(runtime: Runtime, signal: AbortSignal): AskStats {
  let asked: Promise<ContainerStats[]> | undefined;
  return () => {
    asked ??= runtime.call("ListContainerStats", {}, signal).then((reply) => reply.stats);
    return asked;
  };
}

function statsOf({ handle }: PodWorker, all: ContainerStats[]): ContainerStats[] {
  return all.filter(({ attributes }) => attributes.labels[POD_UID_LABEL] === handle.pod.metadata.uid);
}

function sum(amounts: (number | undefined)[]): number {
  return amounts.reduce<number>((total, amount) => total + (amount ?? 0), 0);
}

async function diskBytes(
  { host }: EvictParts,
  worker: PodWorker,
  stats: ContainerStats[],
  signal: AbortSignal,
): Promise<number> {
  const files = await host.files.usedBytes(worker.handle.layout.ownFiles, signal);
  return sum([files, ...statsOf(worker, stats).map(({ writableLayer }) => writableLayer.usedBytes)]);
}

async function usageOf(
  parts: EvictParts,
  worker: PodWorker,
  all: AskStats,
  scarce: Scarce,
  signal: AbortSignal,
): Promise<number> {
  const { host, cgroups } = parts;
  const { pod, layout } = worker.handle;
  switch (scarce) {
    case "memory":
      // The pod's cgroup also holds what a container that has exited left in a volume in memory.
      return (
        (await host.cgroups.workingSetBytes(cgroups.cgroupOf(pod))) ??
        sum(statsOf(worker, await all()).map(({ memory }) => memory?.workingSetBytes))
      );
    case "ephemeral-storage":
      return diskBytes(parts, worker, await all(), signal);
    case "inodes":
      return sum([
        await host.files.usedInodes(layout.ownFiles, signal),
        ...statsOf(worker, await all()).map(({ writableLayer }) => writableLayer.usedInodes),
      ]);
    case "pids":
      return host.cgroups.countProcesses(cgroups.cgroupOf(pod));
  }
}

/** The pod to evict, if there is one whose going would help. */
export async function chooseVictim(
  parts: EvictParts,
  workers: PodWorker[],
  scarce: Scarce,
  signal: AbortSignal,
): Promise<{ worker: PodWorker; message: string } | undefined> {
  const stats = statsAtNeed(parts.runtime, signal);
  const candidates: (Candidate & { worker: PodWorker })[] = [];
  for (const worker of evictable(workers)) {
    const { pod } = worker.handle;
    const used = await usageOf(parts, worker, stats, scarce, signal);
    const requested = scarce === "pids" || scarce === "inodes" ? 0 : podRequest(pod, scarce);
    candidates.push({ worker, priority: pod.spec.priority ?? 0, used, requested });
  }
  const victim = firstToEvict(candidates, scarce);
  if (!victim) return undefined;
  const unit = scarce === "pids" ? "processes" : scarce === "inodes" && "inodes";
  const amount = unit ? `${victim.used} ${unit}` : formatBytes(victim.used);
  return { worker: victim.worker, message: `The node was low on resource: ${scarce}. The pod was using ${amount}.` };
}

async function excessOf(
  parts: EvictParts,
  worker: PodWorker,
  stats: AskStats,
  signal: AbortSignal,
): Promise<string | undefined> {
  const { host } = parts;
  const { pod, layout } = worker.handle;
  for (const { name, emptyDir } of pod.spec.volumes ?? []) {
    // The size of its mount bounds a volume in memory.
    const limit = emptyDir?.medium ? 0 : amountOf("ephemeral-storage", emptyDir?.sizeLimit);
    if (limit > 0 && (await host.files.usedBytes([layout.volume(name)], signal)) > limit) {
      return `Usage of EmptyDir volume "${name}" exceeds the limit "${emptyDir?.sizeLimit}". `;
    }
  }
  const limit = podLimit(pod, "ephemeral-storage");
  if (limit > 0 && (await diskBytes(parts, worker, await stats(), signal)) > limit) {
    return `Pod ephemeral local storage usage exceeds the total limit of containers ${formatBytes(limit)}. `;
  }
  for (const container of plannedContainers(pod).filter((each) => limitOf(each, "ephemeral-storage") > 0)) {
    const layers = statsOf(worker, await stats()).filter(
      ({ attributes }) => attributes.metadata.name === container.name,
    );
    const logs = await host.files.usedBytes([join(layout.logs, container.name)], signal);
    if (
      sum([logs, ...layers.map(({ writableLayer }) => writableLayer.usedBytes)]) >
      limitOf(container, "ephemeral-storage")
    ) {
      const given = container.resources?.limits?.["ephemeral-storage"];
      return `Container ${container.name} exceeded its local ephemeral storage limit "${given}". `;
    }
  }
  return undefined;
}

/** Evicts each pod that has passed one of its own limits on disk space. A pod without any costs nothing here. */
export async function enforceDiskLimits(parts: EvictParts, workers: PodWorker[], signal: AbortSignal): Promise<void> {
  const stats = statsAtNeed(parts.runtime, signal);
  await forEachDespiteFailures(evictable(workers), async (worker) => {
    const message = await excessOf(parts, worker, stats, signal);
    if (message) evict(worker, message);
  });
}
