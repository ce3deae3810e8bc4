import type { ContainerConfig, Mount } from "../../cri/messages.ts";

/** What a container needs in order to use one of its pod's resources. */
export interface Grant {
  envs: Record<string, string>;
  mounts: Mount[];
  devices: { containerPath: string; hostPath: string; permissions: string }[];
  annotations: Record<string, string>;
  cdiDevices: { name: string }[];
}

export const NO_GRANT: Grant = { envs: {}, mounts: [], devices: [], annotations: {}, cdiDevices: [] };

function distinct<T>(items: T[], key: (item: T) => string | undefined): T[] {
  return [...new Map(items.map((item) => [key(item), item])).values()];
}

/** Adds all but the variables. Where a path or an annotation stands twice, the one in `config` wins. */
export function withGrant(config: ContainerConfig, given: Partial<Grant>): ContainerConfig {
  const grant = { ...NO_GRANT, ...given };
  return {
    ...config,
    mounts: distinct([...grant.mounts, ...(config.mounts ?? [])], (it) => it.containerPath),
    devices: distinct([...grant.devices, ...(config.devices ?? [])], (it) => it.containerPath),
    cdiDevices: distinct([...(config.cdiDevices ?? []), ...grant.cdiDevices], (it) => it.name),
    annotations: { ...grant.annotations, ...config.annotations },
  };
}
