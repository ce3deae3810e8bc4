import type { PodResource } from "../pod-resource.ts";
import { signalNumber } from "../spec/stop-signal.ts";

/** The runtime keeps the signal with the container, so it holds whichever agent stops the container. */
export const stopSignals: PodResource = {
  name: "stop signals",
  async adjustContainer(config, { lifecycle }) {
    return lifecycle?.stopSignal ? { ...config, stopSignal: signalNumber(lifecycle.stopSignal) } : config;
  },
};
