import { join } from "node:path";
import type { Settings } from "../../config/settings.ts";
import type { Grant } from "../spec/grant.ts";

/** Add-ons have this path built in, wherever the agent keeps its own files. */
export const KUBELET_FOLDER = "/var/lib/kubelet";
export const PLUGIN_FOLDER = `${KUBELET_FOLDER}/device-plugins`;
/** For one resource. Plugins that share a GPU list a device for each MiB of its memory. */
export const MAX_DEVICES = 65_536;
/** smarter-device-manager offers a resource for each device file that matches, and a PC has 32 serial ports alone. */
export const MAX_PLUGIN_RESOURCES = 512;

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
