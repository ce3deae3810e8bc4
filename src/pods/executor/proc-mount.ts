import type { PodResource } from "../pod-resource.ts";

/** `procMount: Unmasked`. Only a pod with a user namespace may have it, since /proc then gives no power over the device. */
export const procMount: PodResource = {
  name: "/proc mounts",
  async adjustContainer(config, { securityContext }) {
    if (securityContext?.procMount !== "Unmasked") return config;
    const security = { ...config.linux?.security, maskedPaths: [], readOnlyPaths: [] };
    return { ...config, linux: { ...config.linux, security } };
  },
};
