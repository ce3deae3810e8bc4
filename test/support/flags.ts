/** The flags and variables of the test commands. A bad one ends the run with exit code 2. */
import { type ParseArgsOptionsConfig, parseArgs } from "node:util";

export function refuse(why: string): never {
  console.error(why);
  process.exit(2);
}

export function readFlags<T extends ParseArgsOptionsConfig>(
  options: T,
  usage: string,
): ReturnType<typeof parseArgs<{ options: T }>>["values"] {
  try {
    return parseArgs({ options }).values;
  } catch (error) {
    return refuse(`${(error as Error).message}\n${usage}`);
  }
}

/** `name` is the flag or variable that `text` was given for. */
export function wholeNumber(name: string, text: string): number {
  if (/^[1-9]\d{0,8}$/.test(text)) return Number(text);
  return refuse(`${name}: ${JSON.stringify(text)} is not a whole number from 1 to 999999999`);
}
