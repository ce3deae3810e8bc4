import { type Arguments, lastUse } from "../config/arguments.ts";
import { checked } from "../config/config-error.ts";
import { oneOf } from "../config/scalars.ts";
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
