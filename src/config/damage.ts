/** Tells a config that has lost its end, as in a power cut or on a full disk, from one that was edited. */
import { join } from "node:path";
import type { Disk } from "../system/disk.ts";
import { ConfigError } from "./config-error.ts";
import { type ConfigText, parseConfigFiles } from "./config-file.ts";
import { OPTION_GROUPS } from "./options.ts";
import type { Settings } from "./settings.ts";

const NEWLINE = 0x0a;

/** `good` is what the file held when the node was last Ready. Throws if the file has a mistake in it. */
export function damageIn(now: ConfigText, good: Buffer): ConfigError | undefined {
  const [had, has] = [parseConfigFiles([{ ...now, bytes: good }]).values, parseConfigFiles([now]).values];
  const lost = [...had].filter(([key, { value }]) => !Bun.deepEquals(value, has.get(key)?.value)).map(([key]) => key);
  if (lost.length === 0) return undefined;
  if (has.size === 0) {
    const remedy =
      "Write it again. If that is meant, leave one setting in it, or for limpet's service run: sudo limpet install";
    return new ConfigError(now.path, "it is empty of settings, or missing", remedy);
  }
  if (!good.subarray(0, now.bytes.length).equals(now.bytes)) return undefined;
  // A person may well delete the last lines. That is believed, unless pods depend on those lines.
  const mayBeMeant = now.bytes.at(-1) === NEWLINE && !lost.some((key) => Object.hasOwn(OPTION_GROUPS.Pods, key));
  const remedy = "Write it again. If the change is meant, add a comment as its last line.";
  return mayBeMeant ? undefined : new ConfigError(now.path, `it is cut short, and has lost ${lost.join(", ")}`, remedy);
}

/** A node with no runtime fails its pods. That takes a setting which says so, and not one that has gone. */
export async function refuseToDropPods(settings: Settings, disk: Disk): Promise<void> {
  const { containerRuntimeEndpoint, declinesPods, rootDir, configFile } = settings;
  if (
    containerRuntimeEndpoint ||
    declinesPods ||
    (await disk.list(join(rootDir, "checkpoint")).catch(() => [])).length === 0
  )
    return;
  throw new ConfigError(
    configFile ? `${configFile}: containerRuntimeEndpoint` : "--container-runtime-endpoint",
    `it is missing, though ${rootDir} holds pods`,
    "Set it again. To run no pods, drain the node and give --container-runtime-endpoint= with no value.",
  );
}
