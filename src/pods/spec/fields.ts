/** The small schemas that a pod's parts are made of. */
import * as v from "valibot";
import { isRecord } from "../../values/json.ts";
import { parseQuantity } from "../../values/quantity.ts";

export const text = v.optional(v.string());
export const flag = v.optional(v.boolean());
export const Int = v.pipe(v.number(), v.integer());
export const int = v.optional(Int);

export function list<S extends v.GenericSchema>(item: S): v.OptionalSchema<v.ArraySchema<S, undefined>, undefined> {
  return v.optional(v.array(item));
}

/** Unlike `v.record`, this keeps a key such as "constructor", which a ConfigMap may have. Read it with `own`. */
export const Strings = v.custom<Record<string, string>>(
  (value) => isRecord(value) && Object.values(value).every((item) => typeof item === "string"),
  "Expected a mapping whose values are all text",
);

/** The same, for values that `item` takes as they are. */
export function byName<T>(item: v.GenericSchema<T>): v.GenericSchema<Record<string, T>> {
  return v.custom((value) => isRecord(value) && Object.values(value).every((each) => v.is(item, each)));
}

export function own<T>(record: Record<string, T> | undefined, key: string): T | undefined {
  return record && Object.hasOwn(record, key) ? record[key] : undefined;
}

function isQuantity(value: string): boolean {
  try {
    return parseQuantity(value) >= 0;
  } catch {
    return false;
  }
}

export const Quantity = v.pipe(
  v.union([v.string(), v.number()]),
  v.transform((value) => String(value)),
  v.check(isQuantity, "Expected a quantity such as 100m or 64Mi"),
);
export const Quantities = v.optional(v.record(v.string(), Quantity));
