/** Works out the settings from their layers. It reads nothing: settings.ts gathers the layers. */
import { isIP } from "node:net";
import { join, resolve as resolvePath } from "node:path";
import { asLimpets, KUBERNETES_VERSION } from "../system/version.ts";
import { type Cidr, familyOf, gatewayOf } from "../values/cidr.ts";
import { parseNodeName } from "../values/names.ts";
import { openSslCiphers } from "../values/tls.ts";
import { type Arguments, lastUse } from "./arguments.ts";
import { at, ConfigError, checked } from "./config-error.ts";
import { asKubeletTakes, type ConfigFiles, type ConfigText, parseConfigFiles, parseValue } from "./config-file.ts";
import { podRanges } from "./kinds.ts";
import { KUBELET_FLAGS, whyNotHonoured } from "./kubelet-fields.ts";
import { EVICTION, KUBELETS_ROOT, OPTIONS, type Option, usesOf, type Values } from "./options.ts";
import { clusterFile, USUAL_DOMAIN } from "./stored-settings.ts";

const MAX_WARNINGS = 32;
/** Clusters and carriers use 10/8, 100.64/10 and 192.168/16, and Docker the rest of 172.16/12. */
const USUAL_POD_RANGE: Cidr = { family: 4, address: "172.16.213.0", prefix: 24 };
export const KUBELETS_RUNTIME = "/run/containerd/containerd.sock";

/** What an operator has written. Flags beat the drop-ins, which beat the config file. */
export interface Written {
  args: Arguments;
  config: ConfigText | undefined;
  dropIns: ConfigText[];
}

export interface Layers {
  written: Written;
  /** What `join` has put in the state folder. All that is written beats it. */
  stored: ConfigText[];
  defaultRoot: string;
  /** limpet runs under the name `kubelet`. */
  isKubelet: boolean;
}

/** What the device adds where no layer has a value. */
export interface DeviceDefaults {
  hostname: string;
  /** The name under which the device has joined. */
  joinedName: string | undefined;
  hasKubeletsRuntime: boolean;
}

/** The options' values, with every default worked out. */
export interface Settings extends Values {
  podCIDR: Cidr[];
  kubeconfig: string;
  certDir: string;
  kubeletVersion: string;
  nodeLeaseDurationSeconds: number;
  nodeStatusReportFrequency: number;
  nodeStatusMaxImages: number;
  /** Where the kubelet would look for its files: ROOT, or its own folder when limpet has taken its place. */
  kubeletDir: string;
  /** `join` found the cluster's DNS but not its domain, and no setting gives that. */
  isDomainAssumed: boolean;
  /** The runtime's endpoint is set to nothing, which says more than leaving it out. */
  declinesPods: boolean;
  nodeName: string;
  heartbeatMs: number;
  configFile: string | undefined;
  /** The folder of drop-ins. */
  configFolder: string | undefined;
  /** Of the config file and the drop-ins, as they were read. */
  configChecksum: number;
  /** Whether the node API has a port, and whether it is served at all, if only through the gateway. */
  nodeApi: "off" | "gateway-only" | "port";
  /** The keys that a flag or the file set. */
  given: ReadonlySet<string>;
  /** The kubelet's flags and fields that were accepted and have no effect. */
  ignored: string[];
  /** A sentence for each of those that asks for something which limpet does not do. */
  notHonoured: string[];
}

/**
 * An empty flag is usually a script's unset variable. It is refused: its default might be the device's real state
 * folder, or every address.
 */
export function emptyFlag(flag: string): ConfigError {
  return new ConfigError(`--${flag}`, "it is empty", "Give a value, or leave the flag out for the default.");
}

/** Whether "none" is a value of this setting, as in a drop-in that takes back an earlier flag. */
function mayBeEmpty({ flag, kind, fallback }: Option<unknown>): boolean {
  if (flag === "kubeconfig" || flag === "cert-dir") return false;
  if (flag === "resolv-conf" || flag === "cgroup-driver") return true;
  return kind.fromFlags !== undefined || fallback === undefined || fallback === "";
}

/** With no runtime it has to be asked for. */
function nodeApiOf(values: Values, given: ReadonlyMap<string, unknown>): Settings["nodeApi"] {
  if (!values.enableServer) return "off";
  if (values.containerRuntimeEndpoint || given.get("enableServer")) return "port";
  return values.gateway ? "gateway-only" : "off";
}

export function checksumOf({ config, dropIns }: Written): number {
  return Bun.hash.crc32(Buffer.concat([config ?? [], dropIns].flat().map(({ bytes }) => bytes)));
}

function checkTogether(
  values: Values,
  given: ReadonlyMap<string, unknown>,
  where: (key: keyof Values) => string,
): void {
  const families = values.nodeIP.map((ip) => isIP(ip));
  if (new Set(families).size < families.length) {
    throw new ConfigError(where("nodeIP"), "it has two addresses of one family", "Give one, or one IPv4 and one IPv6.");
  }
  if (values.readOnlyPort !== 0 && values.readOnlyPort === values.healthzPort) {
    throw new ConfigError(where("readOnlyPort"), "it is the healthz port too", "Give each a port of its own.");
  }
  const serves = nodeApiOf(values, given) === "port";
  if (serves && [values.healthzPort, values.readOnlyPort].includes(values.port)) {
    throw new ConfigError(where("port"), "it is a health port too", "Give each a port of its own.");
  }
  if (values.gateway && values.cloudProvider) {
    throw new ConfigError(where("gateway"), "a cloud controller would replace its address", "Leave out cloudProvider.");
  }
  if (Boolean(values.tlsCertFile) !== Boolean(values.tlsPrivateKeyFile)) {
    const half = values.tlsCertFile ? "tlsCertFile" : "tlsPrivateKeyFile";
    throw new ConfigError(where(half), "it is half of a pair", "Set both tlsCertFile and tlsPrivateKeyFile.");
  }
  if (values.imageCredentialProviderConfig && !values.imageCredentialProviderBinDir) {
    const remedy = "Set imageCredentialProviderBinDir too.";
    throw new ConfigError(where("imageCredentialProviderConfig"), "the providers' folder is not given", remedy);
  }
  const { tlsCipherSuites: suites, tlsMinVersion } = values;
  if (suites.length > 0 && tlsMinVersion !== "VersionTLS13" && openSslCiphers(suites).length === 0) {
    const remedy = "Add TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, or set tlsMinVersion: VersionTLS13.";
    throw new ConfigError(where("tlsCipherSuites"), "limpet has none of these for TLS 1.2", remedy);
  }
  const { imageGCLowThresholdPercent: low, imageGCHighThresholdPercent: high } = values;
  if (low > high) {
    throw given.has("imageGCHighThresholdPercent")
      ? new ConfigError(
          where("imageGCHighThresholdPercent"),
          `${high} is below the low threshold of ${low}`,
          "Lower that one too.",
        )
      : new ConfigError(
          where("imageGCLowThresholdPercent"),
          `${low} is above the high threshold of ${high}`,
          "Raise that one too.",
        );
  }
}

/** What becomes of the kubelet's fields and flags that limpet has no setting for. */
function judgeOthers(
  args: Arguments,
  { others: fields, unusable }: ConfigFiles,
  values: Values,
): Pick<Settings, "ignored" | "notHonoured"> {
  const flags = Object.keys(KUBELET_FLAGS).filter((flag) => args.flags.has(flag));
  const others = [
    ...[...fields].map(([name, { file, value }]) => ({ name, where: `${file}: ${name.slice(0, 100)}`, value })),
    ...flags.map((flag) => ({ name: `--${flag}`, where: `--${flag}`, value: lastUse(args, flag) })),
  ];
  const notHonoured = others.flatMap(({ name, where, value }) => {
    const isRuntimes =
      /^(imageServiceEndpoint|--image-service-endpoint)$/.test(name) &&
      String(value).replace("unix://", "") === values.containerRuntimeEndpoint;
    const why = !isRuntimes && whyNotHonoured(where, name, value);
    return why ? [`${where} has no effect: ${why}`] : [];
  });
  if (values.podNetwork === "cni" && !Bun.deepEquals(values.podCIDR, [])) {
    const where = args.flags.has("pod-cidr") ? "--pod-cidr" : "podCIDR";
    notHonoured.push(
      `${where} has no effect: unless podNetwork is device, the CNI configuration gives pods their addresses`,
    );
  }
  if (values.podNetwork === "device" && !values.containerRuntimeEndpoint)
    notHonoured.push("podNetwork has no effect: containerRuntimeEndpoint is not set, so no pod runs");
  return { ignored: others.map(({ name }) => name), notHonoured: [...unusable, ...notHonoured].slice(0, MAX_WARNINGS) };
}

interface Merged {
  files: ConfigFiles;
  /** What a file or a flag sets. An empty value is `undefined`. */
  given: Map<string, unknown>;
  values: Values;
}

function merge({ written: { args, config, dropIns }, stored, defaultRoot, isKubelet }: Layers): Merged {
  const files = parseConfigFiles([...stored, ...(config ? [config] : []), ...dropIns]);
  const given = new Map([...files.values].map(([key, { value }]) => [key, value]));
  for (const [key, option] of OPTIONS) {
    const uses = usesOf(args, option, isKubelet);
    if (!uses) continue;
    if (uses.at(-1) === "" && !mayBeEmpty(option)) throw emptyFlag(option.flag);
    const where = `--${option.flag}`;
    const written = at(where, () => option.kind.fromFlags?.(uses) ?? uses.at(-1));
    const value = isKubelet ? asKubeletTakes(where, option, written, files.unusable) : written;
    given.set(key, parseValue(where, option, value, "."));
  }
  // Each entry is its option's own fallback, or has passed that option's schema.
  const values = Object.fromEntries(
    [...OPTIONS].map(([key, option]) => [key, given.get(key) ?? option.fallback]),
  ) as Values;
  if (!given.has("rootDir")) values.rootDir = defaultRoot;
  return { files, given, values };
}

/** Under `device`, pods always have a range, a name server that they can reach in it, and a domain. */
function podNetworkOf(
  values: Values,
  clusterDomain: string,
  rangesWhere: string,
): Pick<Settings, "podCIDR" | "clusterDNS" | "clusterDomain"> {
  const { podNetwork, clusterDNS } = values;
  if (podNetwork === "cni") return { podCIDR: [], clusterDNS, clusterDomain };
  const ranges = checked(rangesWhere, podRanges.schema, values.podCIDR);
  const podCIDR = ranges.length > 0 ? ranges : [USUAL_POD_RANGE];
  const usable = clusterDNS.filter((ip) => podCIDR.some(({ family }) => family === familyOf(ip)));
  const servers = usable.length > 0 ? usable : podCIDR.map(gatewayOf);
  return { podCIDR, clusterDNS: servers, clusterDomain: clusterDomain || USUAL_DOMAIN };
}

export type Locations = Pick<Settings, "rootDir" | "kubeletDir" | "kubeconfig" | "certDir" | "hostnameOverride">;

function locationsOf({ given, values }: Merged, isKubelet: boolean): Locations {
  const { rootDir, hostnameOverride } = values;
  // When limpet takes the kubelet's place, its key must be in the folder that `kubeadm reset` removes, or the next join
  // would reuse it.
  const kubeletDir = isKubelet && !given.has("rootDir") ? KUBELETS_ROOT : rootDir;
  return {
    rootDir,
    kubeletDir,
    hostnameOverride,
    kubeconfig: values.kubeconfig ?? join(rootDir, "kubeconfig"),
    certDir: values.certDir ?? join(kubeletDir, "pki"),
  };
}

/** Where the stored layer and the device's defaults are to be looked for. */
export function locate(layers: Layers): Locations {
  return locationsOf(merge(layers), layers.isKubelet);
}

export function resolve(layers: Layers, device: DeviceDefaults): Settings {
  const { args, config } = layers.written;
  const merged = merge(layers);
  const { files, given, values } = merged;
  const where = (key: keyof Values): string => {
    const flag = OPTIONS.get(key)?.flag ?? key;
    const file = files.values.get(key)?.file ?? config?.path;
    return args.flags.has(flag) || !file ? `--${flag}` : `${file}: ${key}`;
  };
  checkTogether(values, given, where);

  const leaseSeconds = values.nodeLeaseDurationSeconds ?? (values.metered ? 80 : 40);
  // As for the kubelet, an update frequency given alone is the report frequency too.
  const usualReportMs = given.has("nodeStatusUpdateFrequency")
    ? Math.max(1000, values.nodeStatusUpdateFrequency)
    : 1_800_000;
  // The kubelet fills in the default thresholds of its config file before it merges the drop-ins into it.
  const patchesDefaults =
    files.values.get("evictionHard")?.isFromDropIns && args.flags.has("config") && !args.flags.has("eviction-hard");
  const isDomainAssumed =
    !given.has("clusterDomain") && layers.stored.some(({ path }) => path === clusterFile(values.rootDir));
  // In a KubeletConfiguration, empty text is how Go saves a field that was never set.
  const namesRuntime =
    args.flags.has("container-runtime-endpoint") || files.values.get("containerRuntimeEndpoint")?.isKubelets === false;
  const defaultRuntime = layers.isKubelet && !namesRuntime && device.hasKubeletsRuntime ? KUBELETS_RUNTIME : undefined;
  const configFolder = lastUse(args, "config-dir");
  const containerRuntimeEndpoint = values.containerRuntimeEndpoint ?? defaultRuntime;
  return {
    ...values,
    ...judgeOthers(args, files, values),
    ...locationsOf(merged, layers.isKubelet),
    evictionHard: { ...((values.mergeDefaultEvictionSettings || patchesDefaults) && EVICTION), ...values.evictionHard },
    ...podNetworkOf(values, isDomainAssumed ? USUAL_DOMAIN : values.clusterDomain, where("podCIDR")),
    isDomainAssumed,
    containerRuntimeEndpoint,
    nodeApi: nodeApiOf({ ...values, containerRuntimeEndpoint }, given),
    declinesPods: namesRuntime && !values.containerRuntimeEndpoint,
    kubeletVersion: asLimpets(values.kubeletVersion ?? KUBERNETES_VERSION),
    nodeLeaseDurationSeconds: leaseSeconds,
    nodeStatusReportFrequency: values.nodeStatusReportFrequency ?? (values.metered ? 3_600_000 : usualReportMs),
    nodeStatusMaxImages: values.nodeStatusMaxImages ?? (values.metered ? 10 : 50),
    nodeName:
      values.hostnameOverride ??
      device.joinedName ??
      at("the host name (--hostname-override sets another)", () => parseNodeName(device.hostname)),
    heartbeatMs: leaseSeconds * 250,
    configFile: config?.path,
    configFolder: configFolder ? resolvePath(configFolder) : undefined,
    configChecksum: checksumOf(layers.written),
    given: new Set([...given].filter(([, value]) => value !== undefined).map(([key]) => key)),
  };
}
