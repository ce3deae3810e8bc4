/** What a container's status tells besides its state: its resources, its user, its stop signal and its mounts. */
import type { Run } from "../plan/runtime-state.ts";
import type { Container, Pod, VolumeMount } from "../spec/pod.ts";
import type { ContainerStatus } from "../spec/pod-status.ts";
import { containerNamed, mountPathOf } from "../spec/traits.ts";

export const DETAILS = ["resources", "allocatedResources", "user", "stopSignal", "volumeMounts"] as const;

/** The API server leaves out what is empty. */
function unlessEmpty<T extends object>(value: T | undefined): T | undefined {
  return value && Object.keys(value).length > 0 ? value : undefined;
}

function mountStatus(mount: VolumeMount, run: Run | undefined): NonNullable<ContainerStatus["volumeMounts"]>[number] {
  const { name, mountPath, readOnly, recursiveReadOnly } = mount;
  if (!readOnly) return { name, mountPath };
  const isRecursive = recursiveReadOnly === "Enabled" || run?.recursiveMounts?.includes(mountPathOf(mount));
  return { name, mountPath, readOnly, recursiveReadOnly: isRecursive ? "Enabled" : "Disabled" };
}

/** Every write repeats all containers' statuses, so a metered link is spared the mounts that only repeat the spec. */
export function detailsOf(
  container: Container,
  run: Run | undefined,
  { actuatedPod, metered }: { actuatedPod: Pod; metered: boolean },
): Pick<ContainerStatus, (typeof DETAILS)[number]> {
  const mounts = (container.volumeMounts ?? []).filter((it) => !metered || it.recursiveReadOnly === "IfPossible");
  const volumeMounts = unlessEmpty(mounts.map((mount) => mountStatus(mount, run)));
  if (!run) return { volumeMounts };
  const { requests, limits } = containerNamed(actuatedPod, container.name)?.resources ?? {};
  return {
    resources: { requests: unlessEmpty(requests), limits: unlessEmpty(limits) },
    allocatedResources: unlessEmpty(container.resources?.requests),
    user: run.user && { linux: { ...run.user, supplementalGroups: unlessEmpty(run.user.supplementalGroups) } },
    // The kubelet shows it only behind a feature gate, and only a spec that has the field proves that gate open.
    stopSignal: container.lifecycle?.stopSignal && run.stopSignal,
    volumeMounts,
  };
}
