import { join } from "node:path";
import * as v from "valibot";
import type { Disk } from "../../system/disk.ts";
import { parseJson } from "../../values/json.ts";
import type { Assignment } from "../checkpoint/record.ts";

/** The devices that a kubelet gave a pod before limpet took its place. None if its file is missing or damaged. */
export async function kubeletsAssignments(disk: Disk, pluginFolder: string, uid: string): Promise<Assignment[]> {
  const Entry = v.object({
    PodUID: v.string(),
    ContainerName: v.string(),
    ResourceName: v.string(),
    /** By NUMA node. */
    DeviceIDs: v.record(v.string(), v.array(v.string())),
  });
  try {
    const text = (await disk.read(join(pluginFolder, "kubelet_internal_checkpoint"), 4 << 20)).toString();
    const { Data } = v.parse(v.object({ Data: v.object({ PodDeviceEntries: v.array(Entry) }) }), parseJson(text));
    return Data.PodDeviceEntries.filter(({ PodUID }) => PodUID === uid).map((entry) => ({
      container: entry.ContainerName,
      resource: entry.ResourceName,
      ids: [...new Set(Object.values(entry.DeviceIDs).flat())],
    }));
  } catch {
    return [];
  }
}
