import { InvalidValue, quote } from "./invalid.ts";
import { isDnsSubdomain } from "./names.ts";

export const RUNTIME_LABEL = "limpet/runtime";

const WORD = /^[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?$/;
const WORD_RULE = 'up to 63 letters, digits, "-", "_" and ".", with a letter or digit at each end';

/** The labels under Kubernetes's own domains that NodeRestriction lets a node set. */
const NODE_MAY_SET = [
  /^kubernetes\.io\/(hostname|os|arch)$/,
  /^beta\.kubernetes\.io\/(os|arch|instance-type)$/,
  /^(topology|failure-domain\.beta)\.kubernetes\.io\/(zone|region)$/,
  /(^|\.)(node|kubelet)\.kubernetes\.io\//,
];

function isLabelValue(value: string): boolean {
  return value === "" || WORD.test(value);
}

/** The rules that labels and taints share. */
export function checkKeyAndValue(key: string, value: string): void {
  const slash = key.indexOf("/");
  if (!WORD.test(key.slice(slash + 1)) || (slash >= 0 && !isDnsSubdomain(key.slice(0, slash)))) {
    throw new InvalidValue(`${quote(key)} is not a valid key`, `Use an optional domain and "/", then ${WORD_RULE}.`);
  }
  if (!isLabelValue(value))
    throw new InvalidValue(`${quote(value)} is not a valid value for ${key}`, `Use ${WORD_RULE}.`);
}

/** A resource that is not Kubernetes's own: one for devices, or one that an administrator has put on the Node. */
export function isExtendedResource(name: string): boolean {
  return name.includes("/") && !name.includes("kubernetes.io/") && !name.startsWith("requests.");
}

export function checkExtendedResource(name: string): void {
  if (!isExtendedResource(name))
    throw new InvalidValue(
      `${quote(name)} is not a resource name`,
      "Write it like example.com/serial, with a domain of your own.",
    );
  checkKeyAndValue(name, "");
}

/** Refuses a label that would make the API server refuse the whole Node. */
export function checkNodeLabel(key: string, value: string): void {
  checkKeyAndValue(key, value);
  if (key === RUNTIME_LABEL) throw new InvalidValue(`limpet sets the label ${key} itself`, "Remove it.");
  if (/(^|\.)(kubernetes|k8s)\.io\//.test(key) && !NODE_MAY_SET.some((allowed) => allowed.test(key))) {
    throw new InvalidValue(
      `a node may not give itself the label ${key}`,
      `Remove it, and have an administrator run: kubectl label node NAME ${key}=${value}`,
    );
  }
}
