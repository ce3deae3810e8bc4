/**
 * Every KubeletConfiguration field and kubelet flag that is not in options.ts, and what becomes of it.
 * docs/kubelet.md lists them from this table.
 */
import type { FlagSpec } from "./arguments.ts";
import { ConfigError } from "./config-error.ts";

type Test = (value: unknown) => boolean;

export interface KubeletRule {
  /** A value that is not harmless stops the agent, or is a warning. */
  treatment: "ignored" | "warned" | "refused";
  /** Fields, `--flag=` for a flag with a value, and `--flag` for a switch. */
  names: string[];
  why: string;
  /** Whether the value asks for what limpet does anyway. */
  isHarmless: Test;
}

const unset: Test = (value) =>
  value === "" || (typeof value === "object" && value !== null && Object.values(value).every(unset));
/** Matches a value, or each entry of a list, whether it is written as one or with commas. */
function only(pattern: RegExp): Test {
  return (value) =>
    unset(value) || (Array.isArray(value) ? value : String(value).split(",")).every((it) => pattern.test(String(it)));
}
const off = only(/^(false|f|no|n|off|0)$/i);
const on = only(/^(true|t|yes|y|on|1)$/i);
const none = only(/^none$/i);
const zero = only(/^0s?$/);

function rule(treatment: KubeletRule["treatment"], names: string, why: string, isHarmless: Test): KubeletRule {
  return { treatment, names: names.split(" "), why, isHarmless };
}
const refused = (names: string, why: string, harmless = unset): KubeletRule => rule("refused", names, why, harmless);
const warned = (names: string, why: string, harmless = unset): KubeletRule => rule("warned", names, why, harmless);
const ignored = (names: string, why: string): KubeletRule => rule("ignored", names, why, () => true);

// biome-ignore format: one rule a line reads as a table
export const KUBELET_RULES: KubeletRule[] = [
  refused("authentication.anonymous.enabled --anonymous-auth", "limpet has no anonymous mode", off),
  refused("authorization.mode --authorization-mode=", "limpet authorizes every request by Webhook", only(/^Webhook$/)),
  refused("cpuManagerPolicy --cpu-manager-policy= reservedSystemCPUs --reserved-cpus=", "limpet does not pin CPUs", none),
  refused("memoryManagerPolicy --memory-manager-policy=", "limpet does not pin memory", none),
  refused("topologyManagerPolicy --topology-manager-policy=", "limpet does not align resources", none),
  refused("cgroupRoot --cgroup-root=", "limpet puts pods under the root cgroup", only(/^\/$/)),
  refused("runOnce --runonce", "limpet keeps running", off),
  refused("--exit-on-lock-contention --lock-file=", "limpet locks only its own state folder", off),

  warned("staticPodURL --manifest-url=", "limpet reads static pods from files only"),
  warned("imageServiceEndpoint --image-service-endpoint=", "limpet asks the runtime's own socket for images"),
  warned("defaultPodSysctls", "a pod gets only the sysctls that it names"),
  warned("userNamespaces.idsPerPod", "a pod with a user namespace gets 65,536 ids", only(/^65536$/)),
  warned("cpuCFSQuotaPeriod --cpu-cfs-quota-period=", "limpet's period is 100ms", only(/^(0s|100ms)$/)),
  warned("cgroupsPerQOS --cgroups-per-qos", "limpet always makes a cgroup for each class and each pod", on),
  warned("enforceNodeAllocatable --enforce-node-allocatable=", "limpet limits pods, always, and nothing else", (value) => /^"?pods"?$/.test(String(value))),
  warned("qosReserved --qos-reserved=", "limpet reserves no memory for a class of pods"),
  warned("memoryReservationPolicy", "limpet does not protect a pod's memory from reclaim", none),
  warned("evictionSoft --eviction-soft=", "limpet evicts at the hard thresholds only"),
  warned("evictionMinimumReclaim --eviction-minimum-reclaim=", "limpet stops evicting once a threshold is met"),
  warned("--experimental-allocatable-ignore-eviction", "limpet takes the hard thresholds off what is allocatable", off),
  warned("localStorageCapacityIsolation --local-storage-capacity-isolation", "limpet always enforces storage limits", on),
  warned("shutdownGracePeriodByPodPriority", "limpet tells only critical pods from others. Set shutdownGracePeriod", zero),
  warned("crashLoopBackOff", "limpet's back-off grows to 5m", (value) => unset(value) || /"(5m(0s)?|300s)"/.test(JSON.stringify(value))),
  warned("tlsCurvePreferences", "limpet's key exchanges are fixed"),
  warned("--keep-terminated-pod-volumes", "limpet removes the volumes of a pod that has ended", off),
  warned("--register-schedulable", "limpet registers a schedulable Node. Set registerWithTaints", on),
  warned("--cloud-config= --azure-container-registry-config=", "limpet has no cloud provider built in"),

  ignored("syncFrequency --sync-frequency= fileCheckFrequency --file-check-frequency= configMapAndSecretChangeDetectionStrategy runtimeRequestTimeout --runtime-request-timeout= volumeStatsAggPeriod --volume-stats-agg-period= containerLogMaxWorkers containerLogMonitorInterval kernelMemcgNotification --kernel-memcg-notification", "limpet has its own timing"),
  ignored("registryPullQPS --registry-qps= registryBurst --registry-burst= eventRecordQPS --event-qps= eventBurst --event-burst= kubeAPIQPS --kube-api-qps= kubeAPIBurst --kube-api-burst= contentType --kube-api-content-type= maxOpenFiles --max-open-files=", "limpet has its own limits on traffic"),
  ignored("--maximum-dead-containers= --maximum-dead-containers-per-container= --minimum-container-ttl-duration=", "limpet removes dead containers by its own rule"),
  ignored("httpCheckFrequency --http-check-frequency= staticPodURLHeader --manifest-url-header= cpuManagerPolicyOptions --cpu-manager-policy-options= cpuManagerReconcilePeriod --cpu-manager-reconcile-period= reservedMemory --reserved-memory= topologyManagerScope --topology-manager-scope= topologyManagerPolicyOptions --topology-manager-policy-options= evictionSoftGracePeriod --eviction-soft-grace-period= evictionMaxPodGracePeriod --eviction-max-pod-grace-period= systemReservedCgroup --system-reserved-cgroup= kubeReservedCgroup --kube-reserved-cgroup= memoryThrottlingFactor", "they only tune what limpet refuses or warns of"),
  ignored("featureGates --feature-gates= volumePluginDir --volume-plugin-dir= enableControllerAttachDetach --enable-controller-attach-detach --experimental-mounter-path=", "a pod that needs what limpet lacks is rejected, by the field's name"),
  ignored("kubeletCgroups --kubelet-cgroups= systemCgroups --system-cgroups= --runtime-cgroups=", "the service manager places the agent and the runtime"),
  ignored("failSwapOn --fail-swap-on failCgroupV1 --fail-cgroupv1", "limpet runs with swap, and on either version of cgroups"),
  ignored("hairpinMode --hairpin-mode= iptablesMasqueradeBit --iptables-masquerade-bit= iptablesDropBit --iptables-drop-bit= --pod-infra-container-image= --container-runtime=", "the runtime, the CNI plugin and kube-proxy decide these"),
  ignored("enableProfilingHandler enableContentionProfiling --contention-profiling enableDebugFlagsHandler enableSystemLogHandler enableSystemLogQuery showHiddenMetricsForVersion tracing", "limpet does not serve these"),
  ignored("logging.flushFrequency --log-flush-frequency= logging.vmodule --vmodule= logging.options --log-json-info-buffer-size= --log-json-split-stream --log-text-info-buffer-size= --log-text-split-stream --log-dir= --log-file= --logtostderr --alsologtostderr", "limpet writes each log line at once, to standard error"),
  ignored("--containerd= --containerd-namespace= --application-metrics-count-limit= --boot-id-file= --machine-id-file= --container-hints= --enable-load-reader --event-storage-age-limit= --event-storage-event-limit= --global-housekeeping-interval= --housekeeping-interval= --log-cadvisor-usage --storage-driver-buffer-duration= --storage-driver-db= --storage-driver-host= --storage-driver-password= --storage-driver-secure --storage-driver-table= --storage-driver-user=", "they belong to cAdvisor, which limpet does not have"),
];

/** By field, or by `--flag`. */
const RULE_OF = new Map(KUBELET_RULES.flatMap((it) => it.names.map((name) => [name.replace(/=$/, ""), it] as const)));

export const KUBELET_FLAGS: FlagSpec = Object.fromEntries(
  KUBELET_RULES.flatMap(({ names }) => names.filter((name) => name.startsWith("--"))).map((name) =>
    name.endsWith("=") ? [name.slice(2, -1), "value"] : [name.slice(2), "switch"],
  ),
);

export function hasKubeletFieldsUnder(key: string): boolean {
  return [...RULE_OF.keys()].some((field) => field.startsWith(`${key}.`));
}

/**
 * Judges a field or `--flag` that limpet has no setting for. Gives why it deserves a warning, if it does, and throws if
 * it would be unsafe to ignore. `where` names it for the error.
 */
export function whyNotHonoured(where: string, name: string, value: unknown): string | undefined {
  const found = RULE_OF.get(name);
  if (!found) return unset(value) ? undefined : "limpet does not know this field";
  if (found.isHarmless(value)) return undefined;
  if (found.treatment === "warned") return found.why;
  throw new ConfigError(where, `it cannot be honoured: ${found.why}`, "Remove it.");
}
