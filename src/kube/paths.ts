/** Builds an API path in which every inserted value stays one segment: path`/api/v1/nodes/${name}`. */
export function path(parts: TemplateStringsArray, ...values: string[]): string {
  const segment = (value: string): string => {
    if (value === "" || value === "." || value === "..") throw new Error(`"${value}" cannot name an API object`);
    return encodeURIComponent(value);
  };
  return String.raw({ raw: parts }, ...values.map(segment));
}

export function leasePath(nodeName: string): string {
  return LEASES + path`/${nodeName}`;
}

export const LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

export type Query = Record<string, string | undefined>;

export function withQuery(target: string, query: Query = {}): string {
  const pairs = Object.entries(query).flatMap(([key, value]) =>
    value === undefined ? [] : [`${key}=${encodeURIComponent(value)}`],
  );
  return pairs.length > 0 ? `${target}?${pairs.join("&")}` : target;
}
