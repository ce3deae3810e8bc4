/** The kinds of value that a setting can have: how each is written in the file, and how as a flag. */
import * as v from "valibot";
import { type Cidr, parsePodCidr, readIp } from "../values/cidr.ts";
import { formatDuration, LONGEST_MS, parseDuration } from "../values/duration.ts";
import { InvalidValue, quote } from "../values/invalid.ts";
import { checkExtendedResource, checkNodeLabel } from "../values/labels.ts";
import { parseMilliQuantity, parseQuantity } from "../values/quantity.ts";
import { checkTaint, parseTaint, type Taint } from "../values/taints.ts";
import { EVICTION_SIGNALS, parseThreshold, type Thresholds } from "../values/threshold.ts";
import { checkCipherSuite } from "../values/tls.ts";
import { unescaped } from "../values/url.ts";
import { because } from "./config-error.ts";
import { integer, listOf, Mapping, parseBoolean, parsedBy, type Schema, Text, textAs } from "./scalars.ts";

export interface Kind<T> {
  schema: Schema<T>;
  /** Stands for the value in `--help`. A kind without one is a switch. */
  placeholder?: string;
  /** Turns every use of the flag into what the file would hold. Without it, the last use counts. */
  fromFlags?(uses: string[]): unknown;
  /** A relative path is taken from the config file's folder. */
  isPath?: true;
  /** Under the name `kubelet`, an empty flag counts as not given. */
  ignoresEmpty?: true;
  /** Tells an entry of a list that the kubelet passes over, where limpet would refuse it. */
  isPassedOver?(entry: string): boolean;
}

export interface Reserved {
  milliCpu: number;
  memoryBytes: number;
  storageBytes: number;
  pids: number;
}

function commaList(uses: string[]): string[] {
  return uses
    .flatMap((use) => use.split(","))
    .map((item) => item.trim())
    .filter((item) => item !== "");
}

/** Those of the kubelet's lists that are read as a line of CSV, whose entries may be in quotes. */
function csvList(uses: string[]): string[] {
  const lines = uses.map((use) => /[^\r\n]+/.exec(use)?.[0] ?? "");
  const entries = lines.flatMap((line) => [...line.matchAll(/"([^"]*)"(?=,|$)|[^,]+/g)]);
  return entries.map(([bare, quoted]) => (quoted ?? bare).trim()).filter((entry) => entry !== "");
}

/** Some of the kubelet's lists grow with each use of their flag, and others are replaced by it. */
function lastCommaList(uses: string[]): string[] {
  return commaList(uses.slice(-1));
}

function pairs(separator: string): (uses: string[]) => Record<string, string> {
  return (uses) =>
    Object.fromEntries(
      commaList(uses).map((item) => {
        const split = item.indexOf(separator);
        if (split < 0) throw new InvalidValue(`${quote(item)} has no "${separator}"`, `Write key${separator}value.`);
        return [item.slice(0, split).trim(), item.slice(split + 1).trim()];
      }),
    );
}

/** A file may also hold a list or mapping in the flag's spelling. */
function orFlagText<T>(placeholder: string, fromFlags: (uses: string[]) => unknown, schema: Schema<T>): Kind<T> {
  const unflag = parsedBy((value: unknown) => (typeof value === "string" ? fromFlags([value]) : value));
  return { placeholder, fromFlags, schema: v.pipe(v.unknown(), unflag, schema) };
}

function parseAddress(text: string): string {
  const ip = readIp(text);
  if (ip) return ip;
  throw new InvalidValue(`${quote(text)} is not an IP address`, "Write one like 192.0.2.7 or 2001:db8::7.");
}

/** The kinds that the kubelet refuses for a node, since no other machine could reach it there. */
const UNROUTABLE = {
  loopback: /^(127\.|::1(%|$))/,
  "link-local": /^(169\.254\.|fe[89ab]\w:)/,
  multicast: /^(22[4-9]\.|23\d\.|ff\w\w:)/,
};

function parseNodeAddress(text: string): string {
  const ip = parseAddress(text);
  const [kind] = Object.entries(UNROUTABLE).find(([, pattern]) => pattern.test(ip)) ?? [];
  if (!kind) return ip;
  throw new InvalidValue(
    `${quote(text)} is a ${kind} address`,
    "Give the address at which the cluster reaches this device, or leave it out.",
  );
}

export function single<T>(placeholder: string, schema: Schema<T>): Kind<T> {
  return { placeholder, schema };
}

export const toggle: Kind<boolean> = { schema: textAs(parseBoolean) };
export const filePath: Kind<string> = { placeholder: "PATH", schema: Text, isPath: true };
export const bindAddress: Kind<string> = {
  ...single(
    "IP",
    textAs((text) => parseAddress(text === "localhost" ? "127.0.0.1" : text)),
  ),
  ignoresEmpty: true,
};
/** A template's unset variable leaves an empty entry, which the kubelet passes over. */
const withoutEmpty = v.transform((list: unknown): unknown => (Array.isArray(list) ? list.filter(Boolean) : list));

function addressList(fromFlags: (uses: string[]) => string[], parse: (text: string) => string): Kind<string[]> {
  const schema = v.pipe(v.unknown(), withoutEmpty, listOf(textAs(parse)));
  return { ...orFlagText("IP,...", fromFlags, schema), isPassedOver: (entry) => entry !== "" && !readIp(entry) };
}

export const addresses: Kind<string[]> = addressList(csvList, parseAddress);
export const nodeAddresses: Kind<string[]> = addressList(lastCommaList, parseNodeAddress);
/** Under `cni` the value has no effect, and a kubelet's config may hold any. So resolve.ts parses it, under `device`. */
export const unparsedPodRanges: Kind<unknown> = orFlagText("CIDR,...", lastCommaList, v.unknown());
export const podRanges: Kind<Cidr[]> = orFlagText(
  "CIDR,...",
  lastCommaList,
  v.pipe(
    listOf(textAs(parsePodCidr)),
    v.check(
      (ranges) => new Set(ranges.map(({ family }) => family)).size === ranges.length,
      because("it has two ranges of one family", "Give one, or one IPv4 and one IPv6."),
    ),
  ),
);
export const bytes: Kind<number> = single("SIZE", textAs(parseQuantity));

/** The kernel has no more processes than this, and refuses a higher limit. */
const MAX_PIDS = 2 ** 22;
export const pidLimit: Kind<number> = single(
  "N",
  v.pipe(
    integer(-(2 ** 63), 2 ** 63),
    v.transform((limit) => (limit > MAX_PIDS ? -1 : limit)),
  ),
);

export const cipherSuites: Kind<string[]> = orFlagText("SUITE,...", csvList, listOf(textAs(checkCipherSuite)));

function checkSysctlPattern(text: string): string {
  const pattern = text.replaceAll("/", ".");
  if (/^(kernel\.(shm|msg|sem)|fs\.mqueue\.|net\.)[\w.-]*\*?$/.test(pattern)) return pattern;
  throw new InvalidValue(
    `${quote(text)} is not a sysctl that each pod has its own copy of`,
    "Give a name, or a prefix and *, under kernel.shm, kernel.msg, kernel.sem, fs.mqueue. or net.",
  );
}

export const sysctls: Kind<string[]> = orFlagText("NAME,...", csvList, listOf(textAs(checkSysctlPattern)));

function checkImagePattern(text: string): string {
  if (/^[^\s*@]+$/.test(text.replace(/\/\*$/, "")) && !/:[^/]*$/.test(text)) return text;
  throw new InvalidValue(
    `${quote(text)} is not an image's name without a tag or digest`,
    "Write one like registry.example/app, or registry.example/* for all below it.",
  );
}

export const imagePatterns: Kind<string[]> = single("IMAGE,...", listOf(textAs(checkImagePattern)));

export function duration(minMs: number, maxMs: number): Kind<number> {
  const parse = (text: string): number => {
    const ms = parseDuration(text);
    if (ms >= minMs && ms <= maxMs) return ms;
    throw new InvalidValue(
      `${text} is out of range`,
      `Give from ${formatDuration(minMs)} to ${formatDuration(maxMs)}.`,
    );
  };
  return single("DURATION", textAs(parse));
}

/** The kubelet takes any duration for these, negative ones too. One below `floorMs` counts as that. */
export function period(floorMs = 0): Kind<number> {
  const bounded = v.transform((ms: number) => Math.min(LONGEST_MS, Math.max(floorMs, ms)));
  return single("DURATION", v.pipe(textAs(parseDuration), bounded));
}

/** To the kubelet 0 or less means no limit, for which the longest one stands. */
export const timeLimit: Kind<number> = single(
  "DURATION",
  v.pipe(
    period().schema,
    v.transform((ms) => ms || LONGEST_MS),
  ),
);

function notNegative(parse: (text: string) => number): (text: string) => number {
  return (text) => {
    if (parse(text) >= 0) return parse(text);
    throw new InvalidValue(`${quote(text)} is negative`, "Give 0 or more.");
  };
}

function checkLabels(mapping: Record<string, unknown>): Record<string, string> {
  return Object.fromEntries(
    Object.entries(mapping).map(([key, value]) => {
      const text = value ?? "";
      if (typeof text !== "string") throw new InvalidValue(`${quote(key)} has no single value`, "Write key: value.");
      checkNodeLabel(key, text);
      return [key, text];
    }),
  );
}

export const labels: Kind<Record<string, string>> = orFlagText(
  "KEY=VALUE,...",
  // As for the kubelet, a key alone has an empty value.
  (uses) => pairs("=")(commaList(uses).map((item) => (item.includes("=") ? item : `${item}=`))),
  v.pipe(Mapping, parsedBy(checkLabels)),
);

const MAX_GLOBS = 64;

function checkDevices(mapping: Record<string, unknown>): Record<string, string[]> {
  const entries = Object.entries(mapping).map(([name, value]): [string, string[]] => {
    checkExtendedResource(name);
    const globs = [value ?? []].flat();
    // They are searched every few seconds, which a whole tree would make costly.
    if (globs.length > 0 && globs.every((it) => typeof it === "string" && it.startsWith("/") && !/\*\*|\0/.test(it)))
      return [name, globs.map(String)];
    throw new InvalidValue(
      `${name} needs a list of absolute paths, without "**"`,
      "Write it like [/dev/serial/by-id/*].",
    );
  });
  if (entries.flatMap(([, globs]) => globs).length <= MAX_GLOBS) return Object.fromEntries(entries);
  throw new InvalidValue(`it has over ${MAX_GLOBS} paths`, 'Cover several with a "*".');
}

export const devices: Kind<Record<string, string[]>> = single("NAME: [GLOB]", v.pipe(Mapping, parsedBy(checkDevices)));

const TaintObject = v.pipe(
  v.strictObject(
    { key: Text, value: v.nullish(Text), effect: Text, timeAdded: v.optional(v.null()) },
    "it is missing, or not part of a taint. Give key, effect and optionally value",
  ),
  parsedBy(({ key, value, effect }): Taint => {
    const taint = value ? { key, value, effect } : { key, effect };
    checkTaint(taint);
    return taint;
  }),
);

function checkDistinct(list: Taint[]): Taint[] {
  const twice = list.find((a, at) => list.findIndex((b) => b.key === a.key && b.effect === a.effect) < at);
  if (twice) throw new InvalidValue(`the taint ${twice.key}:${twice.effect} stands twice`, "Keep one.");
  return list;
}

const Taints = v.pipe(
  listOf(v.lazy((item) => (typeof item === "string" ? textAs(parseTaint) : TaintObject))),
  parsedBy(checkDistinct),
);

export const taints: Kind<Taint[]> = {
  ...orFlagText("KEY=VALUE:EFFECT,...", lastCommaList, Taints),
  // It is how kubectl is told to remove one.
  isPassedOver: (entry) => entry.endsWith("-"),
};

/** A template's unset variable leaves a unit alone, which to the kubelet is 0. */
const bareUnitAsZero = v.transform((text: string) => text.replace(/^(\.|[KMGTPE]i|[mkMGTPE])$/, "0"));
const amount = (parse: (text: string) => number): Schema<number> =>
  v.optional(v.pipe(Text, bareUnitAsZero, parsedBy(notNegative(parse))), "0");

export const reserved: Kind<Reserved> = orFlagText(
  "cpu=100m,memory=64Mi",
  pairs("="),
  v.pipe(
    Mapping,
    v.strictObject(
      {
        cpu: amount(parseMilliQuantity),
        memory: amount(parseQuantity),
        "ephemeral-storage": amount(parseQuantity),
        pid: amount(parseQuantity),
      },
      "it cannot be reserved. Use cpu, memory, ephemeral-storage or pid",
    ),
    v.transform((it) => ({
      milliCpu: it.cpu,
      memoryBytes: it.memory,
      storageBytes: it["ephemeral-storage"],
      pids: it.pid,
    })),
  ),
);

export const thresholds: Kind<Thresholds> = orFlagText(
  "SIGNAL<AMOUNT,...",
  pairs("<"),
  v.pipe(
    Mapping,
    v.record(
      v.picklist(EVICTION_SIGNALS, because("it is not a signal", `Use one of ${EVICTION_SIGNALS.join(", ")}.`)),
      textAs(parseThreshold),
    ),
  ),
);

function parseEndpoint(text: string): string {
  const path = /^unix:(?:\/\/)?(.*)/is.exec(text)?.[1];
  const socket = path === undefined ? text : unescaped(path);
  if (socket.startsWith("/")) return socket;
  throw new InvalidValue(
    `${quote(text)} is not a local socket`,
    "Write it like unix:///run/containerd/containerd.sock.",
  );
}

/** Its value is the socket's path. */
export const unixSocket: Kind<string> = single("unix://PATH", textAs(parseEndpoint));

const MAX_API_SERVERS = 16;

/** An error never shows the text, which may hold a password. As in a kubeconfig, the scheme may be left out. */
function parseServer(text: string): URL {
  const url = URL.parse(text.includes("://") ? text : `https://${text}`);
  if (url?.protocol === "https:" && !url.username && !url.password && !url.search && !url.hash) return url;
  throw new InvalidValue("it is not an API server's URL", "Write it like https://192.0.2.8:6443.");
}

function parseReleaseUrl(text: string): URL {
  const url = URL.parse(text.trim());
  if (url && /^https?:$/.test(url.protocol) && !url.search && !url.hash) {
    url.pathname = url.pathname.replace(/\/release\.json$/, "/");
    return url;
  }
  // It may hold a password, so it is not shown.
  throw new InvalidValue("it is not a folder's URL", "Write it like https://releases.example/limpet/, with no query.");
}

export const releaseUrl: Kind<URL> = single("URL", textAs(parseReleaseUrl));

export const servers: Kind<URL[]> = orFlagText(
  "URL,...",
  commaList,
  v.pipe(
    listOf(textAs(parseServer)),
    v.maxLength(MAX_API_SERVERS, because(`it has over ${MAX_API_SERVERS} servers`, "Keep the nearest.")),
  ),
);

function parseKubeletVersion(text: string): string {
  if (/^v?(0|[1-9]\d*)(\.(0|[1-9]\d*)){2}(-[\da-z-]+(\.[\da-z-]+)*)?(\+[\da-z-]+(\.[\da-z-]+)*)?$/i.test(text)) {
    return text.replace(/^v?/i, "v");
  }
  throw new InvalidValue(`${quote(text)} is not a semantic version`, "Write it like v1.33.0.");
}

export const version: Kind<string> = single("VERSION", textAs(parseKubeletVersion));
