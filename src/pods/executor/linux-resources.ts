/** The limits that the runtime is given. It fails on any that the kernel has no file for, so those are left out. */
import type { Settings } from "../../config/settings.ts";
import type * as cri from "../../cri/messages.ts";
import type { HostFeatures } from "../host/features.ts";
import type { Container, Pod } from "../spec/pod.ts";
import * as resources from "../spec/resources.ts";
import { hasCriticalPriority } from "../spec/traits.ts";

type LinuxResources = NonNullable<NonNullable<cri.ContainerConfig["linux"]>["resources"]>;

type ResourceSettings = Pick<Settings, "cpuCFSQuota" | "singleProcessOOMKill" | "memorySwap.swapBehavior">;

function cpu(
  features: HostFeatures,
  settings: ResourceSettings,
  milliRequest: number,
  milliLimit: number,
): LinuxResources {
  const cpuQuota = features.cfsQuota && settings.cpuCFSQuota ? resources.cpuQuotaUs(milliLimit) : 0;
  return {
    cpuShares: features.controllers.includes("cpu") ? resources.cpuShares(milliRequest) : 0,
    cpuPeriod: cpuQuota && resources.CPU_PERIOD_US,
    cpuQuota,
  };
}

/** A runtime that starts a virtual machine sizes it by the sum of these two. */
export function sandboxResources(
  pod: Pod,
  features: HostFeatures,
  settings: ResourceSettings,
): { resources: LinuxResources; overhead: LinuxResources | undefined } {
  const { overhead, ...spec } = pod.spec;
  const bare = { ...pod, spec };
  const milliCpu = resources.amountOf("cpu", overhead?.cpu);
  return {
    resources: {
      ...cpu(features, settings, resources.podRequest(bare, "cpu"), resources.podLimit(bare, "cpu")),
      memoryLimitBytes: resources.podLimit(bare, "memory"),
    },
    overhead: overhead && {
      ...cpu(features, settings, milliCpu, milliCpu),
      memoryLimitBytes: resources.amountOf("memory", overhead.memory),
    },
  };
}

/** Under LimitedSwap, a container that may outgrow its request gets the share of swap that it requests of memory. */
function limitedSwapBytes(pod: Pod, container: Container, memoryBytes: number, swapBytes: number): number {
  const request = resources.requestOf(container, "memory");
  const mayGrow = resources.qosOf(pod) === "Burstable" && request !== resources.limitOf(container, "memory");
  if (!mayGrow || hasCriticalPriority(pod) || request > memoryBytes) return 0;
  return Math.floor((request / memoryBytes) * swapBytes);
}

/** Throws for a memory limit that the kernel cannot enforce: one container could then take the whole device. */
export function containerResources(
  pod: Pod,
  container: Container,
  features: HostFeatures,
  memoryCapacityBytes: number,
  settings: ResourceSettings,
  inherited: resources.Limits = { cpu: 0, memory: 0 },
): LinuxResources {
  const memoryLimitBytes = resources.limitOf(container, "memory") || inherited.memory;
  const milliLimit = resources.limitOf(container, "cpu") || inherited.cpu;
  const hasRequest = container.resources?.requests?.cpu !== undefined;
  const hasMemory = features.controllers.includes("memory");
  if (memoryLimitBytes > 0 && !hasMemory) {
    throw new Error("resources.limits.memory cannot be enforced: the device's memory cgroup is off. See limpet status");
  }
  const swapBytes =
    settings["memorySwap.swapBehavior"] === "LimitedSwap"
      ? limitedSwapBytes(pod, container, memoryCapacityBytes, features.swapBytes)
      : 0;
  const unified = {
    // A container that loses one process to the OOM killer is restarted whole.
    ...(!settings.singleProcessOOMKill && { "memory.oom.group": "1" }),
    ...(features.swapLimit && { "memory.swap.max": String(swapBytes) }),
  };
  return {
    ...cpu(features, settings, hasRequest ? resources.requestOf(container, "cpu") : milliLimit, milliLimit),
    memoryLimitBytes,
    oomScoreAdj: resources.oomScoreAdjustment(pod, container, memoryCapacityBytes),
    unified: features.unified && hasMemory ? unified : undefined,
  };
}
