/** Puts settings that were given as flags into a config file, and keeps what a person wrote there. */
import { resolve } from "node:path";
import { type Document, isMap, isNode, isSeq, parseDocument, stringify } from "yaml";
import { isRecord } from "../values/json.ts";
import { decodeText } from "../values/yaml.ts";
import type { Arguments } from "./arguments.ts";
import type { ConfigFiles } from "./config-file.ts";
import { OPTIONS, type Option, type Values } from "./options.ts";
import { parseBoolean } from "./scalars.ts";

/** Sets the value at a path of keys, or with `undefined` removes it. */
type Edit = [path: string[], value: unknown];

/** The flag's value as the file would hold it, typed as the kubelet would want it too. */
function fileValue({ kind, flag }: Option<unknown>, uses: string[]): unknown {
  const text = uses.at(-1) ?? "";
  if (kind.fromFlags) return kind.fromFlags(uses);
  if (!kind.placeholder) return parseBoolean(text);
  if (text === "") return flag === "resolv-conf" ? "" : undefined;
  if (kind.isPath) return resolve(text);
  return /^(N|PORT)$/.test(kind.placeholder) ? Number(text) : text;
}

/** The caller owes that the flags are valid. `given` has their values, and `inFile` the file's. */
export function editsFor(args: Arguments, inFile: ConfigFiles["values"], given: Values): Edit[] {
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
    return [[key.split("."), fileValue(option, uses)]];
  });
}

function applied(old: unknown, [[key, ...rest], value]: Edit): unknown {
  if (key === undefined) return value;
  const fields = isRecord(old) ? old : {};
  return { ...fields, [key]: applied(fields[key], [rest, value]) };
}

/** Every scalar stays text, so that none is written back in another form. */
function documentOf(text: string): Document.Parsed {
  return parseDocument(text, { schema: "failsafe", merge: true });
}

const asYaml = (value: unknown): string => stringify(value, { lineWidth: 0, version: "1.1", directives: false });

/** Gives a new value the comments and anchor of the one that it replaces, and so for a list's entries by their place. */
function keepNotes(old: unknown, node: unknown): void {
  if (!isNode(old) || !isNode(node)) return;
  const { comment, commentBefore } = old;
  Object.assign(node, { comment, commentBefore, anchor: "anchor" in old ? old.anchor : undefined });
  if (isSeq(old) && isSeq(node)) for (const [at, item] of node.items.entries()) keepNotes(old.items[at], item);
}

/** Writes the whole text anew, with its comments, unless the edit changes nothing. */
function rewritten(text: string, [path, value]: Edit): string {
  const document = documentOf(text);
  const print = (): string => document.toString({ lineWidth: 0, verifyAliasOrder: false });
  const set = (at: string[], wanted: unknown): void => {
    const old = document.getIn(at, true);
    // Key by key, which keeps the comments between them.
    if (isMap(old) && isRecord(wanted)) {
      const keys = old.items.map(({ key }) => String(key));
      for (const key of new Set([...keys, ...Object.keys(wanted)])) set([...at, key], wanted[key]);
    } else if (wanted === undefined) {
      if (old) document.deleteIn(at);
    } else if (at.length > 1 && !isMap(document.getIn(at.slice(0, -1), true))) {
      set(at.slice(0, -1), applied({}, [at.slice(-1), wanted]));
    } else {
      const node = documentOf(asYaml(wanted)).contents;
      keepNotes(old, node);
      if (JSON.stringify(node) !== JSON.stringify(old)) document.setIn(at, node);
    }
  };
  if (!isMap(document.contents)) document.contents = documentOf("{}").contents;
  const before = print();
  set(path, value);
  return print() === before ? text : print();
}

/** Touches only the lines of the key in question, where each key starts a line. */
function editedYaml(text: string, edit: Edit): string {
  const [[name], value] = edit;
  const { contents } = documentOf(text);
  const start = contents?.range[0] ?? 0;
  const isPlain = isMap(contents) && !contents.flow && (start === 0 || text[start - 1] === "\n");
  const isEmpty = !contents || start === contents.range[1];
  if (!(isEmpty || isPlain) || /^\.\.\./m.test(text)) return rewritten(text, edit);
  const pair = isPlain ? contents.items.find(({ key }) => String(key) === name) : undefined;
  if (!pair) return value === undefined ? text : text.replace(/([^\n])$/, "$1\n") + asYaml(applied({}, edit));
  const [from, to] = [pair.key.range[0], (pair.value ?? pair.key).range[2]];
  const end = text.indexOf("\n", to - 1) + 1 || text.length;
  return text.slice(0, from) + rewritten(text.slice(from, end), edit).replace(/^\{\}\n/m, "") + text.slice(end);
}

/** Empty documents may stand before and after the one with the settings. */
function editedDocument(text: string, edits: Edit[]): string {
  const parts = text.split(/^(?=---(?:\s|$))/m);
  const at = parts.findIndex((part) => isMap(documentOf(part).contents));
  return parts.with(at, edits.reduce(editedYaml, parts.at(at) ?? "")).join("");
}

/** Numbers keep their spelling, since a label's 1.10 is not 1.1. */
function asJson(text: string): unknown {
  const { rawJSON } = JSON as JSON & { rawJSON(text: string): unknown };
  try {
    return JSON.parse(text, (_, value, context?: { source: string }) =>
      typeof value === "number" && context ? rawJSON(context.source) : value,
    );
  } catch {
    return undefined;
  }
}

/**
 * The file is edited as "x-user-defined" text, in which each byte over 127 is one of these characters. YAML gives them no
 * meaning, so they go back as they came. Any other character is written in UTF-8.
 */
const KEPT_BYTES = /([\uf780-\uf7ff]+)/;
const BYTE_ORDER_MARK = /^\uf7ef\uf7bb\uf7bf/;

function bytesOf(text: string): Buffer {
  return Buffer.concat(text.split(KEPT_BYTES).map((part, at) => Buffer.from(part, at % 2 ? "latin1" : "utf8")));
}

/** JSON stays JSON. YAML keeps its comments, and the lines of other keys. With no change, the bytes are the same. */
export function withEdits(bytes: Buffer, edits: Edit[]): Buffer {
  if (edits.length === 0) return bytes;
  const original = decodeText(bytes, "x-user-defined");
  const mark = BYTE_ORDER_MARK.exec(original)?.[0] ?? "";
  const text = original.slice(mark.length).replace(/\r\n?/g, "\n");
  const json = text.trimStart().startsWith("{") ? asJson(text) : undefined;
  const print = (value: unknown): string => `${JSON.stringify(value, null, 2)}\n`;
  const edited = isRecord(json) ? print(edits.reduce(applied, json)) : editedDocument(text, edits);
  if (bytesOf(edited).equals(bytesOf(isRecord(json) ? print(json) : text))) return bytes;
  return bytesOf(mark + (original.includes("\r\n") ? edited.replaceAll("\n", "\r\n") : edited));
}
