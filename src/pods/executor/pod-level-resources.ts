import type { PodResource } from "../pod-resource.ts";
import type { Pod } from "../spec/pod.ts";
import { limitOf } from "../spec/resources.ts";

/**
 * A container with no limit of its own has its pod's. What the pod counts for is in `spec/resources.ts`, since admission
 * needs that before the pod has a worker.
 */
export function podLevelResources({ spec }: Pod): PodResource {
  return {
    name: "pod-level resources",
    inheritedLimits: { cpu: limitOf(spec, "cpu"), memory: limitOf(spec, "memory") },
  };
}
