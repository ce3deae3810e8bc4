import type { Volume } from "../spec/pod.ts";
import { amountOf, podLimit } from "../spec/resources.ts";
import type { VolumeEnvironment, VolumeKind } from "./kind.ts";

/** Makes a volume's folder, which in memory is no larger than the volume, the pod or the node may be. */
export function makeFolder(
  { name, emptyDir }: Volume,
  inMemory: boolean,
  { handle, mounts }: VolumeEnvironment,
): Promise<void> {
  const { pod, layout } = handle;
  const limits = [
    amountOf("memory", emptyDir?.sizeLimit),
    podLimit(pod, "memory"),
    handle.downwardValues().allocatable.memory,
  ];
  const memoryBytes = inMemory ? Math.min(...limits.filter((limit) => limit > 0), 2 ** 40) : undefined;
  return mounts.makeVolume(layout.volume(name), { memoryBytes, group: pod.spec.securityContext?.fsGroup });
}

export const emptyDir: VolumeKind = {
  setUp: (volume, environment) => makeFolder(volume, volume.emptyDir?.medium === "Memory", environment),
  tearDown: ({ name }, { handle, files }) => files.remove(handle.layout.volume(name)),
  locate: async ({ name }, { handle }) => ({ path: handle.layout.volume(name), relabel: true }),
};
