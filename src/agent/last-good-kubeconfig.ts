/** Keeps a service on the cluster through a bad change of its kubeconfig, by a copy of the one with which it was last Ready. */
import { dirname, join } from "node:path";
import { parseKubeconfig } from "../config/kubeconfig.ts";
import type { Settings } from "../config/settings.ts";
import type { Disk } from "../system/disk.ts";
import { writeDurably } from "../system/durable.ts";
import { MAX_FILE_BYTES } from "../values/yaml.ts";

/** A file that is missing is not damaged: to remove it is how an operator takes an identity away. */
async function inspect(disk: Disk, path: string): Promise<Buffer | "missing" | "damaged"> {
  const bytes = await disk.read(path, MAX_FILE_BYTES).catch(() => undefined);
  if (!bytes) return "missing";
  try {
    parseKubeconfig(path, bytes);
    return bytes;
  } catch {
    return "damaged";
  }
}

/** The copy lies beside the original, so that relative paths hold and a secret in it reaches no other folder. */
function copyOf({ kubeconfig, rootDir }: Settings): string | undefined {
  return dirname(kubeconfig) === rootDir ? join(rootDir, "last-good-kubeconfig") : undefined;
}

export async function storeKubeconfig(disk: Disk, settings: Settings): Promise<void> {
  const [copy, found] = [copyOf(settings), await inspect(disk, settings.kubeconfig)];
  if (copy && Buffer.isBuffer(found)) await writeDurably(disk, copy, found);
}

/** The last good copy of a kubeconfig that has changed since. */
export interface SpareKubeconfig {
  path: string;
  /** The kubeconfig cannot be parsed. */
  isNeeded: boolean;
  /** Whether the kubeconfig has been changed again, and is not damaged. */
  isOutdated(): Promise<boolean>;
}

/** With a bootstrap credential there is none, since the agent writes the kubeconfig anew. */
export async function spareKubeconfig(disk: Disk, settings: Settings): Promise<SpareKubeconfig | undefined> {
  const path = copyOf(settings);
  if (!path || settings.bootstrapKubeconfig) return undefined;
  const [good, present] = [await inspect(disk, path), await inspect(disk, settings.kubeconfig)];
  if (!Buffer.isBuffer(good) || present === "missing" || Bun.deepEquals(good, present)) return undefined;
  const isOutdated = async (): Promise<boolean> => {
    const now = await inspect(disk, settings.kubeconfig);
    return now !== "damaged" && !Bun.deepEquals(now, present);
  };
  return { path, isNeeded: present === "damaged", isOutdated };
}
