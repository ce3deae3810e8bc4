/** Of one resource. A figure that is not known is left as the Node has it. */
export interface DeviceCount {
  capacity?: number;
  allocatable?: number;
}

export interface NodeImage {
  names: string[];
  sizeBytes: number;
}

/** What the Node's status needs to know of the container runtime. `agent/` supplies it when one is set. */
export interface RuntimeReport {
  /** `unknown` until the runtime has been asked once: Ready is then left as it stands, so a restart does not flap it. */
  condition: { state: "unknown" } | { state: "ready" } | { state: "not-ready"; message: string };
  /** Like `containerd://1.6.20`. */
  version: string | undefined;
  /** Undefined until the runtime has answered. */
  features?: { handlers: { name: string; features: object }[]; supplementalGroupsPolicy: boolean } | undefined;
  /** By resource. Undefined until it is known which of the Node's resources are devices. */
  devices?: Record<string, DeviceCount> | undefined;
  /** Undefined until the runtime has listed them. */
  images?: NodeImage[] | undefined;
  /** The port of the node API, if it is served. */
  servingPort: number | undefined;
  /** Where the API server must dial in its place, if that is a gateway. */
  gateway?: { address: string; port: number } | undefined;
}
