import type { PodStatus } from "../spec/pod-status.ts";

/** The strategic merge patch that brings the server's copy into line, leaving other writers' conditions alone. */
export function statusPatch(held: PodStatus, wanted: PodStatus): Record<string, unknown> | undefined {
  const { conditions = [], ...fields } = wanted;
  const patch: Record<string, unknown> = {};
  const before: Record<string, unknown> = held;
  for (const [name, value] of Object.entries(fields)) {
    if (Bun.deepEquals(before[name], value)) continue;
    // These two lists would be merged, and keep an address that is gone.
    const merged = (name === "podIPs" || name === "hostIPs") && Array.isArray(value);
    patch[name] = merged ? [...value, { $patch: "replace" }] : (value ?? null);
  }
  // An API server before 1.34 drops observedGeneration, which alone is then no reason to write.
  const dropped = held.observedGeneration ? {} : { observedGeneration: undefined };
  const changed = conditions.filter(
    (condition) => !held.conditions?.some((it) => Bun.deepEquals({ ...it, ...dropped }, { ...condition, ...dropped })),
  );
  if (changed.length > 0) {
    patch.conditions = changed.map((it) => ({ ...it, reason: it.reason ?? null, message: it.message ?? null }));
  }
  return Object.keys(patch).some((name) => name !== "observedGeneration" || held.observedGeneration)
    ? patch
    : undefined;
}
