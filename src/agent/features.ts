/** All that the agent does beyond keeping a Node alive. A feature that is not enabled is loaded only to remove what it left. */
import type { Settings } from "../config/settings.ts";
import { keepOwnLabels } from "../node/own-labels.ts";
import type { RuntimeReport } from "../node/runtime.ts";
import { Topic } from "../system/async.ts";
import type { Contribution, Core, FeatureEntry, Services } from "./feature.ts";

const hasRuntime = (settings: Settings): boolean => Boolean(settings.containerRuntimeEndpoint);

const NO_RUNTIME: RuntimeReport = { condition: { state: "ready" }, version: "none", servingPort: undefined };

// biome-ignore format: one feature a line, in the order that they start
export const FEATURES: FeatureEntry[] = [
  { name: "no-runtime", enabled: (it) => !hasRuntime(it), load: () => import("./features/no-runtime.ts") },
  { name: "pod-network", enabled: (it) => hasRuntime(it) && it.podNetwork === "device", load: () => import("./features/pod-network.ts"), trace: "network.json" },
  { name: "pods", enabled: hasRuntime, load: () => import("./features/pods.ts") },
  { name: "node-api", enabled: (it) => it.nodeApi !== "off", load: () => import("./features/node-api.ts") },
  { name: "read-only-stats", enabled: (it) => hasRuntime(it) && it.readOnlyPort !== 0, load: () => import("./features/read-only-stats.ts") },
  { name: "gateway", enabled: (it) => Boolean(it.gateway), load: () => import("./features/gateway.ts") },
  { name: "ca-bundle", enabled: (it) => Boolean(it.caConfigMap), load: () => import("./features/ca-bundle.ts") },
  { name: "upgrade-watch", enabled: (it) => Boolean(it["upgrade.from"]), load: () => import("./features/upgrade-watch.ts") },
];

/** The features that have started, as the core sees them. */
export class Features {
  /** Published when `nodeStatus` may have changed. */
  readonly statusChanged = new Topic();
  readonly services: Services = {};
  readonly #contributions: Contribution[] = [];

  /** `undefined` if no feature has anything to say. */
  readonly nodeStatus = (): RuntimeReport | undefined => {
    const parts = this.#contributions.flatMap(({ status }) => status?.report() ?? []);
    if (this.services.pods) return Object.assign({}, ...parts);
    return parts.length > 0 ? Object.assign({}, NO_RUNTIME, ...parts) : undefined;
  };

  async start(table: FeatureEntry[], core: Core): Promise<void> {
    const { settings, system, loops, problems, api, view } = core;
    const stored = await system.disk.list(settings.rootDir).catch((): string[] => []);
    for (const { enabled, load, trace } of table) {
      const step = enabled(settings) ? "start" : trace && stored.includes(trace) && "turnOff";
      const contribution = step && (await (await load())[step]?.(core, this.services));
      if (!contribution) continue;
      this.#contributions.push(contribution);
      Object.assign(this.services, contribution.services);
      contribution.status?.changed.subscribe(() => this.statusChanged.publish());
    }
    const labels = this.#contributions.flatMap((it) => it.labels ?? []);
    if (labels.length === 0) return;
    loops.start("own-labels", (signal) => keepOwnLabels(labels, { api, view, clock: system.clock, problems }, signal));
  }
}
