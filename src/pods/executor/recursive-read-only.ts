import type { PodResource } from "../pod-resource.ts";
import { mountPathOf } from "../spec/traits.ts";
import type { RuntimeFeatures } from "./runtime-features.ts";

/** Makes mounts read-only all the way down, where the runtime can. If it cannot, `Enabled` has been refused. */
export function recursiveReadOnly(features: Pick<RuntimeFeatures, "handlerHas">): PodResource {
  return {
    name: "read-only mounts",
    async adjustContainer(config, { volumeMounts = [] }, signal) {
      const paths = volumeMounts
        .filter((mount) => mount.readOnly && (mount.recursiveReadOnly ?? "Disabled") !== "Disabled")
        .map(mountPathOf);
      if (paths.length === 0 || !(await features.handlerHas("recursiveReadOnlyMounts", signal))) return config;
      const mounts = config.mounts?.map((mount) =>
        paths.includes(mount.containerPath ?? "") ? { ...mount, recursiveReadOnly: true } : mount,
      );
      return { ...config, mounts };
    },
  };
}
