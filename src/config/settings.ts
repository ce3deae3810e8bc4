/** Reads the layers of the settings from the device. */
import { basename, dirname, join, resolve as resolvePath } from "node:path";
import type { Disk } from "../system/disk.ts";
import { codeOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { type Arguments, type FlagSpec, lastUse } from "./arguments.ts";
import { ConfigError, readConfigFile } from "./config-error.ts";
import type { ConfigText } from "./config-file.ts";
import { readDropIns } from "./drop-ins.ts";
import { readJoinedName } from "./joined-name.ts";
import { KUBELET_FLAGS } from "./kubelet-fields.ts";
import { OPTIONS } from "./options.ts";
import { placesOf } from "./places.ts";
import {
  emptyFlag,
  KUBELETS_RUNTIME,
  type Layers,
  type Locations,
  locate,
  resolve,
  type Settings,
  type Written,
} from "./resolve.ts";
import { readStoredSettings } from "./stored-settings.ts";

export type { Settings };

/** The flags that every command which reads settings accepts. */
export const SETTING_FLAGS: FlagSpec = Object.fromEntries([
  ["config", "value"],
  ["config-dir", "value"],
  ...[...OPTIONS.values()].flatMap(({ flag, kind }) => (flag ? [[flag, kind.placeholder ? "value" : "switch"]] : [])),
  ...Object.entries(KUBELET_FLAGS),
]);

export function configPath(args: Arguments, env: System["env"]): string {
  const named = lastUse(args, "config");
  if (named === "") throw emptyFlag("config");
  return resolvePath(named ?? placesOf(env).configFile);
}

/** Undefined if no file is named and the default one does not exist. */
export async function readConfig(args: Arguments, system: System): Promise<ConfigText | undefined> {
  const path = configPath(args, system.env);
  try {
    return { path, bytes: await readConfigFile(system.disk, "--config", path) };
  } catch (error) {
    if (!args.flags.has("config") && error instanceof ConfigError && codeOf(error.cause) === "ENOENT") return undefined;
    throw error;
  }
}

export async function readWritten(args: Arguments, system: System): Promise<Written> {
  return { args, config: await readConfig(args, system), dropIns: await readDropIns(args, system.disk) };
}

async function hasPodFolders(disk: Disk, stateFolder: string): Promise<boolean> {
  return (await disk.list(join(stateFolder, "pods")).catch(() => [])).length > 0;
}

/** At boot the socket may not be there yet. A node that has pods must wait for it, since one with no runtime fails them. */
async function hasKubeletsRuntime({ rootDir, kubeletDir }: Locations, disk: Disk): Promise<boolean> {
  const sockets = await disk.list(dirname(KUBELETS_RUNTIME)).catch((): string[] => []);
  if (sockets.includes(basename(KUBELETS_RUNTIME))) return true;
  return (await hasPodFolders(disk, rootDir)) || hasPodFolders(disk, kubeletDir);
}

export async function settingsOf(written: Written, system: System): Promise<Settings> {
  const { disk, machine } = system;
  const isKubelet = system.invokedAs === "kubelet";
  const layers: Layers = { written, stored: [], defaultRoot: placesOf(system.env).rootDir, isKubelet };
  layers.stored = await readStoredSettings(disk, locate(layers).rootDir);
  const locations = locate(layers);
  return resolve(layers, {
    hostname: machine.hostname(),
    joinedName: locations.hostnameOverride ? undefined : await readJoinedName(disk, locations),
    hasKubeletsRuntime: isKubelet && (await hasKubeletsRuntime(locations, disk)),
  });
}

export async function loadSettings(args: Arguments, system: System): Promise<Settings> {
  return settingsOf(await readWritten(args, system), system);
}
