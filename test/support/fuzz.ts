/** What the property tests of limpet's parsers share. `FUZZ_SEED=7 FUZZ_RUNS=100000` makes any of them a long fuzz. */
import { expect } from "bun:test";
import * as fc from "fast-check";
import { wholeNumber } from "./flags.ts";

const { FUZZ_SEED = "1", FUZZ_RUNS = "300" } = process.env;
export const SEEDED = { seed: wholeNumber("FUZZ_SEED", FUZZ_SEED), numRuns: wholeNumber("FUZZ_RUNS", FUZZ_RUNS) };

const QUICK_MS = 5000;

type Refusal<E> = new (...args: never[]) => E;

export function forAll<T>(input: fc.Arbitrary<T>, check: (value: T) => unknown): Promise<void> {
  return fc.assert(
    fc.asyncProperty(input, async (value) => void (await check(value))),
    SEEDED,
  );
}

/** The result, or the refusal. Any other kind of error is a crash, and is thrown. */
export function resultOrRefusal<T, E extends Error>(refusal: Refusal<E>, parse: () => T): T | E {
  try {
    return parse();
  } catch (error) {
    if (error instanceof refusal) return error;
    throw error;
  }
}

const SYNTAX = [
  ..."{}[]\",':&*!|>#%@`\\\t\n\r\0 -?=",
  "<<: ",
  "---\n",
  "!!binary ",
  "!!set ",
  "&a ",
  "*a ",
  "\uFEFF",
  "null",
];

/** A sound input with a few spans cut, replaced, repeated or added, or with its end missing. */
export function damaged(sound: string | Buffer): fc.Arbitrary<Buffer> {
  const original = Buffer.from(sound);
  const at = fc.noBias(fc.nat(original.length));
  const insert = fc.oneof(
    fc.constantFrom("", ...SYNTAX).map((text) => Buffer.from(text)),
    fc.uint8Array({ maxLength: 4 }),
    fc.tuple(at, fc.nat(60)).map(([from, length]) => original.subarray(from, from + length)),
  );
  const removed = fc.oneof(
    { arbitrary: fc.nat(12), weight: 9 },
    { arbitrary: fc.constant(original.length), weight: 1 },
  );
  return fc
    .array(fc.tuple(at, removed, insert), { minLength: 1, maxLength: 3 })
    .map((edits) =>
      edits.reduce(
        (bytes, [from, length, added]) =>
          Buffer.concat([bytes.subarray(0, from), added, bytes.subarray(from + length)]),
        original,
      ),
    );
}

/** A sound document in which one value, at any depth, is replaced by any other. */
export function misshapen(sound: unknown): fc.Arbitrary<unknown> {
  const any = fc.oneof(
    fc.jsonValue({ maxDepth: 2 }),
    fc.constantFrom("", "__proto__", "constructor", [null], { toString: 1 }, JSON.parse('{"__proto__":{"a":1}}')),
  );
  if (typeof sound !== "object" || sound === null) return any;
  const inner = Object.entries(sound).map(([key, child]) =>
    misshapen(child).map((value) => Object.assign(Array.isArray(sound) ? [...sound] : { ...sound }, { [key]: value })),
  );
  return fc.oneof(any, ...inner, ...inner);
}

/** `parse` must throw a `refusal` that gives `reason`. It is timed in processor time, which a busy machine leaves alone. */
export function expectQuickRefusal(refusal: Refusal<Error>, parse: () => unknown, reason: string | RegExp = ""): void {
  const before = process.cpuUsage();
  const result = resultOrRefusal(refusal, parse);
  const { user, system } = process.cpuUsage(before);
  expect(result instanceof refusal).toBe(true);
  expect((result as Error).message).toMatch(reason);
  expect((user + system) / 1000).toBeLessThan(QUICK_MS);
}

const laughs = Array.from({ length: 12 }, (_, at) => `a${at + 1}: &a${at + 1} [${Array(9).fill(`*a${at}`)}]`);
const merges = Array.from({ length: 40 }, (_, at) => `a${at + 1}: &a${at + 1} {<<: [*a${at}, *a${at}], k${at}: x}`);

const [TOO_FAR, TOO_DEEP, TOO_LONG, INVALID] = ["expand too far", "64 levels", "100000 tokens", "not valid YAML"];

/**
 * YAML or JSON made to cost a parser time, memory or stack. A schema would refuse any of these, so only the reason
 * shows that a limit is at work.
 */
export const HOSTILE: Record<string, [text: string, reason: string]> = {
  "an alias bomb": [["a0: &a0 [lol]", ...laughs].join("\n"), TOO_FAR],
  "a bomb of empty lists": [["a0: &a0 []", ...laughs].join("\n"), "100000 values"],
  "a bomb of one long text": [`a: &a ${"x".repeat(900_000)}\nb: [${Array(190).fill("*a")}]`, "4 MiB of text"],
  "a bomb of one long key": [`a: &a {? ${"x".repeat(900_000)}: 1}\nb: [${Array(90).fill("*a")}]`, "4 MiB of text"],
  "a merge key bomb": [["a0: &a0 {k: x}", ...merges].join("\n"), TOO_FAR],
  "a bomb of empty merges": [
    ["a0: &a0 {}", ...merges.map((line) => line.replace(/, k\d+: x/, ""))].join("\n"),
    TOO_FAR,
  ],
  "an alias to itself": ["a: &a [*a]", TOO_DEEP],
  "a merge of itself": ["a: &a {<<: *a}", TOO_FAR],
  "unclosed brackets": ["[".repeat(1_000_000), TOO_DEEP],
  "deep lists": [`${"[".repeat(400_000)}${"]".repeat(400_000)}`, TOO_DEEP],
  "deep mappings": [`${'{"a":'.repeat(150_000)}1${"}".repeat(150_000)}`, TOO_DEEP],
  "deep block lists": [`${"- ".repeat(400_000)}x`, TOO_DEEP],
  "deep keys": [`${"? ".repeat(400_000)}x`, TOO_DEEP],
  "many keys": [Array.from({ length: 90_000 }, (_, at) => `k${at}: 1`).join("\n"), TOO_LONG],
  "many documents": ["---\na\n".repeat(150_000), TOO_LONG],
  "many mistakes": ["}".repeat(90_000), INVALID],
  "many commas": [`[${",".repeat(90_000)}]`, INVALID],
  "many bad escapes": [`a: "${"\\q".repeat(400_000)}"`, TOO_LONG],
  "a long run of spaces": [`a: "${" ".repeat(1_000_000)}`, "a closing quote"],
  "too many bytes": [`a: ${"x".repeat(2 << 20)}`, "1 MiB"],
};
