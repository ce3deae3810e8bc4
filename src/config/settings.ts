import { isIP } from "node:net";
import { join, resolve } from "node:path";
import { codeOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { KUBERNETES_VERSION, VERSION } from "../system/version.ts";
import { parseNodeName } from "../values/names.ts";
import { type Arguments, type FlagSpec, lastUse } from "./arguments.ts";
import { at, ConfigError, readConfigFile } from "./config-error.ts";
import { parseConfigFile, parseValue } from "./config-file.ts";
import { IGNORED_FLAGS, IGNORED_SWITCHES } from "./kubelet-fields.ts";
import { OPTIONS, type Option, type Values } from "./options.ts";

export const DEFAULT_CONFIG_FILE = "/etc/limpet/config.yaml";

/** The options' values, with every default worked out. */
export interface Settings extends Values {
  kubeconfig: string;
  certDir: string;
  kubeletVersion: string;
  nodeLeaseDurationSeconds: number;
  nodeStatusReportFrequency: number;
  nodeName: string;
  heartbeatMs: number;
  configFile: string | undefined;
  /** The keys that a flag or the file set. */
  given: ReadonlySet<string>;
  /** The kubelet's flags and fields that were accepted and have no effect. */
  ignored: string[];
}

/** The flags that every command which reads settings accepts. */
export const SETTING_FLAGS: FlagSpec = Object.fromEntries([
  ["config", "value"],
  ...[...OPTIONS.values()].map(({ flag, kind }) => [flag, kind.placeholder ? "value" : "switch"]),
  ...IGNORED_FLAGS.map((flag) => [flag, "value"]),
  ...IGNORED_SWITCHES.map((flag) => [flag, "switch"]),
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

export interface ConfigText {
  path: string;
  bytes: Buffer;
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
  if (Boolean(values.tlsCertFile) !== Boolean(values.tlsPrivateKeyFile)) {
    const half = values.tlsCertFile ? "tlsCertFile" : "tlsPrivateKeyFile";
    throw new ConfigError(where(half), "it is half of a pair", "Set both tlsCertFile and tlsPrivateKeyFile.");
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
  return settingsFrom(args, system, await readConfig(args, system));
}

/** Flags beat the file, and the file beats defaults. */
export function settingsFrom(args: Arguments, system: System, text: ConfigText | undefined): Settings {
  const file = text && { path: text.path, ...parseConfigFile(text.path, text.bytes) };
  const given = new Map(file?.values);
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
    return args.flags.has(flag) || !file ? `--${flag}` : `${file.path}: ${key}`;
  });

  const leaseSeconds = values.nodeLeaseDurationSeconds ?? (values.metered ? 80 : 40);
  const version = values.kubeletVersion ?? KUBERNETES_VERSION;
  // As for the kubelet, an update frequency given alone is the report frequency too.
  const usualReportMs = given.has("nodeStatusUpdateFrequency") ? values.nodeStatusUpdateFrequency : 1_800_000;
  // When limpet takes the kubelet's place, its key must be in the folder that `kubeadm reset` removes, or the next join
  // would reuse it.
  const certParent = system.invokedAs === "kubelet" && !given.has("rootDir") ? "/var/lib/kubelet" : values.rootDir;
  const ignoredFlags = [...IGNORED_FLAGS, ...IGNORED_SWITCHES].filter((flag) => args.flags.has(flag));
  return {
    ...values,
    kubeconfig: values.kubeconfig ?? join(values.rootDir, "kubeconfig"),
    certDir: values.certDir ?? join(certParent, "pki"),
    kubeletVersion: version.includes("+") ? version : `${version}+limpet.${VERSION.replace("+", ".")}`,
    nodeLeaseDurationSeconds: leaseSeconds,
    nodeStatusReportFrequency: values.nodeStatusReportFrequency ?? (values.metered ? 3_600_000 : usualReportMs),
    nodeName:
      values.hostnameOverride ??
      at("the host name (--hostname-override sets another)", () => parseNodeName(system.machine.hostname())),
    heartbeatMs: leaseSeconds * 250,
    configFile: file?.path,
    given: new Set([...given].filter(([, value]) => value !== undefined).map(([key]) => key)),
    ignored: [...(file?.ignored ?? []), ...ignoredFlags.map((flag) => `--${flag}`)],
  };
}
