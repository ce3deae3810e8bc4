import { dirname, resolve } from "node:path";
import { closest, quote } from "../values/invalid.ts";
import { isRecord } from "../values/json.ts";
import { parseYamlDocuments } from "../values/yaml.ts";
import { at, ConfigError, checked } from "./config-error.ts";
import { hasKubeletFieldsUnder } from "./kubelet-fields.ts";
import { OPTIONS, type Option } from "./options.ts";
import { Mapping } from "./scalars.ts";

export interface ConfigText {
  path: string;
  bytes: Buffer;
  isDropIn?: true;
}

/** A value as it was written, and the file that had the last word on it. */
export interface Field {
  file: string;
  value: unknown;
  isKubelets?: boolean;
  /** Only drop-ins set it. */
  isFromDropIns?: boolean;
}

export interface ConfigFiles {
  values: Map<string, Field>;
  /** The fields of a KubeletConfiguration that limpet has no setting for. */
  others: Map<string, Field>;
  /** A sentence for each part of a file that is passed over. */
  unusable: string[];
}

const KUBELET_API = "kubelet.config.k8s.io/v1beta1";

/** Parses one setting's value. Empty text unsets it, except that an empty resolvConf means "no file". */
export function parseValue(where: string, option: Option<unknown>, value: unknown, folder: string): unknown {
  if (value === "" && !option.kind.fromFlags && option.kind.placeholder) {
    return option.flag === "resolv-conf" ? "" : option.fallback;
  }
  const parsed = checked(where, option.kind.schema, value);
  return option.kind.isPath ? resolve(folder, String(parsed)) : parsed;
}

function unknownKey(file: string, key: string): ConfigError {
  const byFlag = [...OPTIONS].find(([, option]) => option.flag && closest(key, [option.flag]))?.[0];
  const meant = closest(key, [...OPTIONS.keys()]) ?? byFlag;
  const remedy = meant ? `Did you mean ${meant}?` : "Remove it. docs/configuration.md lists the keys.";
  return new ConfigError(`${file}: ${key.slice(0, 100)}`, "unknown key", remedy);
}

function shown(value: unknown): string {
  return quote(typeof value === "string" ? value : JSON.stringify(value ?? undefined) || "");
}

/**
 * Tools written in Go save an unset field as 0 or "0s". The kubelet reads that as "use the default", and so does
 * limpet. For the grace periods of a shutdown, the kubelet's default is 0 itself.
 */
function isGoZero(key: string, value: unknown): boolean {
  if (key.startsWith("shutdownGracePeriod")) return false;
  return value === "0s" || (value === "0" && ["port", "maxPods", "nodeLeaseDurationSeconds"].includes(key));
}

/** A JSON merge patch: mappings are merged, null removes an entry, and anything else replaces what was there. */
function merged(old: unknown, patch: unknown): unknown {
  if (!isRecord(old) || !isRecord(patch)) return patch;
  return Object.fromEntries(Object.entries({ ...old, ...patch }).filter(([key]) => patch[key] !== null));
}

/** Throws for a key that stands twice, or a second document. The kubelet allows both, and installers rely on it. */
export function checkUnambiguous({ path: file, bytes }: ConfigText): void {
  if (at(file, () => parseYamlDocuments(bytes, { scalars: "text", duplicateKeys: "refuse" })).length > 1)
    throw new ConfigError(file, "it holds several documents", 'Keep one, and remove the "---".');
}

/** Lays limpet's own config file, or a KubeletConfiguration, over the fields of earlier files. */
function addFile(all: Map<string, Field>, unusable: string[], text: ConfigText): void {
  const { path: file, bytes, isDropIn = false } = text;
  const [first = {}, ...more] = at(file, () =>
    parseYamlDocuments(bytes, { scalars: "text", duplicateKeys: "last-wins" }),
  );
  const isKubelets = isRecord(first) && first.kind === "KubeletConfiguration";
  if (!isKubelets) checkUnambiguous(text);
  if (more.length > 0) unusable.push(`${file}: as for the kubelet, only its first document has an effect`);
  const { kind, apiVersion, ...fields } = checked(file, Mapping, first);
  if (!isKubelets && (kind !== undefined || apiVersion !== undefined)) {
    const remedy = "Remove kind and apiVersion for limpet's own format, or write kind: KubeletConfiguration.";
    const hint = kind === "Config" ? "This looks like a kubeconfig: pass it with --kubeconfig." : remedy;
    throw new ConfigError(`${file}: kind`, `${shown(kind)} is not a kind of config file`, hint);
  }
  if (isKubelets && apiVersion !== undefined && apiVersion !== KUBELET_API) {
    throw new ConfigError(`${file}: apiVersion`, `${shown(apiVersion)} is not known`, `Write ${KUBELET_API}.`);
  }

  const read = (key: string, value: unknown): void => {
    const isOption = OPTIONS.has(key);
    const isSection =
      [...OPTIONS.keys()].some((known) => known.startsWith(`${key}.`)) || (isKubelets && hasKubeletFieldsUnder(key));
    if (!isOption && !isSection && !isKubelets) throw unknownKey(file, key);
    if (value === null || (isOption && isKubelets && isGoZero(key, value))) {
      for (const known of all.keys()) if (`${known}.`.startsWith(`${key}.`)) all.delete(known);
    } else if (isSection) {
      const section = isRecord(value) ? value : checked(`${file}: ${key}`, Mapping, value);
      for (const [name, inner] of Object.entries(section)) read(`${key}.${name}`, inner);
    } else {
      const old = all.get(key);
      all.set(key, {
        file,
        isKubelets,
        isFromDropIns: old?.isFromDropIns ?? isDropIn,
        value: merged(old?.value, value),
      });
    }
  };
  for (const [key, value] of Object.entries(fields)) read(key, value);
}

/** A later file beats an earlier one. */
export function parseConfigFiles(texts: ConfigText[]): ConfigFiles {
  const all = new Map<string, Field>();
  const result: ConfigFiles = { values: new Map(), others: new Map(), unusable: [] };
  for (const text of texts) addFile(all, result.unusable, text);
  for (const [key, field] of all) {
    const { file, value } = field;
    const option = OPTIONS.get(key);
    if (option)
      result.values.set(key, { ...field, value: parseValue(`${file}: ${key}`, option, value, dirname(file)) });
    else result.others.set(key, field);
  }
  return result;
}
