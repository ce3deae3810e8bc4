import { join } from "node:path";
import type { Settings } from "../../config/settings.ts";
import type { Grant } from "../spec/grant.ts";

export const PLUGIN_FOLDER = "/var/lib/kubelet/device-plugins";
/** For one resource. */
export const MAX_DEVICES = 4096;

export function resourceNamesFile({ rootDir }: Pick<Settings, "rootDir">): string {
  return join(rootDir, "devices.json");
}

/** What offers the devices of one resource: a plugin, or the `devices` setting. */
export interface DeviceSource {
  /** Whether each is healthy, by its id. Undefined while that is not known. */
  readonly devices: ReadonlyMap<string, boolean> | undefined;
  /** The ids that it would choose, the best first. They may be any, or none. */
  prefer(available: string[], required: string[], count: number, signal: AbortSignal): Promise<string[]>;
  allocate(ids: string[], signal: AbortSignal): Promise<Grant>;
  /** Called before each start of a container. */
  preStart(ids: string[], signal: AbortSignal): Promise<void>;
  /** What `allocate` gave serves for a container's later runs too. */
  readonly grantsLast: boolean;
  /** Follows the devices until the signal aborts, and calls `changed` when they have changed. */
  run(changed: () => void, signal: AbortSignal): Promise<void>;
}
