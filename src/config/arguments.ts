import { parseArgs } from "node:util";
import { closest, quote } from "../values/invalid.ts";
import { ConfigError, checked } from "./config-error.ts";
import { parseBoolean, textAs } from "./scalars.ts";

/** For each flag's name, whether it takes a value. */
export type FlagSpec = Record<string, "value" | "switch">;

export interface Arguments {
  /** Every use of each flag, in order. A bare switch is `true`. */
  flags: Map<string, string[]>;
  positionals: string[];
}

const SHORT: Record<string, string> = { c: "container", f: "follow", h: "help", o: "output", p: "previous", v: "v" };

/** Reads flags as the kubelet does: `--name value`, `--name=value`, `--switch` and `--switch=false`. */
export function parseArguments(argv: string[], spec: FlagSpec): Arguments {
  const options = Object.fromEntries(
    Object.entries(spec).map(([name, takes]) => {
      const short = Object.keys(SHORT).find((letter) => SHORT[letter] === name);
      return [name, { type: takes === "value" ? "string" : "boolean", ...(short && { short }) } as const];
    }),
  );
  const args = argv.map((word) => word.replace(/^--[\w-]+/, (name) => name.replaceAll("_", "-")));
  const { tokens } = parseArgs({ args, options, strict: false, tokens: true, allowPositionals: true });
  const result: Arguments = { flags: new Map(), positionals: [] };
  for (const token of tokens) {
    if (token.kind === "positional") result.positionals.push(token.value);
    if (token.kind !== "option") continue;
    const { name, rawName } = token;
    if (!Object.hasOwn(spec, name)) {
      const typed = (args[token.index] ?? rawName).replace(/=.*/s, "");
      const meant = closest(typed.replace(/^-+/, ""), Object.keys(spec));
      throw new ConfigError(quote(typed), "unknown flag", meant ? `Did you mean --${meant}?` : "See limpet --help.");
    }
    if (spec[name] === "value" && (token.value === undefined || (!token.inlineValue && token.value.startsWith("--")))) {
      throw new ConfigError(rawName, "it needs a value", `Write ${rawName}=VALUE.`);
    }
    const value = rawName.startsWith("--") ? token.value : token.value?.replace(/^=/, "");
    result.flags.set(name, [...(result.flags.get(name) ?? []), value ?? "true"]);
  }
  return result;
}

export const NO_ARGUMENTS: Arguments = { flags: new Map(), positionals: [] };

export function lastUse(args: Arguments, name: string): string | undefined {
  return args.flags.get(name)?.at(-1);
}

export function isOn(args: Arguments, flag: string): boolean {
  return checked(`--${flag}`, textAs(parseBoolean), lastUse(args, flag) ?? "false");
}

/** The error does not quote the word, which may be a token whose flag was forgotten. */
export function refusePositionals(args: Arguments, allowed = 0): void {
  if (args.positionals.length <= allowed) return;
  const remedy = "Put --NAME before each value, and write a switch's value as --NAME=false. See limpet --help.";
  throw new ConfigError("the command line", "it has a word that belongs to no flag", remedy);
}
