/** Schemas for values that arrive as text, from a flag or from a file parsed with `scalars: "text"`. */
import * as v from "valibot";
import { InvalidValue, quote } from "../values/invalid.ts";
import { isRecord } from "../values/json.ts";
import { because } from "./config-error.ts";

export type Schema<T> = v.GenericSchema<unknown, T>;

/** Lets a parser from values/ serve as a step of a schema. */
export function parsedBy<In, Out>(parse: (input: In) => Out): v.RawTransformAction<In, Out> {
  return v.rawTransform<In, Out>(({ dataset, addIssue, NEVER }) => {
    try {
      return parse(dataset.value);
    } catch (error) {
      if (!(error instanceof InvalidValue)) throw error;
      addIssue({ message: because(error.fault, error.remedy) });
      return NEVER;
    }
  });
}

export const Text: Schema<string> = v.string(because("it is not a single value", "Write it as key: value."));

export function textAs<T>(parse: (text: string) => T): Schema<T> {
  return v.pipe(Text, parsedBy(parse));
}

export function listOf<T>(item: Schema<T>): Schema<T[]> {
  return v.array(item, because("it is not a list", 'Start each entry with "- ".'));
}

export const Mapping: Schema<Record<string, unknown>> = v.custom<Record<string, unknown>>(
  isRecord,
  because("it is not a mapping", "Write key: value lines, indented under it."),
);

export function parseBoolean(text: string): boolean {
  if (/^(true|t|yes|y|on|1)$/i.test(text)) return true;
  if (/^(false|f|no|n|off|0)$/i.test(text)) return false;
  throw new InvalidValue(`${quote(text)} is not a boolean`, "Write true or false.");
}

/** As Go's flags and YAML 1.1 spell one: also with a sign, in another base, or from a template as 50.0 or 1e+06. */
export function parseWholeNumber(text: string): number {
  const digits = text.replace(/^[+-]|(?<=\w)_(?=\w)/g, "").replace(/^0(?=[0-7]+$)/, "0o");
  if (!/^(\d{1,20}(\.0{0,2}|(\.\d{1,20})?e\+?\d\d?)?|0[box][\da-f]{1,50})$/i.test(digits)) return Number.NaN;
  return text.startsWith("-") ? 0 - Number(digits) : Number(digits);
}

export function integer(min: number, max: number): Schema<number> {
  return textAs((text) => {
    const number = parseWholeNumber(text);
    if (Number.isInteger(number) && number >= min && number <= max) return number;
    throw new InvalidValue(`${quote(text)} is not allowed`, `Give a whole number from ${min} to ${max}.`);
  });
}

export function oneOf<const T extends string>(...choices: T[]): Schema<T> {
  return textAs((text) => {
    const choice = choices.find((candidate) => candidate === text);
    if (choice !== undefined) return choice;
    throw new InvalidValue(`${quote(text)} is not known`, `Use one of ${choices.join(", ")}.`);
  });
}
