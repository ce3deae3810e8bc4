/** Finds the plugins that wait in plugins_registry. */

import { join } from "node:path";
import { onAbort, Wakeup } from "../../system/async.ts";
import type { GreetingParts } from "./plugin-greeting.ts";
import { KUBELET_FOLDER } from "./source.ts";

const REGISTRY = join(KUBELET_FOLDER, "plugins_registry");
/** A CSI driver's pod mounts these, and does not start without them. */
const FOLDERS = [REGISTRY, join(KUBELET_FOLDER, "plugins"), join(KUBELET_FOLDER, "pods")];
/** The watch misses what happens in a folder of a plugin's own. */
const POLL_MS = 60_000;

export async function makePluginFolders({ files }: GreetingParts["host"]): Promise<void> {
  for (const folder of FOLDERS) await files.makeFolder(folder);
}

export async function watchPlugins(parts: GreetingParts, signal: AbortSignal): Promise<never> {
  const { clock, host } = parts;
  const wakeup = new Wakeup();
  /** By path and identity, since a plugin that restarts makes a new socket under the same name. */
  const known = new Map<string, AbortController>();
  onAbort(signal, host.files.watch(REGISTRY, wakeup.ring));
  onAbort(signal, () => {
    for (const each of known.values()) each.abort();
  });
  for (;;) {
    const sockets = await host.pluginSockets.find(REGISTRY);
    const found = new Map(sockets.map(({ path, identity }) => [`${identity} ${path}`, path]));
    for (const [key, greeting] of known) if (!found.has(key) && known.delete(key)) greeting.abort();
    for (const [key, path] of found) {
      if (known.has(key)) continue;
      const { greetPlugin } = await import("./plugin-greeting.ts");
      const greeting = new AbortController();
      known.set(key, greeting);
      // Only being stopped makes it fail.
      greetPlugin(parts, path, greeting.signal).catch(() => {});
    }
    await wakeup.wait(clock, POLL_MS, signal);
  }
}
