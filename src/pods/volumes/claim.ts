/** Claims, and generic ephemeral volumes, that are bound to a `local` or `hostPath` PersistentVolume. */

import type { ClaimedVolume } from "../checkpoint/record.ts";
import { own } from "../spec/fields.ts";
import type { Volume } from "../spec/pod.ts";
import { allStatuses } from "../spec/pod-status.ts";
import { checkDevicePath, checkDisk } from "./host-path.ts";
import type { VolumeBasics, VolumeEnvironment, VolumeKind, VolumeLocation } from "./kind.ts";

/** Throws unless the data is there. The runtime would make an empty folder of a path that is missing. */
async function check(volume: Volume, basics: VolumeBasics, claimed: ClaimedVolume): Promise<void> {
  const { files, mounts } = basics;
  const { name, kind, path, type = "", mountPoint } = claimed;
  const what = `the path ${path} of the PersistentVolume ${name}`;
  if (mountPoint) {
    // The call below would hang along with its file system.
    await files.fsCounts(path);
    if ((await mounts.mountPointOf(mountPoint)) !== mountPoint)
      throw new Error(`${what} was on a disk at ${mountPoint}, which is not mounted. Mount it, or delete the pod`);
  }
  if (kind === "hostPath") return checkDevicePath(volume, basics, path, type);
  await checkDisk(basics, path);
  await mounts.checkHostPath(path, "Directory").catch(() => {
    throw new Error(`${what} does not exist, or is not a folder`);
  });
}

/** As with the kubelet, a volume that another pod is using keeps its group. */
async function applyFsGroup(
  { kind, path }: ClaimedVolume,
  { handle, mounts, claimedPaths }: VolumeEnvironment,
  signal: AbortSignal,
): Promise<void> {
  const { fsGroup, fsGroupChangePolicy } = handle.pod.spec.securityContext ?? {};
  if (fsGroup === undefined || kind !== "local" || [...claimedPaths.values()].includes(path)) return;
  // Its containers were started by a kubelet, or its checkpoint was lost.
  if (allStatuses(handle.pod.status).some(({ containerID }) => containerID)) return;
  await mounts.giveToGroup(path, fsGroup, fsGroupChangePolicy === "OnRootMismatch", signal);
}

function isReadOnly({ persistentVolumeClaim }: Volume): boolean {
  return persistentVolumeClaim?.readOnly ?? false;
}

/** The runtime mounts the data from where it is, so it is never under a folder that limpet removes. */
export const claim: VolumeKind = {
  async setUp(volume, environment, signal): Promise<void> {
    const { handle, mounts, claims, claimedPaths } = environment;
    const key = handle.layout.volume(volume.name);
    if (claimedPaths.has(key)) return;
    const claimed = await claims.resolve(volume, signal);
    await check(volume, environment, claimed);
    // Only once for a pod. A second time would change the modes of files under a program that is running.
    if (!claimed.mountPoint) {
      if (!isReadOnly(volume)) await applyFsGroup(claimed, environment, signal);
      claims.remember(volume, { ...claimed, mountPoint: await mounts.mountPointOf(claimed.path) });
    }
    claimedPaths.set(key, claimed.path);
  },
  tearDown: async ({ name }, { handle, claimedPaths }) => void claimedPaths.delete(handle.layout.volume(name)),
  async locate(volume, basics): Promise<VolumeLocation> {
    const claimed = own(basics.claims.stored, volume.name);
    if (!claimed) throw new Error(`the claim of the volume "${volume.name}" has not been read`);
    await check(volume, basics, claimed);
    const readOnly = isReadOnly(volume);
    return { path: claimed.path, readOnly, relabel: claimed.kind === "local" && !readOnly };
  },
};
