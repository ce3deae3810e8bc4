/** Where limpet's files are when no setting says. `LIMPET_PREFIX` puts them all below one folder, as the tests need. */
import type { System } from "../system/system.ts";
import { DEFAULT_ROOT } from "./options.ts";

export const DEFAULT_CONFIG_FILE = "/etc/limpet/config.yaml";

export interface Places {
  configFile: string;
  rootDir: string;
  /** Where running agents say how they were started: one folder for root and the service, and one for any other user. */
  runFolders: string[];
}

export function placesOf(env: System["env"]): Places {
  const prefix = env.LIMPET_PREFIX ?? "";
  const folders = ["/run", env.XDG_RUNTIME_DIR ?? []].flat();
  return {
    configFile: prefix + DEFAULT_CONFIG_FILE,
    rootDir: prefix + DEFAULT_ROOT,
    runFolders: folders.map((folder) => `${prefix}${folder}/limpet`),
  };
}
