/** What becomes of the kubelet's fields and flags that limpet has no setting for. */
import { ConfigError } from "./config-error.ts";

/** Accepted, with no effect: kubeadm and the distributions' units pass them. */
export const IGNORED_FLAGS = [
  "pod-infra-container-image",
  "image-service-endpoint",
  "runtime-request-timeout",
  "runtime-cgroups",
  "kubelet-cgroups",
  "feature-gates",
  "volume-plugin-dir",
];
export const IGNORED_SWITCHES = ["fail-swap-on"];

const unset = (value: unknown): boolean =>
  value === "" || (typeof value === "object" && value !== null && Object.keys(value).length === 0);
const is = (pattern: RegExp, value: unknown): boolean => typeof value === "string" && pattern.test(value);
const off = (value: unknown): boolean => is(/^(false|no|off)$/i, value);
const none = (value: unknown): boolean => unset(value) || is(/^none$/i, value);

/** Fields that promise isolation or protection, or change who may call. Each has a test of its harmless values. */
const UNSAFE_TO_IGNORE: Record<string, [harmless: (value: unknown) => boolean, why: string]> = {
  "authentication.anonymous.enabled": [off, "limpet has no anonymous mode"],
  "authorization.mode": [(mode) => unset(mode) || mode === "Webhook", "limpet authorizes every request by Webhook"],
  staticPodURL: [unset, "limpet reads static pods from files only"],
  cpuManagerPolicy: [none, "limpet does not pin CPUs"],
  reservedSystemCPUs: [unset, "limpet does not pin CPUs"],
  memoryManagerPolicy: [none, "limpet does not pin memory"],
  topologyManagerPolicy: [none, "limpet does not align resources"],
  protectKernelDefaults: [off, "limpet neither checks nor sets kernel tunables"],
  seccompDefault: [off, "limpet applies only the seccomp profile that a pod names"],
  podPidsLimit: [(limit) => Number(limit) <= 0, "limpet does not limit a pod's processes"],
  tlsCipherSuites: [unset, "limpet's cipher suites are fixed"],
  tlsMinVersion: [(version) => unset(version) || is(/^VersionTLS1[012]$/, version), "limpet accepts TLS 1.2"],
  cgroupRoot: [(root) => unset(root) || root === "/", "limpet puts pods under the root cgroup"],
};

export function guardsField(key: string): boolean {
  return Object.keys(UNSAFE_TO_IGNORE).some((field) => field.startsWith(`${key}.`));
}

/** Throws for a KubeletConfiguration field that would be unsafe to ignore. */
export function checkIgnorable(file: string, key: string, value: unknown): void {
  const rule = Object.hasOwn(UNSAFE_TO_IGNORE, key) ? UNSAFE_TO_IGNORE[key] : undefined;
  if (rule && !rule[0](value)) {
    throw new ConfigError(`${file}: ${key}`, `it cannot be honoured: ${rule[1]}`, "Remove the field.");
  }
}
