/** Wires what a fleet's later years need: a new CA, and news of upgrades. It is loaded only if either is turned on. */

import type { CertificateManager } from "../identity/certificates/manager.ts";
import type { NodeClient } from "../identity/node-client.ts";
import { keepOwnLabels, type LabelSource } from "../node/own-labels.ts";
import type { AgentParts } from "./workloads.ts";

type Parts = Pick<AgentParts, "settings" | "system" | "log" | "loops" | "problems" | "api" | "events" | "view">;

export async function startFleetLoops(
  parts: Parts,
  client: NodeClient,
  certificates: CertificateManager,
): Promise<void> {
  const { settings, system, loops } = parts;
  const sources: LabelSource[] = [];
  if (settings.caConfigMap) {
    const { CaFollower } = await import("../identity/trust/ca-follower.ts");
    const follower = new CaFollower({ ...parts, client, source: settings.caConfigMap, certificates });
    loops.start("ca-watch", (signal) => follower.watch(signal));
    loops.start("ca-bundle", (signal) => follower.run(signal));
    sources.push(follower);
  }
  if (settings["upgrade.from"]) {
    const watch = new (await import("./upgrade-watch.ts")).UpgradeWatch(parts, settings.nodeName);
    loops.start("upgrade-watch", (signal) => watch.run(signal));
    sources.push(watch);
  }
  loops.start("own-labels", (signal) => keepOwnLabels(sources, { ...parts, clock: system.clock }, signal));
}
