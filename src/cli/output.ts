import { type Arguments, lastUse } from "../config/arguments.ts";
import { ConfigError, checked } from "../config/config-error.ts";
import { oneOf, parseBoolean, textAs } from "../config/scalars.ts";
import { oneLine } from "../system/errors.ts";
import type { System } from "../system/system.ts";

const COLOURS = { green: 32, yellow: 33, red: 31, dim: 2 };

export type Colour = keyof typeof COLOURS;
export type Paint = (colour: Colour, text: string) => string;

/** Colour only on a terminal, and never with `NO_COLOR`. */
export function painter({ env }: System): Paint {
  const wanted = process.stdout.isTTY && !env.NO_COLOR && env.TERM !== "dumb";
  return (colour, text) => (wanted ? `\u001b[${COLOURS[colour]}m${text}\u001b[0m` : text);
}

/** Pads each column but the last to its widest cell. Cells may be text from outside. */
export function aligned(rows: string[][]): string[][] {
  const safe = rows.map((row) => row.map((cell) => oneLine(cell)));
  const width = (column: number): number => Math.max(...safe.map((row) => row[column]?.length ?? 0));
  return safe.map((row) => row.map((cell, column) => (column < row.length - 1 ? cell.padEnd(width(column)) : cell)));
}

export function wantsJson(args: Arguments): boolean {
  return checked("--output", oneOf("text", "json"), lastUse(args, "output") ?? "text") === "json";
}

export function isOn(args: Arguments, flag: string): boolean {
  return checked(`--${flag}`, textAs(parseBoolean), lastUse(args, flag) ?? "false");
}

/** A stray word is not repeated: it may be a token whose flag was forgotten. */
export function refusePositionals(args: Arguments, allowed = 0): void {
  if (args.positionals.length <= allowed) return;
  const remedy = "Put --NAME before each value, and write a switch's value as --NAME=false. See limpet --help.";
  throw new ConfigError("the command line", "it has a word that belongs to no flag", remedy);
}
