/** Ends pods that take more than they may, or that the device can no longer afford. */
import { join } from "node:path";
import type { ContainerStats } from "../../cri/messages.ts";
import { formatBytes } from "../../values/quantity.ts";
import type { Context } from "../context.ts";
import { POD_UID_LABEL } from "../pleg.ts";
import { amountOf, limitOf, podLimit, podRequest } from "../spec/resources.ts";
import { hasCriticalPriority, plannedContainers } from "../spec/traits.ts";
import { NODE_LOW } from "../status/generate.ts";
import type { Worker } from "../worker/worker.ts";

export type Scarce = "memory" | "ephemeral-storage" | "inodes" | "pids";

interface Candidate {
  priority: number;
  used: number;
  requested: number;
}

/** Evicting a pod that holds less than this would cost the pod and mend nothing. */
const WORTH_EVICTING: Record<Scarce, number> = {
  memory: 1 << 20,
  "ephemeral-storage": 1 << 20,
  inodes: 1 << 20,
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
function evictable(workers: Worker[]): Worker[] {
  return workers.filter(({ state }) => !state.ending && !state.record.manifest && !hasCriticalPriority(state.pod));
}

function statsOf({ state }: Worker, all: ContainerStats[]): ContainerStats[] {
  return all.filter(({ attributes }) => attributes.labels[POD_UID_LABEL] === state.pod.metadata.uid);
}

function sum(amounts: (number | undefined)[]): number {
  return amounts.reduce<number>((total, amount) => total + (amount ?? 0), 0);
}

async function diskBytes(
  { host }: Context,
  worker: Worker,
  stats: ContainerStats[],
  signal: AbortSignal,
): Promise<number> {
  const files = await host.usedBytes(worker.state.layout.ownFiles, signal);
  return sum([files, ...statsOf(worker, stats).map(({ writableLayer }) => writableLayer.usedBytes)]);
}

/** Evicts one pod, if there is one whose going would help. Says whether there was. */
export async function relieve(
  context: Context,
  workers: Worker[],
  scarce: Scarce,
  signal: AbortSignal,
): Promise<boolean> {
  const { runtime, host, allotment } = context;
  const eligible = evictable(workers);
  if (eligible.length === 0) return false;
  const { stats } = await runtime.call("ListContainerStats", {}, signal);
  const candidates: (Candidate & { worker: Worker })[] = [];
  for (const worker of eligible) {
    const { pod } = worker.state;
    let used = sum(statsOf(worker, stats).map(({ memory }) => memory?.workingSetBytes));
    if (scarce === "pids") used = await host.countProcesses(allotment.cgroupOf(pod));
    else if (scarce !== "memory") used = await diskBytes(context, worker, stats, signal);
    const requested = scarce === "pids" || scarce === "inodes" ? 0 : podRequest(pod, scarce);
    candidates.push({ worker, priority: pod.spec.priority ?? 0, used, requested });
  }
  const victim = firstToEvict(candidates, scarce);
  if (!victim) return false;
  const amount = scarce === "pids" ? `${victim.used} processes` : formatBytes(victim.used);
  victim.worker.fail({ reason: "Evicted", message: `${NODE_LOW}${scarce}. The pod was using ${amount}.` }, 0);
  return true;
}

async function excessOf(
  context: Context,
  worker: Worker,
  stats: () => Promise<ContainerStats[]>,
  signal: AbortSignal,
): Promise<string | undefined> {
  const { host } = context;
  const { pod, layout } = worker.state;
  for (const { name, emptyDir } of pod.spec.volumes ?? []) {
    // The size of its mount bounds a volume in memory.
    const limit = emptyDir?.medium ? 0 : amountOf("ephemeral-storage", emptyDir?.sizeLimit);
    if (limit > 0 && (await host.usedBytes([layout.volume(name)], signal)) > limit) {
      return `Usage of EmptyDir volume "${name}" exceeds the limit "${emptyDir?.sizeLimit}". `;
    }
  }
  const limit = podLimit(pod, "ephemeral-storage");
  if (limit > 0 && (await diskBytes(context, worker, await stats(), signal)) > limit) {
    return `Pod ephemeral local storage usage exceeds the total limit of containers ${formatBytes(limit)}. `;
  }
  for (const container of plannedContainers(pod).filter((each) => limitOf(each, "ephemeral-storage") > 0)) {
    const layers = statsOf(worker, await stats()).filter(
      ({ attributes }) => attributes.metadata.name === container.name,
    );
    const logs = await host.usedBytes([join(layout.logs, container.name)], signal);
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
export async function enforceDiskLimits(context: Context, workers: Worker[], signal: AbortSignal): Promise<void> {
  let asked: Promise<ContainerStats[]> | undefined;
  const stats = (): Promise<ContainerStats[]> => {
    asked ??= context.runtime.call("ListContainerStats", {}, signal).then((reply) => reply.stats);
    return asked;
  };
  for (const worker of evictable(workers)) {
    const message = await excessOf(context, worker, stats, signal);
    if (message) worker.fail({ reason: "Evicted", message }, 0);
  }
}
