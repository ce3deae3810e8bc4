import type { Volume } from "../spec/pod.ts";
import { allContainers } from "../spec/traits.ts";
import type { VolumeBasics, VolumeKind, VolumeLocation } from "./kind.ts";

/** A pod that asks to see mounts come and go does not depend on the ones that are there. */
function followsMounts({ name }: Volume, { handle }: VolumeBasics): boolean {
  return allContainers(handle.pod)
    .flatMap(({ volumeMounts = [] }) => volumeMounts)
    .some((mount) => mount.name === name && (mount.mountPropagation ?? "None") !== "None");
}

/** Throws if the path's disk hangs or is not mounted. A pod would fill the folder beneath its mount point. */
export async function checkDisk({ files, mounts }: VolumeBasics, path: string): Promise<void> {
  // This comes first, since the call below, and the runtime's, would hang along with the file system.
  await files.fsCounts(path);
  const missing = await mounts.missingMount(path);
  if (missing)
    throw new Error(
      `${path} is on the disk at ${missing}, which is not mounted. Mount it, or take it out of /etc/fstab or disable its mount unit`,
    );
}

/** Throws unless a path of the device's can be mounted now. The runtime would make a folder of one that is missing. */
export async function checkDevicePath(volume: Volume, basics: VolumeBasics, path: string, type: string): Promise<void> {
  const { files, mounts, hostFiles } = basics;
  await (followsMounts(volume, basics) ? files.fsCounts(path) : checkDisk(basics, path));
  await mounts.checkHostPath(path, type);
  if (type !== "") return;
  if ((await files.sizeOf(path)) !== undefined) hostFiles.add(volume.name);
  else if (hostFiles.has(volume.name))
    throw new Error(`${path} was a file, a socket or a device, and has gone. Bring it back, or delete the pod`);
}

export const hostPath: VolumeKind = {
  async setUp(volume, environment): Promise<void> {
    if (!environment.wasReady) await hostPath.locate(volume, environment);
  },
  // Its files are the device's, and stay.
  tearDown: async () => {},
  async locate(volume, basics): Promise<VolumeLocation> {
    const { path = "", type = "" } = volume.hostPath ?? {};
    await checkDevicePath(volume, basics, path, type);
    return { path, relabel: false };
  },
};
