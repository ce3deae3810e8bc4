/** Puts settings that were given as flags into a config file, and keeps what a person wrote there. */
import { resolve } from "node:path";
import { type Document, isMap, isNode, isSeq, parseAllDocuments, parseDocument, stringify } from "yaml";
import { isRecord } from "../values/json.ts";
import { decodeText } from "../values/yaml.ts";
import type { Arguments } from "./arguments.ts";
import { ConfigError } from "./config-error.ts";
import { type ConfigFiles, isGoZero } from "./config-file.ts";
import { OPTIONS, type Option, type Values } from "./options.ts";
import { parseBoolean, parseWholeNumber } from "./scalars.ts";

/** Sets the value at a path of keys, or with `undefined` removes it. */
type Edit = [path: string[], value: unknown];

/** For these, an empty value does not mean the same as no key. */
const EMPTY_MEANS_NONE = ["resolv-conf", "container-runtime-endpoint"];

/** The flag's value as the file would hold it, typed as the kubelet would want it too. */
function fileValue({ kind, flag }: Option<unknown>, uses: string[]): unknown {
  const text = uses.at(-1) ?? "";
  if (kind.fromFlags) return kind.fromFlags(uses);
  if (!kind.placeholder) return parseBoolean(text);
  if (text === "") return EMPTY_MEANS_NONE.includes(flag) ? "" : undefined;
  if (kind.isPath) return resolve(text);
  return /^(N|PORT)$/.test(kind.placeholder) ? parseWholeNumber(text) : text;
}

/** In a KubeletConfiguration a zero means the default. So what a flag's zero means needs another spelling, or has none. */
function forKubeletsFile(key: string, { flag }: Option<unknown>, value: unknown, meant: unknown): unknown {
  const isLost = isGoZero(key, String(value)) || (key === "containerRuntimeEndpoint" && value === "");
  if (!isLost) return value;
  if (isGoZero(key, "0s")) return meant ? `${Math.floor(Number(meant))}ms` : "1ns";
  const remedy = "Leave the flag out, or remove kind and apiVersion from the config file, for limpet's own format.";
  throw new ConfigError(
    `--${flag}`,
    `a KubeletConfiguration would take ${JSON.stringify(value)} for the default`,
    remedy,
  );
}

/** The caller owes that the flags are valid. `given` has their values. */
export function editsFor(args: Arguments, { values: inFile, hasKubelets }: ConfigFiles, given: Values): Edit[] {
  // Each has passed its option's schema.
  const held = Object.fromEntries([...inFile].map(([key, { value }]) => [key, value])) as Partial<Values>;
  return [...OPTIONS].flatMap(([key, option]): Edit[] => {
    const uses = args.flags.get(option.flag);
    if (!uses) return [];
    // These two add to what the file has, unless they are empty.
    if (key === "nodeLabels" && Object.keys(given.nodeLabels).length > 0)
      return [[[key], { ...held.nodeLabels, ...given.nodeLabels }]];
    if (key === "registerWithTaints" && given.registerWithTaints.length > 0) {
      const all = [...(held.registerWithTaints ?? []), ...given.registerWithTaints];
      return [[[key], [...new Map(all.map((taint) => [`${taint.key}:${taint.effect}`, taint])).values()]]];
    }
    const value = fileValue(option, uses);
    return [[key.split("."), hasKubelets ? forKubeletsFile(key, option, value, given[key as keyof Values]) : value]];
  });
}

/** Every scalar stays text, so that none is written back in another form. */
const AS_TEXT = { schema: "failsafe", merge: true } as const;

/** Gives a new value the comments and anchor of the one that it replaces, and so for a list's entries by their place. */
function keepNotes(old: unknown, node: unknown): void {
  if (!isNode(old) || !isNode(node)) return;
  const { comment, commentBefore } = old;
  Object.assign(node, { comment, commentBefore, anchor: "anchor" in old ? old.anchor : undefined });
  if (isSeq(old) && isSeq(node)) for (const [at, item] of node.items.entries()) keepNotes(old.items[at], item);
}

function apply(document: Document, [path, value]: Edit, print: (value: unknown) => string): void {
  const old = document.getIn(path, true);
  const parent = path.slice(0, -1);
  if (isMap(old) && isRecord(value)) {
    // Key by key, which keeps the comments between them.
    for (const key of new Set([...old.items.map((pair) => String(pair.key)), ...Object.keys(value)]))
      apply(document, [[...path, key], value[key]], print);
  } else if (value === undefined) {
    if (old) document.deleteIn(path);
  } else if (parent.length > 0 && !isMap(document.getIn(parent, true))) {
    apply(document, [parent, { [String(path.at(-1))]: value }], print);
  } else {
    const node = parseDocument(print(value), AS_TEXT).contents;
    keepNotes(old, node);
    if (JSON.stringify(node) !== JSON.stringify(old)) document.setIn(path, node);
  }
}

/** Comments and the other keys stay, and JSON stays JSON. With no change, the result is `bytes` itself. */
export function withEdits(bytes: Buffer, edits: Edit[]): Buffer {
  const text = decodeText(bytes).replace(/\r\n?/g, "\n");
  // Empty documents may stand before and after the one with the settings.
  const document: Document =
    parseAllDocuments(text, AS_TEXT).find(({ contents }) => isMap(contents)) ?? parseDocument(text, AS_TEXT);
  const isJson = isMap(document.contents) && document.contents.flow;
  if (!isMap(document.contents)) {
    document.commentBefore = text.match(/(?<=^\s*#).*/gm)?.join("\n") ?? null;
    Object.assign(document, { contents: document.createNode({}), comment: null, errors: [] });
  }
  const printValue = (value: unknown): string =>
    isJson ? JSON.stringify(value) : stringify(value, { lineWidth: 0, version: "1.1", directives: false });
  const print = (): string =>
    document.toString({ lineWidth: 0, verifyAliasOrder: false, defaultKeyType: isJson ? "QUOTE_DOUBLE" : "PLAIN" });
  const before = print();
  for (const edit of edits) apply(document, edit, printValue);
  return print() === before ? bytes : Buffer.from(print());
}
