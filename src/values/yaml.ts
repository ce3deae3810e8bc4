import { getBOMEncoding } from "@exodus/bytes/encoding-lite.js";
import { type Document, isScalar, Lexer, LineCounter, Parser, parseAllDocuments, visit, type YAMLError } from "yaml";
import { InvalidValue, quote } from "./invalid.ts";
import { isRecord, MAX_NESTING } from "./json.ts";

export const MAX_FILE_BYTES = 1 << 20;
const MAX_TOKENS = 100_000;
const MAX_VALUES = 100_000;
const MAX_ALIASES = 200;
const MAX_EXPANDED_TEXT = 4 << 20;

export interface YamlOptions {
  /** `text` keeps numbers and booleans as they were typed, so that `1.10` is not `1.1`. A schema then reads them. */
  scalars: "text" | "typed";
  duplicateKeys: "refuse" | "last-wins";
}

type Mistake = [fault: string, remedy: string];

/** The library's own messages may quote the file, and the file may hold secrets. */
const MISTAKES: Partial<Record<YAMLError["code"], Mistake>> = {
  TAB_AS_INDENT: ["a tab is used to indent", "Indent with spaces."],
  BAD_INDENT: ["the indentation is off, or a bracket is not closed", "Line it up with the other keys of its level."],
  MISSING_CHAR: ['a closing quote or bracket, a ":" or a space is missing', "Add it."],
  BLOCK_AS_IMPLICIT_KEY: ['a key is indented too far, or a value holds ": "', "Line the key up, or quote the value."],
  MULTILINE_IMPLICIT_KEY: [
    'a key has no ": " after it',
    "Write key: value, with an ordinary space. Start any other text with #.",
  ],
  BAD_DQ_ESCAPE: ["a backslash stands in double quotes", "Use single quotes."],
};

const OTHER_MISTAKE: Mistake = ["this is not valid YAML or JSON", "Check its indentation, quotes and commas."];

/** Text as editors save it: in the encoding that its byte order mark names, or else in UTF-8. */
export function decodeText(bytes: Uint8Array): string {
  // The library's own decoder would cost 0.3 MiB of private memory.
  return new TextDecoder(getBOMEncoding(bytes) ?? "utf-8").decode(bytes);
}

function tooDeep(): InvalidValue {
  return new InvalidValue(`it nests deeper than the limit of ${MAX_NESTING} levels`, "Flatten it.");
}

/** Runs before the recursive part of the parser, which a deep or huge file would keep busy for long. */
function checkShape(text: string): void {
  const parser = new Parser();
  let tokens = 0;
  for (const token of new Lexer().lex(text)) {
    Array.from(parser.next(token));
    if (parser.stack.length > MAX_NESTING + 2) throw tooDeep();
    // Each escape may cost the parser an error of its own.
    tokens += token.startsWith('"') ? token.split("\\", MAX_TOKENS + 1).length : 1;
    if (tokens > MAX_TOKENS)
      throw new InvalidValue(`it has more than the limit of ${MAX_TOKENS} tokens`, "Shorten it.");
  }
}

/** Aliases can make a small file expand without bound, or refer to itself. */
function checkExpansion(root: unknown): void {
  let values = 0;
  let characters = 0;
  const walk = (value: unknown, depth: number): void => {
    if (++values > MAX_VALUES)
      throw new InvalidValue(`it expands past the limit of ${MAX_VALUES} values`, "Shorten it.");
    if (typeof value === "string") characters += value.length;
    if (isRecord(value)) for (const key of Object.keys(value)) characters += key.length;
    if (characters > MAX_EXPANDED_TEXT)
      throw new InvalidValue("it expands past the limit of 4 MiB of text", "Shorten it.");
    if (typeof value !== "object" || value === null) return;
    if (depth >= MAX_NESTING) throw tooDeep();
    for (const child of Object.values(value)) walk(child, depth + 1);
  };
  walk(root, 0);
}

function toValue(document: Document, options: YamlOptions, lineOf: (offset: number) => number): unknown {
  const [error] = document.errors;
  if (error) {
    const line = lineOf(error.pos[0]);
    const [fault, remedy] = MISTAKES[error.code] ?? OTHER_MISTAKE;
    throw new InvalidValue(`line ${line}: ${fault}`, remedy);
  }
  let aliases = 0;
  visit(document, {
    Alias(): void {
      if (++aliases > MAX_ALIASES)
        throw new InvalidValue(`it has over ${MAX_ALIASES} aliases`, "Write the values out.");
    },
    Scalar(_, node): void {
      const typed = typeof node.value === "number" || typeof node.value === "boolean";
      if (typed && options.scalars === "text") node.value = node.source;
      // Kubernetes reads YAML 1.1, in which a file mode such as 0400 is octal.
      else if (typed && /^0[0-7]+$/.test(node.source ?? "")) node.value = Number.parseInt(node.source ?? "", 8);
    },
    Map(_, node): void {
      const seen = new Set<string>();
      for (const { key } of node.items) {
        if (!isScalar(key))
          throw new InvalidValue(`line ${lineOf(node.range?.[0] ?? 0)}: a key is not text`, "Quote it.");
        const name = String(key.value);
        if (seen.has(name) && options.duplicateKeys === "refuse") {
          throw new InvalidValue(
            `line ${lineOf(key.range?.[0] ?? 0)}: the key ${quote(name)} stands twice`,
            "Keep one.",
          );
        }
        seen.add(name);
      }
    },
  });
  try {
    return document.toJS({ maxAliasCount: MAX_ALIASES });
  } catch {
    throw new InvalidValue("an alias (*name) has no anchor, or aliases expand too far", "Write the values out.");
  }
}

/** Parses YAML or JSON into its non-empty documents. An error gives the line, and never the line's text. */
export function parseYamlDocuments(bytes: Buffer, options: YamlOptions): unknown[] {
  if (bytes.length > MAX_FILE_BYTES) throw new InvalidValue("it is larger than the limit of 1 MiB", "Shorten it.");
  const text = decodeText(bytes).replace(/\r\n?/g, "\n");
  if (text.includes("\0")) throw new InvalidValue("it holds NUL bytes", "Save it as UTF-8 text.");
  checkShape(text);
  const lineCounter = new LineCounter();
  const settings = { lineCounter, prettyErrors: false, uniqueKeys: false, merge: true, logLevel: "silent" } as const;
  const values = parseAllDocuments(text, settings)
    .map((document) => toValue(document, options, (offset) => lineCounter.linePos(offset).line))
    .filter((value) => value !== null && value !== undefined);
  checkExpansion(values);
  return values;
}
