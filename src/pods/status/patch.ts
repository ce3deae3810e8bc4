import { type ContainerStatus, isResizeCondition, type PodStatus } from "../spec/pod-status.ts";
import { amountOf } from "../spec/resources.ts";
import { DETAILS } from "./details.ts";

const CONTAINER_LISTS = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"] as const;

/** The API server writes quantities in its own way, which a manifest need not. */
function withAmounts(status: ContainerStatus): object {
  const amounts = (quantities: Record<string, string> = {}): object =>
    Object.fromEntries(Object.entries(quantities).map(([name, quantity]) => [name, amountOf(name, quantity)]));
  const { resources, allocatedResources } = status;
  return {
    ...status,
    resources: resources && [amounts(resources.requests), amounts(resources.limits)],
    allocatedResources: amounts(allocatedResources),
  };
}

/** An API server before 1.34 may drop the details, which alone are then no reason to write. */
function saysTheSame(held: ContainerStatus[] = [], wanted: ContainerStatus[] = [], mayDrop: boolean): boolean {
  const kept = wanted.map((status, at) => {
    const dropped = DETAILS.filter((name) => mayDrop && !held[at]?.[name]);
    return { ...status, ...Object.fromEntries(dropped.map((name) => [name, undefined])) };
  });
  return Bun.deepEquals(held.map(withAmounts), kept.map(withAmounts));
}

/** The strategic merge patch that brings the server's copy into line, leaving other writers' conditions alone. */
export function statusPatch(held: PodStatus, wanted: PodStatus): Record<string, unknown> | undefined {
  const { conditions = [], ...fields } = wanted;
  const patch: Record<string, unknown> = {};
  const before: Record<string, unknown> = held;
  for (const [name, value] of Object.entries(fields)) {
    if (Bun.deepEquals(before[name], value)) continue;
    const list = CONTAINER_LISTS.find((each) => each === name);
    if (list && saysTheSame(held[list], wanted[list], !held.observedGeneration)) continue;
    // These two lists would be merged, and keep an address that is gone.
    const merged = (name === "podIPs" || name === "hostIPs") && Array.isArray(value);
    patch[name] = merged ? [...value, { $patch: "replace" }] : (value ?? null);
  }
  // An API server before 1.34 drops observedGeneration, which alone is then no reason to write.
  const dropped = held.observedGeneration ? {} : { observedGeneration: undefined };
  const changed = conditions.filter(
    (condition) => !held.conditions?.some((it) => Bun.deepEquals({ ...it, ...dropped }, { ...condition, ...dropped })),
  );
  const over = (held.conditions ?? []).filter(
    (it) => isResizeCondition(it) && !conditions.some(({ type }) => type === it.type),
  );
  if (changed.length + over.length > 0) {
    patch.conditions = [
      ...changed.map((it) => ({ ...it, reason: it.reason ?? null, message: it.message ?? null })),
      ...over.map(({ type }) => ({ type, $patch: "delete" })),
    ];
  }
  return Object.keys(patch).some((name) => name !== "observedGeneration" || held.observedGeneration)
    ? patch
    : undefined;
}
