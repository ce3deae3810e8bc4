/** Every setting, once: its key in the file, its flag, its kind, its default and its line in `--help`. */
import { LONGEST_MS } from "../values/duration.ts";
import { parseNamespacedName, parseNodeName } from "../values/names.ts";
import { parseService } from "../values/service.ts";
import type { Thresholds } from "../values/threshold.ts";
import type { Arguments } from "./arguments.ts";
import * as kinds from "./kinds.ts";
import { integer, oneOf, Text, textAs } from "./scalars.ts";

export interface Option<T> {
  /** Empty for a setting that only the file can hold. */
  flag: string;
  kind: kinds.Kind<T>;
  fallback: T;
  help: string;
}

/** The uses of a setting's flag that count, if there are any. */
export function usesOf(
  { flags }: Arguments,
  { flag, kind }: Option<unknown>,
  isKubelet: boolean,
): string[] | undefined {
  const uses = flags.get(flag)?.filter((use) => use !== "" || !(isKubelet && kind.ignoresEmpty));
  return uses?.length ? uses : undefined;
}

function option<T>(flag: string, kind: kinds.Kind<T>, fallback: NoInfer<T>, help: string): Option<T> {
  return { flag, kind, fallback, help };
}

/** A setting with no default, or one that settings.ts derives from others. */
function optional<T>(flag: string, kind: kinds.Kind<T>, help: string): Option<T | undefined> {
  return { flag, kind, fallback: undefined, help };
}

function fileOnly<T>(kind: kinds.Kind<T>, help: string): Option<T | undefined> {
  return optional("", kind, help);
}

const { addresses, bindAddress, bytes, duration, filePath, period, reserved, single, toggle } = kinds;
const count = (min: number, max: number): kinds.Kind<number> => single("N", integer(min, max));
const port = single("PORT", integer(0, 65535));
const SECOND = 1000;
const HOUR = 3_600_000;
const NOTHING: kinds.Reserved = { milliCpu: 0, memoryBytes: 0, storageBytes: 0, pids: 0 };
export const DEFAULT_ROOT = "/var/lib/limpet";
export const KUBELETS_ROOT = "/var/lib/kubelet";
export const EVICTION: Thresholds = {
  // The kubelet's 100 MiB is half of a small device. With only a tenth left, one thrashes too hard to evict anything.
  "memory.available": { kind: "share", share: 0.2, atMost: 100 << 20 },
  "nodefs.available": { kind: "share", share: 0.1 },
  "nodefs.inodesFree": { kind: "share", share: 0.05 },
  "imagefs.available": { kind: "share", share: 0.15 },
  "imagefs.inodesFree": { kind: "share", share: 0.05 },
};

// biome-ignore format: one setting a line reads as a table
export const OPTION_GROUPS = {
  Identity: {
    kubeconfig: optional("kubeconfig", filePath, "The node's kubeconfig (ROOT/kubeconfig)"),
    bootstrapKubeconfig: optional("bootstrap-kubeconfig", filePath, "Gets a certificate when there is no usable one"),
    apiServers: option("api-servers", kinds.servers, [], "Up to 16 further endpoints of the cluster"),
    caConfigMap: optional("ca-config-map", single("NAMESPACE/NAME", textAs(parseNamespacedName)), "A ConfigMap whose ca.crt has the CAs to trust"),
    rootDir: option("root-dir", filePath, DEFAULT_ROOT, "ROOT, the state folder (/var/lib/limpet)"),
    certDir: optional("cert-dir", filePath, "Where certificates are kept (ROOT/pki)"),
    rotateCertificates: option("rotate-certificates", toggle, true, "Renew the client certificate by CSR (on)"),
    execTimeout: option("exec-timeout", duration(SECOND / 10, HOUR), 20 * SECOND, "Limit on a credential plugin's run (20s)"),
    setClock: option("set-clock", toggle, false, "Set an unsynchronised clock to the API server's time (off)"),
  },
  Node: {
    hostnameOverride: optional("hostname-override", single("NAME", textAs(parseNodeName)), "The Node's name (the credential's, else the host name)"),
    nodeIP: option("node-ip", kinds.nodeAddresses, [], "The Node's address (that of the route to the API server)"),
    nodeLabels: option("node-labels", kinds.labels, {}, "Labels for the Node"),
    registerWithTaints: option("register-with-taints", kinds.taints, [], "Taints to register with"),
    registerNode: option("register-node", toggle, true, "Create the Node if it does not exist (on)"),
    reregisterNode: option("reregister-node", toggle, true, "Create the Node again if it is deleted (on)"),
    providerID: optional("provider-id", single("ID", Text), "The Node's spec.providerID"),
    cloudProvider: optional("cloud-provider", single("external", oneOf("external")), "With external, a cloud controller sets the Node's addresses"),
    kubeletVersion: optional("kubelet-version", kinds.version, "The Kubernetes version that the Node reports (the server's)"),
    systemReserved: option("system-reserved", reserved, NOTHING, "Kept from pods, for the system"),
    kubeReserved: option("kube-reserved", reserved, NOTHING, "Kept from pods, for limpet and the runtime"),
    evictionHard: option("eviction-hard", kinds.thresholds, EVICTION, "Replace the default thresholds (20% of memory up to 100Mi, 10% of disk, 15% for images, 5% of inodes)"),
    mergeDefaultEvictionSettings: option("merge-default-eviction-settings", toggle, false, "Keep the defaults that --eviction-hard leaves out (off)"),
    evictionPressureTransitionPeriod: option("eviction-pressure-transition-period", period(), 300 * SECOND, "How long pressure outlasts its cause (5m)"),
    protectKernelDefaults: option("protect-kernel-defaults", toggle, false, "Warn of kernel tunables that are not Kubernetes's (off)"),
    oomScoreAdj: optional("oom-score-adj", count(-1000, 1000), "How soon the kernel kills the agent for memory (-999)"),
  },
  Heartbeat: {
    metered: option("metered", toggle, false, "A 20 s heartbeat and the least traffic that is safe"),
    nodeLeaseDurationSeconds: optional("node-lease-duration-seconds", count(1, 2 ** 31 - 1), "The Lease's duration, which is four heartbeats (40; metered 80)"),
    nodeStatusUpdateFrequency: option("node-status-update-frequency", period(SECOND / 10), 10 * SECOND, "How often status is worked out (10s)"),
    nodeStatusReportFrequency: optional("node-status-report-frequency", period(SECOND), "How often unchanged status is sent (30m, or the update frequency if you set that; metered 1h)"),
    nodeStatusMaxImages: optional("node-status-max-images", count(-1, 2 ** 31 - 1), "How many images the Node lists; -1 is all (50; metered 10)"),
  },
  "Health and logs": {
    healthzBindAddress: option("healthz-bind-address", bindAddress, "127.0.0.1", "Address of the health routes (127.0.0.1)"),
    healthzPort: option("healthz-port", port, 10248, "Port of the health routes; 0 is off (10248)"),
    readOnlyPort: option("read-only-port", port, 0, "A second health port, at --address (off)"),
    address: option("address", bindAddress, "0.0.0.0", "Address for --port and --read-only-port (all)"),
    "logging.format": option("logging-format", single("text|json", oneOf("text", "json")), "text", "Format of log lines (text)"),
    "logging.verbosity": option("v", count(0, 2 ** 31 - 1), 0, "4 or more adds debug lines (0)"),
  },
  Pods: {
    containerRuntimeEndpoint: optional("container-runtime-endpoint", kinds.unixSocket, "The CRI socket (none: no pods)"),
    staticPodPath: optional("pod-manifest-path", filePath, "Folder or file of static pods"),
    maxPods: option("max-pods", count(0, 2 ** 31 - 1), 110, "The most pods that may run (110)"),
    podsPerCore: option("pods-per-core", count(0, 2 ** 31 - 1), 0, "The most pods for each CPU (no limit)"),
    podPidsLimit: option("pod-max-pids", kinds.pidLimit, -1, "The most processes in a pod (no limit)"),
    cpuCFSQuota: option("cpu-cfs-quota", toggle, true, "Enforce CPU limits (on)"),
    singleProcessOOMKill: option("single-process-oom-kill", toggle, false, "Out of memory, kill one process and not its container (off)"),
    seccompDefault: option("seccomp-default", toggle, false, "Use RuntimeDefault where a pod names no profile (off)"),
    allowedUnsafeSysctls: option("allowed-unsafe-sysctls", kinds.sysctls, [], "Further sysctls that pods may set, such as net.core.*"),
    makeIPTablesUtilChains: option("make-iptables-util-chains", toggle, true, "Make the chain that tells pods which iptables to use (on)"),
    checkpointSecrets: option("checkpoint-secrets", toggle, false, "Store pods' Secrets and tokens, for offline reboots (off)"),
    devices: fileOnly(kinds.devices, "Device files to offer to pods: a list of globs for each resource"),
    shutdownGracePeriod: option("shutdown-grace-period", duration(0, LONGEST_MS), 30 * SECOND, "How long pods have to stop at a poweroff; 0 is off (30s)"),
    shutdownGracePeriodCriticalPods: optional("shutdown-grace-period-critical-pods", duration(0, LONGEST_MS), "Critical pods' part of the grace period (10s; at most a third)"),
    nodeWaitTimeout: option("node-wait-timeout", duration(SECOND / 10, 24 * HOUR), 60 * SECOND, "When to report that pods wait for the Node (1m)"),
    podNetwork: option("pod-network", single("cni|device", oneOf("cni", "device")), "cni", "With device, limpet gives pods their network, Services and DNS (cni)"),
    podCIDR: option("pod-cidr", kinds.unparsedPodRanges, [], "The pods' range under device, or one of each IP family (172.16.213.0/24)"),
    cniConfDir: optional("cni-conf-dir", filePath, "Where device puts its CNI config (the runtime's folder, else /etc/cni/net.d)"),
    clusterDNS: option("cluster-dns", addresses, [], "Name servers for ClusterFirst pods"),
    clusterDomain: option("cluster-domain", single("DOMAIN", Text), "", "The cluster's DNS domain"),
    resolvConf: option("resolv-conf", filePath, "/etc/resolv.conf", "The host's resolver file; empty is none (/etc/resolv.conf, or what its systemd-resolved stub uses)"),
    cgroupDriver: option("cgroup-driver", single("DRIVER", oneOf("cgroupfs", "systemd")), "cgroupfs", "cgroupfs or systemd, if the runtime does not say"),
    "memorySwap.swapBehavior": option("swap-behavior", single("BEHAVIOR", oneOf("NoSwap", "LimitedSwap")), "NoSwap", "NoSwap or LimitedSwap, for containers (NoSwap)"),
    podLogsDir: option("pod-logs-dir", filePath, "/var/log/pods", "Where containers log (/var/log/pods)"),
    containerLogMaxSize: option("container-log-max-size", bytes, 10 << 20, "Size at which a log is rotated; -1 is never (10Mi)"),
    containerLogMaxFiles: option("container-log-max-files", count(2, 2 ** 31 - 1), 5, "Log files kept for a container (5)"),
    serializeImagePulls: optional("serialize-image-pulls", toggle, "Pull one image at a time (on, unless maxParallelImagePulls is over 1)"),
    maxParallelImagePulls: optional("max-parallel-image-pulls", count(0, 2 ** 31 - 1), "The most pulls at once, if not serialized (no limit)"),
    imageCredentialProviderConfig: optional("image-credential-provider-config", filePath, "A CredentialProviderConfig, or a folder of them"),
    imageCredentialProviderBinDir: optional("image-credential-provider-bin-dir", filePath, "The folder of credential providers"),
    imageGCHighThresholdPercent: option("image-gc-high-threshold", count(0, 100), 85, "Disk use at which unused images go (85)"),
    imageGCLowThresholdPercent: option("image-gc-low-threshold", count(0, 100), 80, "Disk use at which their removal stops (80)"),
    imageMinimumGCAge: option("minimum-image-ttl-duration", period(), 120 * SECOND, "How long an image must be unused first (2m)"),
    imageMaximumGCAge: fileOnly(duration(0, LONGEST_MS), "Remove an image that has been unused this long, however empty the disk (0s: never)"),
    imagePullCredentialsVerificationPolicy: fileOnly(single("POLICY", oneOf("NeverVerify", "NeverVerifyPreloadedImages", "NeverVerifyAllowlistedImages", "AlwaysVerify")), "Which images a pod must prove its right to (NeverVerifyPreloadedImages)"),
    preloadedImagesVerificationAllowlist: fileOnly(kinds.imagePatterns, "The preloaded images that NeverVerifyAllowlistedImages lets any pod run"),
  },
  "Node API": {
    enableServer: option("enable-server", toggle, true, "Serve the node API on its port (on if there is a runtime)"),
    port: option("port", single("PORT", integer(1, 65535)), 10250, "The node API's HTTPS port, at --address (10250)"),
    gateway: optional("gateway", single("NAMESPACE/SERVICE:PORT", textAs(parseService)), "The gateway's Service, for logs and exec behind NAT"),
    enableDebuggingHandlers: option("enable-debugging-handlers", toggle, true, "Serve logs, exec, attach and port-forward (on)"),
    logsOnly: option("logs-only", toggle, false, "Serve containers' logs and nothing else (off)"),
    streamingConnectionIdleTimeout: option("streaming-connection-idle-timeout", kinds.timeLimit, 4 * HOUR, "When a silent exec, attach or port-forward ends; 0 is never (4h)"),
    tlsCertFile: optional("tls-cert-file", filePath, "The serving certificate and its chain (self-signed)"),
    tlsPrivateKeyFile: optional("tls-private-key-file", filePath, "The serving certificate's key"),
    tlsMinVersion: optional("tls-min-version", single("VERSION", oneOf("VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13")), "VersionTLS13 turns TLS 1.2 off; nothing older is served"),
    tlsCipherSuites: option("tls-cipher-suites", kinds.cipherSuites, [], "The suites for TLS 1.2, by Go's names; a self-signed certificate needs an ECDSA one"),
    serverTLSBootstrap: option("rotate-server-certificates", toggle, false, "Get and renew the serving certificate by CSR (off)"),
    "authentication.x509.clientCAFile": optional("client-ca-file", filePath, "The CA of callers' certificates (the cluster's)"),
    "authentication.webhook.enabled": option("authentication-token-webhook", toggle, true, "Accept bearer tokens, by TokenReview (on)"),
    "authentication.webhook.cacheTTL": option("authentication-token-webhook-cache-ttl", period(), 120 * SECOND, "How long a token's review is kept (2m)"),
    "authorization.webhook.cacheAuthorizedTTL": option("authorization-webhook-cache-authorized-ttl", period(), 300 * SECOND, "How long a permission is kept (5m)"),
    "authorization.webhook.cacheUnauthorizedTTL": option("authorization-webhook-cache-unauthorized-ttl", period(), 30 * SECOND, "How long a refusal is kept (30s)"),
  },
  Upgrades: {
    "upgrade.from": fileOnly(kinds.releaseUrl, "Where signed releases are"),
    "upgrade.key": fileOnly(filePath, "The file with the public key that signs them"),
  },
} as const;

type Intersection<U> = (U extends unknown ? (member: U) => void : never) extends (all: infer I) => void ? I : never;
type Table = Intersection<(typeof OPTION_GROUPS)[keyof typeof OPTION_GROUPS]>;

/** A dotted key is nested in the file. Durations are in milliseconds and sizes in bytes. */
export type Values = { -readonly [Key in keyof Table]: Table[Key] extends Option<infer T> ? T : never };

export const OPTIONS: ReadonlyMap<string, Option<unknown>> = new Map(
  Object.values(OPTION_GROUPS).flatMap((group): [string, Option<unknown>][] => Object.entries(group)),
);
