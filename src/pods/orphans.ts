import { join } from "node:path";
import type { Settings } from "../config/settings.ts";
import type { CheckpointStore } from "./checkpoint/store.ts";
import type { Host } from "./host/host.ts";
import { podsFolder } from "./layout.ts";

interface SweepParts {
  settings: Pick<Settings, "rootDir" | "podLogsDir">;
  host: Pick<Host, "list" | "remove">;
  checkpoints: CheckpointStore;
}

/** Removes the folders and checkpoint entries of pods that nothing knows of any more. */
export async function sweepOrphans(
  { host, settings, checkpoints }: SweepParts,
  isUnknown: (uid: string) => boolean,
): Promise<void> {
  for (const uid of checkpoints.damaged) if (isUnknown(uid)) await checkpoints.remove(uid);
  for (const uid of await host.list(podsFolder(settings))) {
    if (!isUnknown(uid)) continue;
    // Only the logs of a pod that had a folder here are ours to remove.
    const logs = (await host.list(settings.podLogsDir)).filter((name) => name.endsWith(`_${uid}`));
    for (const name of logs) await host.remove(join(settings.podLogsDir, name));
    if (isUnknown(uid)) await host.remove(join(podsFolder(settings), uid));
  }
}
