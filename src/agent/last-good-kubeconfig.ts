/** Keeps a service on the cluster when its kubeconfig is damaged, by a copy of the one with which it was last Ready. */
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

export async function isKubeconfigDamaged(disk: Disk, path: string): Promise<boolean> {
  return (await inspect(disk, path)) === "damaged";
}

export async function storeKubeconfig(disk: Disk, settings: Settings): Promise<void> {
  const [copy, found] = [copyOf(settings), await inspect(disk, settings.kubeconfig)];
  if (copy && Buffer.isBuffer(found)) await writeDurably(disk, copy, found);
}

/** The copy's path, if it is needed and sound. With a bootstrap credential, the agent writes the file anew instead. */
export async function spareKubeconfig(disk: Disk, settings: Settings): Promise<string | undefined> {
  const copy = copyOf(settings);
  if (!copy || settings.bootstrapKubeconfig || !(await isKubeconfigDamaged(disk, settings.kubeconfig)))
    return undefined;
  return Buffer.isBuffer(await inspect(disk, copy)) ? copy : undefined;
}
