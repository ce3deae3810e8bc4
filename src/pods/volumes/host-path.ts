import type { VolumeKind, VolumeLocation } from "./kind.ts";

/** `fsCounts` comes first each time, since limpet's own calls and the runtime's would hang along with the file system. */
export const hostPath: VolumeKind = {
  async setUp(volume, { host, wasReady }): Promise<void> {
    if (wasReady) return;
    const { path = "", type = "" } = volume.hostPath ?? {};
    await host.files.fsCounts(path);
    await host.mounts.checkHostPath(path, type);
  },
  // Its files are the device's, and stay.
  tearDown: async () => {},
  async locate(volume, { host }): Promise<VolumeLocation> {
    const path = volume.hostPath?.path ?? "";
    await host.files.fsCounts(path);
    return { path, relabel: false };
  },
};
