/** Tells a config that has lost its end, as in a power cut or on a full disk, from one that was edited. */
import { join } from "node:path";
import type { Disk } from "../system/disk.ts";
import { LOST_END_REMEDY, lostEnd } from "../values/lost-end.ts";
import { ConfigError } from "./config-error.ts";
import { type ConfigText, parseConfigFiles } from "./config-file.ts";
import { OPTION_GROUPS } from "./options.ts";
import type { Settings } from "./settings.ts";

const NEWLINE = 0x0a;
/** On a node with a runtime, pods may be evicted or forgotten if one of these goes. */
const KEEP_PODS = ["evictionHard", "hostnameOverride", "rootDir"];

function isWithin(field: string, section: string): boolean {
  return `${field}.`.startsWith(`${section}.`);
}

/** `good` is what the file held when the node was last Ready. Throws if the file has a mistake in it. */
export function damageIn(now: ConfigText, good: Buffer): ConfigError | undefined {
  const [had, has] = [parseConfigFiles([{ ...now, bytes: good }]).values, parseConfigFiles([now]).values];
  const changed = [...had.keys()].filter((key) => !Bun.deepEquals(had.get(key)?.value, has.get(key)?.value));
  if (changed.length === 0) return undefined;
  if (has.size === 0) {
    const remedy =
      "Write it again. If that is meant, leave one setting in it, or for limpet's service run: sudo limpet install";
    return new ConfigError(now.path, "it is empty of settings, or missing", remedy);
  }
  const fields = lostEnd(good, now.bytes);
  const lost = changed.filter((key) => fields.some((field) => isWithin(key, field) || isWithin(field, key)));
  const declinesPods = has.has("containerRuntimeEndpoint") && !has.get("containerRuntimeEndpoint")?.value;
  const isOfPods = (key: string): boolean =>
    Object.hasOwn(OPTION_GROUPS.Pods, key) || (had.has("containerRuntimeEndpoint") && KEEP_PODS.includes(key));
  // A person may well delete the last lines. That is believed, unless pods depend on those lines.
  const mayBeMeant = now.bytes.at(-1) === NEWLINE && (declinesPods || !lost.some(isOfPods));
  if (lost.length === 0 || mayBeMeant) return undefined;
  return new ConfigError(now.path, `it is cut short, and has lost ${lost.join(", ")}`, `${LOST_END_REMEDY}.`);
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
