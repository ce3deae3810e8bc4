import * as fs from "node:fs/promises";
import { join } from "node:path";

export const CGROUP_ROOT = "/sys/fs/cgroup";

/** Whether the device has cgroup v2 alone. Otherwise each controller has a hierarchy of its own under the root. */
export function isUnified(root: string): Promise<boolean> {
  return fs.exists(join(root, "cgroup.controllers"));
}
