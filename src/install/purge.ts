/** Removes the node's identity and settings, and nothing that limpet did not make. */
import { lstat, readdir, realpath, rm, rmdir } from "node:fs/promises";
import { dirname, join } from "node:path";
import { DEFAULT_CONFIG_FILE } from "../config/places.ts";
import { orMissing } from "../system/disk.ts";
import { isUnder, mountTable } from "../system/mount-table.ts";
import { PRIVATE_STATE, refuseMounts, STATE } from "./files.ts";

export const OWN_CERTIFICATES =
  "kubelet-client-* kubelet-server-* .kubelet-*.tmp kubelet.crt kubelet.key serving-bundle.json gateway.key";
/** All that limpet puts in the state folder, but for pki/. */
export const OWN_STATE =
  "kubeconfig kubeconfig.previous .kubeconfig.tmp last-good-config.yaml last-good-config.yaml.json last-good-kubeconfig ca.json cluster.json devices.json history.json images.json name.json network.json node.json services.json time.json checkpoint objects pods reserve resetting";

/**
 * Each folder, and limpet's own entries in it. A folder that is a link or a mount point may be shared with others, and
 * then only those entries go. The package's postrm gets this table too.
 */
export const PURGED: [folder: string, own: string][] = [
  [`${STATE}/pki`, OWN_CERTIFICATES],
  ...[STATE, PRIVATE_STATE].map((folder): [string, string] => [folder, OWN_STATE]),
  [dirname(DEFAULT_CONFIG_FILE), "config.yaml config.yaml.undone config.yaml.original .config.yaml.previous .removed"],
];

interface Target {
  /** Where the folder leads. */
  real: string;
  entries: string[];
}

async function findTargets(): Promise<Target[]> {
  const mounts = (await mountTable()).map(({ point }) => point);
  const targets: Target[] = [];
  for (const [folder, own] of PURGED) {
    const real = await orMissing(realpath(folder));
    if (!real) continue;
    const isShared = (await lstat(folder)).isSymbolicLink() || mounts.includes(real);
    const isOwn = (name: string): boolean => !isShared || own.split(" ").some((glob) => new Bun.Glob(glob).match(name));
    targets.push({ real, entries: (await readdir(real)).filter(isOwn).map((name) => join(real, name)) });
  }
  return targets;
}

export async function refusePurgeThroughMounts(isExcused = (_point: string): boolean => false): Promise<void> {
  const entries = (await findTargets()).flatMap(({ entries }) => entries);
  await refuseMounts((point) => !isExcused(point) && entries.some((entry) => isUnder(entry, point)));
}

/** Resolves to the folders that stay, since they hold something else. */
export async function purge(): Promise<string[]> {
  await refusePurgeThroughMounts();
  const targets = await findTargets();
  for (const { real, entries } of targets) {
    for (const entry of entries) await rm(entry, { recursive: true, force: true });
    await rmdir(real).catch(() => {});
  }
  for (const [folder] of PURGED) if ((await orMissing(lstat(folder)))?.isSymbolicLink()) await rm(folder);
  const kept = new Set<string>();
  for (const { real } of targets) if ((await orMissing(readdir(real)))?.length) kept.add(real);
  return [...kept];
}
