import type { Feature, FeatureEntry } from "../../../src/agent/feature.ts";
import { FEATURES } from "../../../src/agent/features.ts";

/** The agent's own table, with pods started on a model. */
export function featuresWithPods(start: Feature["start"]): FeatureEntry[] {
  return FEATURES.map((entry) => (entry.name === "pods" ? { ...entry, load: async () => ({ start }) } : entry));
}
