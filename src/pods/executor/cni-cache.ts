import { join } from "node:path";
import type { Files } from "../host/host.ts";

/** Where libcni, flannel and Multus each keep a JSON file for a sandbox. None of them syncs it. */
const FOLDERS = ["results", "flannel", "multus", "multus/results"].map((name) => join("/var/lib/cni", name));
const MAX_BYTES = 1 << 20;

function isJson(text: string): boolean {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/**
 * A power cut can leave such a file empty or cut short, and the sandbox's network can then never be given back. With no
 * file it can. This removes only that sandbox's files, and only those that nothing can read. It says whether there were any.
 */
export async function removeDamagedCniFiles(files: Files, sandboxId: string): Promise<boolean> {
  let hasRemoved = false;
  for (const folder of FOLDERS) {
    const names = (await files.list(folder)).filter((name) => `-${name}-`.includes(`-${sandboxId}-`));
    for (const path of names.map((name) => join(folder, name))) {
      const size = await files.sizeOf(path);
      if (size === undefined || size > MAX_BYTES || isJson(await files.readTail(path, MAX_BYTES))) continue;
      await files.remove(path);
      hasRemoved = true;
    }
  }
  return hasRemoved;
}
