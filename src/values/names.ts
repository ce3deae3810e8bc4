import { InvalidValue, quote } from "./invalid.ts";

export const NODE_USER_PREFIX = "system:node:";
export const NODES_GROUP = "system:nodes";

export function isDnsSubdomain(text: string): boolean {
  return text.length <= 253 && text.split(".").every((part) => /^[a-z0-9]([-a-z0-9]*[a-z0-9])?$/.test(part));
}

/** Trims and lowers the name, once, for the Node, its Lease and its certificate alike. */
export function parseNodeName(text: string): string {
  const name = text.trim().toLowerCase();
  if (isDnsSubdomain(name)) return name;
  throw new InvalidValue(
    `${quote(text)} is not a node name`,
    `Use up to 253 letters, digits, "-" and ".", with a letter or digit at each end.`,
  );
}

export interface NamespacedName {
  namespace: string;
  name: string;
}

export function parseNamespacedName(text: string): NamespacedName {
  const [namespace = "", name = "", ...rest] = text.trim().split("/");
  if (rest.length === 0 && isDnsSubdomain(namespace) && isDnsSubdomain(name)) return { namespace, name };
  throw new InvalidValue(`${quote(text)} is not NAMESPACE/NAME`, "Write one like kube-system/limpet-ca.");
}
