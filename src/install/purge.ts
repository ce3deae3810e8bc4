/** Removes the node's identity and settings, and nothing that limpet did not make. */
import { lstat, readdir, realpath, rm, rmdir } from "node:fs/promises";
import { dirname, join } from "node:path";
import { DEFAULT_CONFIG_FILE } from "../config/places.ts";
import { orMissing } from "../system/disk.ts";
import { isUnder } from "../system/mount-table.ts";
import { exists, PRIVATE_STATE, refuseMounts, STATE } from "./files.ts";

/** Each with the scratch file that a power cut may leave of it. */
function globsOf(names: string): string[] {
  return names.split(" ").flatMap((name) => [name, `.${name}.tmp`]);
}

export const OWN_CERTIFICATES = globsOf(
  "kubelet-client-* kubelet-server-* kubelet.crt kubelet.key serving-bundle.json gateway.key",
);
export const OWN_LAST_GOOD = globsOf("last-good-config.yaml last-good-config.yaml.json last-good-kubeconfig");
/** All that limpet puts in the state folder, but for pki/, pods/ and the marker of a reset. */
export const OWN_STATE = [
  ...OWN_LAST_GOOD,
  ...globsOf(
    "kubeconfig kubeconfig.previous ca.json cluster.json devices.json history.json images.json name.json network.json node.json services.json time.json checkpoint last-good-manifests objects reserve",
  ),
];
/** The UID of an API server's pod, and of a static one. */
const OWN_PODS = [[8, 4, 4, 4, 12], [32]].map((lengths) => lengths.map((n) => "[0-9a-f]".repeat(n)).join("-"));

/**
 * Each folder, inner ones first, and limpet's own entries in it. Any of them may also hold a hostPath or a file of the
 * operator's. The package's postrm gets this table too.
 */
const PURGED: [folder: string, own: string[]][] = [
  ...[STATE, PRIVATE_STATE].flatMap((folder): typeof PURGED => [
    [join(folder, "pki"), OWN_CERTIFICATES],
    [join(folder, "pods"), OWN_PODS],
    [folder, [...OWN_STATE, ...globsOf("resetting")]],
  ]),
  [
    dirname(DEFAULT_CONFIG_FILE),
    globsOf("config.yaml config.yaml.undone config.yaml.original .config.yaml.previous .removed .why-undone"),
  ],
];

/** A line for each folder, as postrm reads it. */
export function purgeTable(): string {
  return PURGED.map(([folder, own]) => [folder, ...own].join(" ")).join("\n");
}

/** Their real paths. */
export async function ownEntries(folder: string, globs: string[]): Promise<string[]> {
  const real = await orMissing(realpath(folder));
  const isOwn = (name: string): boolean => globs.some((glob) => new Bun.Glob(glob).match(name));
  return real ? (await readdir(real)).filter(isOwn).map((name) => join(real, name)) : [];
}

export async function refusePurgeThroughMounts(isExcused = (_point: string): boolean => false): Promise<void> {
  const entries = (await Promise.all(PURGED.map(([folder, own]) => ownEntries(folder, own)))).flat();
  await refuseMounts((point) => !isExcused(point) && entries.some((entry) => isUnder(entry, point)));
}

/** Resolves to the folders that stay, since they hold something else. */
export async function purge(): Promise<string[]> {
  await refusePurgeThroughMounts();
  const kept = new Set<string>();
  for (const [folder, own] of PURGED) {
    for (const entry of await ownEntries(folder, own)) await rm(entry, { recursive: true, force: true });
    const real = await orMissing(realpath(folder));
    if (real) await rmdir(real).catch(() => {});
    // A link stays for as long as it leads to something.
    if (!(await exists(folder)) && (await orMissing(lstat(folder)))) await rm(folder);
    if (real && (await orMissing(readdir(real)))?.length) kept.add(real);
  }
  return [...kept].filter((folder) => !kept.has(dirname(folder)));
}
