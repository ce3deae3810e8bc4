/** Node selectors, affinity and tolerations. */
import type { Taint } from "../../values/taints.ts";
import { own } from "./fields.ts";
import type { NodeSelector, Pod, Requirement } from "./pod.ts";

function meets({ key, operator, values = [] }: Requirement, labels: Record<string, string>): boolean {
  const value = own(labels, key);
  const listed = value !== undefined && values.includes(value);
  const integer = (text = ""): number => (/^[+-]?\d+$/.test(text) ? Number(text) : Number.NaN);
  switch (operator) {
    case "In":
      return listed;
    case "NotIn":
      return !listed;
    case "Exists":
      return value !== undefined;
    case "DoesNotExist":
      return value === undefined;
    case "Gt":
      return integer(value) > integer(values[0]);
    case "Lt":
      return integer(value) < integer(values[0]);
    default:
      return false;
  }
}

export function matchesNode({ spec }: Pod, nodeName: string, labels: Record<string, string>): boolean {
  if (Object.entries(spec.nodeSelector ?? {}).some(([key, value]) => own(labels, key) !== value)) return false;
  return matchesTerms(spec.affinity?.nodeAffinity?.requiredDuringSchedulingIgnoredDuringExecution, nodeName, labels);
}

export function matchesTerms(
  selector: NodeSelector | undefined,
  nodeName: string,
  labels: Record<string, string>,
): boolean {
  return (
    selector?.nodeSelectorTerms.some(
      ({ matchExpressions = [], matchFields = [] }) =>
        matchExpressions.length + matchFields.length > 0 &&
        matchExpressions.every((each) => meets(each, labels)) &&
        matchFields.every((each) => meets(each, { "metadata.name": nodeName })),
    ) ?? true
  );
}

/** `Gt` tolerates a taint whose value is the greater. */
function matchesValue(operator: string | undefined, tolerated: string, tainted: string): boolean {
  if (operator !== "Gt" && operator !== "Lt") return operator === "Exists" || tolerated === tainted;
  if (![tolerated, tainted].every((text) => /^(0|-?[1-9]\d{0,18})$/.test(text))) return false;
  return operator === "Gt" ? BigInt(tainted) > BigInt(tolerated) : BigInt(tainted) < BigInt(tolerated);
}

export function tolerationOf({ spec }: Pod, taint: Taint): { tolerationSeconds?: number | undefined } | undefined {
  return spec.tolerations?.find(
    ({ key, operator, value = "", effect }) =>
      (!effect || effect === taint.effect) &&
      (!key || key === taint.key) &&
      matchesValue(operator, value, taint.value ?? ""),
  );
}

/** How long the pod outlasts the taint that a silent Node gets. The control plane goes by the first that matches. */
export function outageToleranceSeconds(pod: Pod): number | null {
  const toleration = tolerationOf(pod, { key: "node.kubernetes.io/unreachable", effect: "NoExecute" });
  if (!toleration) return 0;
  return toleration.tolerationSeconds === undefined ? null : Math.max(0, toleration.tolerationSeconds);
}
