import { InvalidValue } from "./invalid.ts";

export const MAX_NESTING = 64;

/** Parses JSON that nests at most `MAX_NESTING` deep. An error never repeats the text, which may hold a secret. */
export function parseJson(text: string): unknown {
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch {
    throw new InvalidValue("it is not valid JSON");
  }
  checkNesting(value);
  return value;
}

function checkNesting(value: unknown, depth = 0): void {
  if (typeof value !== "object" || value === null) return;
  if (depth >= MAX_NESTING) throw new InvalidValue(`it nests deeper than the limit of ${MAX_NESTING} levels`);
  for (const child of Object.values(value)) checkNesting(child, depth + 1);
}

/** A struct's fields as Go's encoding/json finds them: in any letter case, the last one winning, and none that is null. */
export function goFields(value: unknown): unknown {
  if (!isRecord(value)) return value ?? {};
  const set = Object.entries(value).filter(([, field]) => field !== null);
  return Object.fromEntries(set.map(([name, field]) => [name.toLowerCase(), field]));
}

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}
