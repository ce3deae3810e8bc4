/** What `join` stores in the state folder. Any config file or flag beats it. */
import { join } from "node:path";
import * as v from "valibot";
import type { Disk } from "../system/disk.ts";
import { parseJson } from "../values/json.ts";
import { readConfigFile } from "./config-error.ts";
import type { ConfigText } from "./config-file.ts";
import { DEFAULT_ROOT } from "./options.ts";

export const ClusterDnsSchema = v.object({
  clusterDNS: v.pipe(v.array(v.pipe(v.string(), v.ip())), v.minLength(1)),
  /** Absent if the cluster does not tell it. */
  clusterDomain: v.optional(v.pipe(v.string(), v.regex(/^[\w.-]{0,253}$/))),
});
export type ClusterDns = v.InferOutput<typeof ClusterDnsSchema>;

/** What pods get if neither the cluster nor a setting gives the domain. */
export const USUAL_DOMAIN = "cluster.local";

const CLUSTER_FILE = "cluster.json";
const OWN_FILE = "settings.yaml";

/** What was learnt from the cluster. Each join replaces it. */
export function clusterFile(rootDir: string): string {
  return join(rootDir, CLUSTER_FILE);
}

/** For an agent that is run with a state folder of its own. The service's settings are in its config file. */
export function ownSettingsFile(rootDir: string): string | undefined {
  return rootDir === DEFAULT_ROOT ? undefined : join(rootDir, OWN_FILE);
}

/** One that is damaged counts as none, which is a problem as soon as a pod needs it. */
async function readClusterFile(disk: Disk, path: string): Promise<ConfigText[]> {
  try {
    const dns = v.parse(ClusterDnsSchema, parseJson((await disk.read(path, 4096)).toString()));
    return [{ path, bytes: Buffer.from(JSON.stringify(dns)) }];
  } catch {
    return [];
  }
}

export async function readStoredSettings(disk: Disk, rootDir: string): Promise<ConfigText[]> {
  // A state folder that cannot be used has an error of its own, later.
  const names = await disk.list(rootDir).catch((): string[] => []);
  const path = names.includes(OWN_FILE) && ownSettingsFile(rootDir);
  return [
    ...(names.includes(CLUSTER_FILE) ? await readClusterFile(disk, clusterFile(rootDir)) : []),
    ...(path ? [{ path, bytes: await readConfigFile(disk, "--root-dir", path) }] : []),
  ];
}
