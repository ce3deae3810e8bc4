import { isIP } from "node:net";
import { basename, dirname, join, resolve } from "node:path";
import type { Disk } from "../system/disk.ts";
import { codeOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { asLimpets, KUBERNETES_VERSION } from "../system/version.ts";
import { parseNodeName } from "../values/names.ts";
import { openSslCiphers } from "../values/tls.ts";
import { type Arguments, type FlagSpec, lastUse } from "./arguments.ts";
import { at, ConfigError, readConfigFile } from "./config-error.ts";
import { type ConfigFiles, type ConfigText, parseConfigFiles, parseValue } from "./config-file.ts";
import { readDropIns } from "./drop-ins.ts";
import { KUBELET_FLAGS, whyNotHonoured } from "./kubelet-fields.ts";
import { EVICTION, KUBELETS_ROOT, OPTIONS, type Option, type Values } from "./options.ts";
import { clusterFile, readStoredSettings, USUAL_DOMAIN } from "./stored-settings.ts";

export const DEFAULT_CONFIG_FILE = "/etc/limpet/config.yaml";
const MAX_WARNINGS = 32;
export const KUBELETS_RUNTIME = "/run/containerd/containerd.sock";

/** The options' values, with every default worked out. */
export interface Settings extends Values {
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
  nodeName: string;
  heartbeatMs: number;
  configFile: string | undefined;
  /** The keys that a flag or the file set. */
  given: ReadonlySet<string>;
  /** The kubelet's flags and fields that were accepted and have no effect. */
  ignored: string[];
  /** A sentence for each of those that asks for something which limpet does not do. */
  notHonoured: string[];
}

/** The flags that every command which reads settings accepts. */
export const SETTING_FLAGS: FlagSpec = Object.fromEntries([
  ["config", "value"],
  ["config-dir", "value"],
  ...[...OPTIONS.values()].flatMap(({ flag, kind }) => (flag ? [[flag, kind.placeholder ? "value" : "switch"]] : [])),
  ...Object.entries(KUBELET_FLAGS),
]);

/**
 * An empty flag is usually a script's unset variable. It is refused: its default might be the device's real state
 * folder, or every address.
 */
function emptyFlag(flag: string): ConfigError {
  return new ConfigError(`--${flag}`, "it is empty", "Give a value, or leave the flag out for the default.");
}

/** Whether "none" is a value of this setting, as in a drop-in that takes back an earlier flag. */
function mayBeEmpty({ flag, kind, fallback }: Option<unknown>): boolean {
  if (flag === "kubeconfig" || flag === "cert-dir") return false;
  return flag === "resolv-conf" || kind.fromFlags !== undefined || fallback === undefined || fallback === "";
}

export function configPath(args: Arguments): string {
  const named = lastUse(args, "config");
  if (named === "") throw emptyFlag("config");
  return resolve(named ?? DEFAULT_CONFIG_FILE);
}

/** Undefined if no file is named and the default one does not exist. */
export async function readConfig(args: Arguments, system: System): Promise<ConfigText | undefined> {
  const path = configPath(args);
  try {
    return { path, bytes: await readConfigFile(system.disk, "--config", path) };
  } catch (error) {
    if (!args.flags.has("config") && error instanceof ConfigError && codeOf(error.cause) === "ENOENT") return undefined;
    throw error;
  }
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
  const serves = values.containerRuntimeEndpoint !== undefined && values.enableServer;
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

export async function loadSettings(args: Arguments, system: System): Promise<Settings> {
  return settingsWith(args, system, await readConfig(args, system));
}

/** At boot the socket may not be there yet. A node that has pods must wait for it, since one with no runtime fails them. */
async function hasKubeletsRuntime({ rootDir, kubeletDir }: Settings, disk: Disk): Promise<boolean> {
  const list = (folder: string): Promise<string[]> => disk.list(folder).catch(() => []);
  if ((await list(dirname(KUBELETS_RUNTIME))).includes(basename(KUBELETS_RUNTIME))) return true;
  return [...(await list(join(rootDir, "pods"))), ...(await list(join(kubeletDir, "pods")))].length > 0;
}

/** The settings, if the config file had that text. */
export async function settingsWith(args: Arguments, system: System, text: ConfigText | undefined): Promise<Settings> {
  const { disk } = system;
  const texts = [...(text ? [text] : []), ...(await readDropIns(args, disk))];
  let settings = settingsOf(args, system, texts);
  const stored = await readStoredSettings(disk, settings.rootDir);
  if (stored.length > 0) settings = settingsOf(args, system, [...stored, ...texts]);
  if (stored.some(({ path }) => path === clusterFile(settings.rootDir)) && !settings.given.has("clusterDomain"))
    settings = { ...settings, clusterDomain: USUAL_DOMAIN, isDomainAssumed: true };
  const mayDefault = system.invokedAs === "kubelet" && !args.flags.has("container-runtime-endpoint");
  if (mayDefault && !settings.containerRuntimeEndpoint && (await hasKubeletsRuntime(settings, disk)))
    settings.containerRuntimeEndpoint = KUBELETS_RUNTIME;
  return { ...settings, configFile: text?.path };
}

/** The settings that the flags and that one file give. */
export function settingsFrom(args: Arguments, system: System, text: ConfigText): Settings {
  return { ...settingsOf(args, system, [text]), configFile: text.path };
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
  return { ignored: others.map(({ name }) => name), notHonoured: [...unusable, ...notHonoured].slice(0, MAX_WARNINGS) };
}

/** Flags beat the files, and the files beat defaults. */
function settingsOf(args: Arguments, system: System, texts: ConfigText[]): Settings {
  const files = parseConfigFiles(texts);
  const given = new Map([...files.values].map(([key, { value }]) => [key, value]));
  for (const [key, option] of OPTIONS) {
    const uses = args.flags.get(option.flag);
    if (!uses) continue;
    if (uses.at(-1) === "" && !mayBeEmpty(option)) throw emptyFlag(option.flag);
    const where = `--${option.flag}`;
    const value = at(where, () => option.kind.fromFlags?.(uses) ?? uses.at(-1));
    given.set(key, parseValue(where, option, value, "."));
  }
  // Each entry is its option's own fallback, or has passed that option's schema.
  const values = Object.fromEntries(
    [...OPTIONS].map(([key, option]) => [key, given.get(key) ?? option.fallback]),
  ) as Values;
  checkTogether(values, given, (key) => {
    const flag = OPTIONS.get(key)?.flag ?? key;
    const file = files.values.get(key)?.file ?? texts.at(-1)?.path;
    return args.flags.has(flag) || !file ? `--${flag}` : `${file}: ${key}`;
  });

  const leaseSeconds = values.nodeLeaseDurationSeconds ?? (values.metered ? 80 : 40);
  // As for the kubelet, an update frequency given alone is the report frequency too.
  const usualReportMs = given.has("nodeStatusUpdateFrequency") ? values.nodeStatusUpdateFrequency : 1_800_000;
  // When limpet takes the kubelet's place, its key must be in the folder that `kubeadm reset` removes, or the next join
  // would reuse it.
  const kubeletDir = system.invokedAs === "kubelet" && !given.has("rootDir") ? KUBELETS_ROOT : values.rootDir;
  // The kubelet fills in the default thresholds of its config file before it merges the drop-ins into it.
  const patchesDefaults =
    files.values.get("evictionHard")?.isFromDropIns && args.flags.has("config") && !args.flags.has("eviction-hard");
  return {
    ...values,
    ...judgeOthers(args, files, values),
    evictionHard: { ...((values.mergeDefaultEvictionSettings || patchesDefaults) && EVICTION), ...values.evictionHard },
    kubeconfig: values.kubeconfig ?? join(values.rootDir, "kubeconfig"),
    certDir: values.certDir ?? join(kubeletDir, "pki"),
    kubeletDir,
    isDomainAssumed: false,
    kubeletVersion: asLimpets(values.kubeletVersion ?? KUBERNETES_VERSION),
    nodeLeaseDurationSeconds: leaseSeconds,
    nodeStatusReportFrequency: values.nodeStatusReportFrequency ?? (values.metered ? 3_600_000 : usualReportMs),
    nodeStatusMaxImages: values.nodeStatusMaxImages ?? (values.metered ? 10 : 50),
    nodeName:
      values.hostnameOverride ??
      at("the host name (--hostname-override sets another)", () => parseNodeName(system.machine.hostname())),
    heartbeatMs: leaseSeconds * 250,
    configFile: undefined,
    given: new Set([...given].filter(([, value]) => value !== undefined).map(([key]) => key)),
  };
}
