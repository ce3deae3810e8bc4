/** What `limpet upgrade` remembers between runs. The agent reads it too, to tell the cluster of a failure. */
import { mkdir } from "node:fs/promises";
import * as v from "valibot";
import type { Disk } from "../system/disk.ts";
import { StateFile } from "../system/state-file.ts";

/** Root's alone, unlike the state folder: a program that root runs is put together here. */
export const UPGRADE_FOLDER = "/usr/local/lib/limpet/upgrade";
export const HISTORY_FILE = `${UPGRADE_FOLDER}/history.json`;

/** The timer gives a release this many trials, if each is lost to a power cut or an outage. */
const MAX_TRIALS = 3;
/** After this many bad downloads of one release, only every seventh check tries again. */
const MAX_BAD_FILES = 3;
/** After this many, the cause is more likely a wrong address or a firewall than an outage. */
const MAX_MISSED_CHECKS = 3;

const Attempts = v.object({
  version: v.string(),
  sha256: v.string(),
  /** `lost` is stored before a trial begins, so that it stands if the power fails. */
  state: v.picklist(["new", "lost", "failed", "installed"]),
  trials: v.number(),
  /** Bad downloads, and the checks that were passed over because of them. */
  badFiles: v.number(),
  /** Why it failed, or why its last trial was lost. */
  why: v.optional(v.string(), ""),
});
const UpgradeHistory = v.object({
  version: v.literal(1),
  /** The latest release that this device has tried. */
  release: v.optional(Attempts),
  /** What stopped the timer's last check, other than a brief outage. */
  fault: v.optional(v.string()),
  /** Checks in a row that could not reach the release server, though the node was Ready. */
  missedChecks: v.optional(v.number()),
});

export type Attempts = v.InferOutput<typeof Attempts>;
type UpgradeHistory = v.InferOutput<typeof UpgradeHistory>;

function historyFile(disk: Disk): StateFile<UpgradeHistory> {
  return new StateFile(disk, HISTORY_FILE, UpgradeHistory, { mode: 0o644 });
}

/** A file that is missing or damaged costs at most some more trials. */
export function readHistory(disk: Disk): Promise<UpgradeHistory> {
  return historyFile(disk)
    .read()
    .catch(() => undefined)
    .then((history) => history ?? { version: 1 });
}

export async function updateHistory(disk: Disk, change: Partial<UpgradeHistory>): Promise<void> {
  // The unprivileged agent must be able to read it.
  await mkdir(UPGRADE_FOLDER, { recursive: true, mode: 0o755 });
  await historyFile(disk).write({ ...(await readHistory(disk)), ...change });
}

/** Why the timer has given a release up, if it has. */
export function failureOf({ state, trials, why }: Attempts): string | undefined {
  if (state === "failed") return why;
  return state === "lost" && trials >= MAX_TRIALS ? `${trials} trials were lost, the last because ${why}` : undefined;
}

export function isPausedByBadFiles({ badFiles }: Attempts): boolean {
  return badFiles >= MAX_BAD_FILES && badFiles % 7 !== 0;
}

export async function noteMissedCheck(disk: Disk, why: string): Promise<void> {
  const missedChecks = ((await readHistory(disk)).missedChecks ?? 0) + 1;
  await updateHistory(disk, { missedChecks, ...(missedChecks >= MAX_MISSED_CHECKS && { fault: why }) });
}
