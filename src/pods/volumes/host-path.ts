import type { VolumeKind } from "./kind.ts";

export const hostPath: VolumeKind = {
  async setUp(volume, { host, wasReady }): Promise<void> {
    if (!wasReady) await host.checkHostPath(volume.hostPath?.path ?? "", volume.hostPath?.type ?? "");
  },
  // Its files are the device's, and stay.
  tearDown: async () => {},
  locate: async (volume) => ({ path: volume.hostPath?.path ?? "", relabel: false }),
};
