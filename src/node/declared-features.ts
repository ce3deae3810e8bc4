/** What the Node tells the scheduler and the API server that it can do. */
import type { Node } from "../kube/objects.ts";
import type { RuntimeReport } from "./runtime.ts";

/** By the names in nodedeclaredfeatures of k8s.io/component-helpers, sorted. Pods that need any other are kept away. */
const DECLARED = ["GuaranteedQoSPodCPUResize", "InPlacePodVerticalScalingInitContainers"];
const DECLARED_FROM_MINOR = 35;

/**
 * The fields to write. A server may drop any of them, so one that the Node lacks is written only with other news of the
 * node's software, which includes the server's version.
 */
export function featuresPatch(
  runtime: RuntimeReport["features"],
  held: Node["status"] | undefined,
  minor: number | undefined,
  hasNews: boolean,
): Record<string, unknown> {
  if (!runtime) return {};
  const wanted = {
    runtimeHandlers: runtime.handlers.length > 0 ? runtime.handlers : undefined,
    features: { supplementalGroupsPolicy: runtime.supplementalGroupsPolicy },
    declaredFeatures: (minor ?? 0) >= DECLARED_FROM_MINOR ? DECLARED : undefined,
  };
  const patch: Record<string, unknown> = {};
  for (const name of ["runtimeHandlers", "features", "declaredFeatures"] as const) {
    const isDue = held?.[name] ? !Bun.deepEquals(held[name], wanted[name]) : false;
    if (isDue || (hasNews && wanted[name])) patch[name] = wanted[name] ?? null;
  }
  return patch;
}
