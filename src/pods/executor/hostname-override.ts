import type { PodResource } from "../pod-resource.ts";

/** The name takes the place of `hostname` and `subdomain` inside the pod. The cluster's DNS does not know it. */
export function hostnameOverride(hostname: string): PodResource {
  return {
    name: "host name",
    hostNames: [hostname],
    // On the host's network a sandbox has no name of its own.
    adjustSandbox: async (config) => (config.hostname ? { ...config, hostname } : config),
  };
}
