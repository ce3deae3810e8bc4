import { dirname, resolve } from "node:path";
import { closest, quote } from "../values/invalid.ts";
import { isRecord } from "../values/json.ts";
import { parseYamlDocuments } from "../values/yaml.ts";
import { at, ConfigError, checked } from "./config-error.ts";
import { hasKubeletFieldsUnder } from "./kubelet-fields.ts";
import { OPTIONS, type Option } from "./options.ts";
import { Mapping, parseWholeNumber } from "./scalars.ts";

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
  /** One of the files is a KubeletConfiguration. */
  hasKubelets: boolean;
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

/** Leaves out the entries of a list that the kubelet would start without, and adds a sentence for each to `unusable`. */
export function asKubeletTakes(where: string, { kind }: Option<unknown>, value: unknown, unusable: string[]): unknown {
  if (!Array.isArray(value)) return value;
  return value.filter((entry) => {
    if (typeof entry !== "string" || !kind.isPassedOver?.(entry)) return true;
    unusable.push(`${where}: ${quote(entry)} has no effect: it is not valid, and the kubelet passes it over too`);
    return false;
  });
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
export function isGoZero(key: string, value: unknown): boolean {
  if (typeof value !== "string" || key.startsWith("shutdownGracePeriod")) return false;
  if (["port", "maxPods", "nodeLeaseDurationSeconds"].includes(key)) return parseWholeNumber(value) === 0;
  return OPTIONS.get(key)?.kind.placeholder === "DURATION" && /^[+-]?(0|([0.]+([nuµμm]?s|m|h))+)$/u.test(value);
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
function addFile(all: Map<string, Field>, result: ConfigFiles, text: ConfigText): void {
  const { unusable } = result;
  const { path: file, bytes, isDropIn = false } = text;
  const [first = {}, ...more] = at(file, () =>
    parseYamlDocuments(bytes, { scalars: "text", duplicateKeys: "last-wins" }),
  );
  const isKubelets = isRecord(first) && first.kind === "KubeletConfiguration";
  if (isKubelets) result.hasKubelets = true;
  else checkUnambiguous(text);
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

  const readAll = (prefix: string, mapping: Record<string, unknown>): void => {
    for (const [name, value] of Object.entries(mapping)) {
      if (isKubelets && name.includes("."))
        unusable.push(`${file}: ${(prefix + name).slice(0, 100)} has no effect: as for the kubelet, it must be nested`);
      else read(prefix + name, value);
    }
  };
  const read = (key: string, value: unknown): void => {
    const isOption = OPTIONS.has(key);
    const isSection =
      [...OPTIONS.keys()].some((known) => known.startsWith(`${key}.`)) || (isKubelets && hasKubeletFieldsUnder(key));
    if (!isOption && !isSection && !isKubelets) throw unknownKey(file, key);
    if (value === null || (isKubelets && isGoZero(key, value))) {
      for (const known of all.keys()) if (`${known}.`.startsWith(`${key}.`)) all.delete(known);
    } else if (isSection) {
      readAll(`${key}.`, checked(`${file}: ${key}`, Mapping, value));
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
  readAll("", fields);
}

/** A later file beats an earlier one. */
export function parseConfigFiles(texts: ConfigText[]): ConfigFiles {
  const all = new Map<string, Field>();
  const result: ConfigFiles = { values: new Map(), others: new Map(), unusable: [], hasKubelets: false };
  for (const text of texts) addFile(all, result, text);
  for (const [key, field] of all) {
    const [option, where] = [OPTIONS.get(key), `${field.file}: ${key}`];
    if (!option) {
      result.others.set(key, field);
      continue;
    }
    const value = field.isKubelets ? asKubeletTakes(where, option, field.value, result.unusable) : field.value;
    result.values.set(key, { ...field, value: parseValue(where, option, value, dirname(field.file)) });
  }
  return result;
}
