/** `/configz`: the settings in force that the kubelet has too, written as it writes them. */
import type { Reserved } from "../../config/kinds.ts";
import type { Settings } from "../../config/settings.ts";
import { formatBytesQuantity, formatMilliQuantity } from "../../values/quantity.ts";
import type { Thresholds } from "../../values/threshold.ts";

/** Only what is named here is shown, so that no setting of limpet's own can give away a secret. */
// biome-ignore format: a list of names
const PLAIN = [
  "address", "port", "readOnlyPort", "enableServer", "enableDebuggingHandlers", "healthzBindAddress", "healthzPort",
  "tlsCertFile", "tlsPrivateKeyFile", "tlsCipherSuites", "tlsMinVersion", "rotateCertificates", "serverTLSBootstrap",
  "registerNode", "providerID", "nodeLeaseDurationSeconds", "nodeStatusMaxImages", "oomScoreAdj", "protectKernelDefaults",
  "cgroupDriver", "staticPodPath", "podLogsDir", "containerLogMaxFiles", "maxPods",
  "podsPerCore", "podPidsLimit", "cpuCFSQuota", "singleProcessOOMKill", "seccompDefault", "allowedUnsafeSysctls",
  "makeIPTablesUtilChains", "clusterDNS", "clusterDomain", "resolvConf", "serializeImagePulls", "maxParallelImagePulls",
  "imageGCHighThresholdPercent", "imageGCLowThresholdPercent", "mergeDefaultEvictionSettings",
] as const satisfies (keyof Settings)[];
// biome-ignore format: a list of names
const DURATIONS = [
  "nodeStatusUpdateFrequency", "nodeStatusReportFrequency", "streamingConnectionIdleTimeout", "imageMinimumGCAge",
  "evictionPressureTransitionPeriod",
] as const satisfies (keyof Settings)[];

/** As Go prints it, like 4h0m0s. */
function goDuration(ms: number): string {
  const [hours, minutes] = [Math.floor(ms / 3_600_000), Math.floor(ms / 60_000)];
  return `${hours ? `${hours}h` : ""}${minutes ? `${minutes % 60}m` : ""}${(ms % 60_000) / 1000}s`;
}

function reservedList({ milliCpu, memoryBytes, storageBytes, pids }: Reserved): object {
  return {
    ...(milliCpu && { cpu: formatMilliQuantity(milliCpu) }),
    ...(memoryBytes && { memory: formatBytesQuantity(memoryBytes) }),
    ...(storageBytes && { "ephemeral-storage": formatBytesQuantity(storageBytes) }),
    ...(pids && { pid: String(pids) }),
  };
}

function thresholdList(thresholds: Thresholds, memoryBytes: number): object {
  const entries = Object.entries(thresholds).map(([signal, threshold]) => {
    if (threshold.kind !== "share") return [signal, formatBytesQuantity(threshold.amount)];
    const { share, atMost = Infinity } = threshold;
    return [
      signal,
      share * memoryBytes > atMost ? formatBytesQuantity(atMost) : `${Number((100 * share).toFixed(6))}%`,
    ];
  });
  return Object.fromEntries(entries);
}

export function configz(settings: Settings, memoryBytes: number): object {
  const kubeletconfig = {
    ...Object.fromEntries(PLAIN.map((key) => [key, settings[key]])),
    ...Object.fromEntries(DURATIONS.map((key) => [key, goDuration(settings[key])])),
    containerRuntimeEndpoint: `unix://${settings.containerRuntimeEndpoint}`,
    authentication: {
      x509: { clientCAFile: settings["authentication.x509.clientCAFile"] },
      webhook: {
        enabled: settings["authentication.webhook.enabled"],
        cacheTTL: goDuration(settings["authentication.webhook.cacheTTL"]),
      },
      anonymous: { enabled: false },
    },
    authorization: {
      mode: "Webhook",
      webhook: {
        cacheAuthorizedTTL: goDuration(settings["authorization.webhook.cacheAuthorizedTTL"]),
        cacheUnauthorizedTTL: goDuration(settings["authorization.webhook.cacheUnauthorizedTTL"]),
      },
    },
    containerLogMaxSize: formatBytesQuantity(settings.containerLogMaxSize),
    evictionHard: thresholdList(settings.evictionHard, memoryBytes),
    systemReserved: reservedList(settings.systemReserved),
    kubeReserved: reservedList(settings.kubeReserved),
    memorySwap: { swapBehavior: settings["memorySwap.swapBehavior"] },
  };
  return { kubeletconfig };
}
