import type { PodHandle } from "./managed-pod.ts";
import type { PodResource, ResourceHooks } from "./pod-resource.ts";
import type { Pod } from "./spec/pod.ts";

/** What the code that runs pods knows of the device's own pod network, which network/ provides. */
export interface PodNetwork {
  attach(handle: PodHandle, hooks: ResourceHooks): PodResource;
  /** Why the pod's Services would not be right after a reboot with no network, if they would not. Absent while it is turned off. */
  offlineRisk?(pod: Pod): string | undefined;
  /** The Services that lead to pods on the device, but only to those, which are given as "namespace/name". */
  servicesOnlyOf?(pods: Set<string>): { namespace: string; name: string }[];
}
