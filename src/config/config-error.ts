import * as v from "valibot";
import { ProblemError } from "../problems/problem.ts";
import type { Disk } from "../system/disk.ts";
import { codeOf, reasonOf } from "../system/errors.ts";
import { InvalidValue } from "../values/invalid.ts";
import { MAX_FILE_BYTES } from "../values/yaml.ts";

/** Bad usage or configuration: exit code 2. `where` names the flag, or the file and field. */
export class ConfigError extends ProblemError {
  constructor(where: string, what: string, remedy: string) {
    super("config-invalid", `${where}: ${what}`, remedy);
  }
}

const USUAL_REMEDY = "Correct it.";

/** valibot's issues have no room for a remedy. */
const remedies = new WeakMap<v.BaseIssue<unknown>, string | undefined>();

/** The message of a schema's rule, with its remedy. */
export function because(fault: string, remedy: string | undefined): (issue: v.BaseIssue<unknown>) => string {
  return (issue) => {
    remedies.set(issue, remedy);
    return fault;
  };
}

/** Runs a parser from values/, and says where its input came from if that is bad. */
export function at<T>(where: string, parse: () => T): T {
  try {
    return parse();
  } catch (error) {
    throw error instanceof InvalidValue ? new ConfigError(where, error.fault, error.remedy ?? USUAL_REMEDY) : error;
  }
}

/** Checks a value against a schema whose every rule has a message of its own: valibot's default quotes the value. */
export function checked<T>(where: string, schema: v.GenericSchema<unknown, T>, value: unknown): T {
  const result = v.safeParse(schema, value, { abortEarly: true, message: because("it is missing", "Add it.") });
  if (result.success) return result.output;
  const [issue] = result.issues;
  const steps = issue.path?.map(({ key }) => (typeof key === "number" ? `[${key}]` : `.${String(key)}`)) ?? [];
  throw new ConfigError(
    (where + steps.join("")).replace(": .", ": "),
    issue.message,
    remedies.get(issue) ?? USUAL_REMEDY,
  );
}

export async function readConfigFile(disk: Disk, where: string, path: string): Promise<Buffer> {
  try {
    return await disk.read(path, MAX_FILE_BYTES);
  } catch (error) {
    const remedy =
      codeOf(error) === "EFBIG"
        ? "Check that it is the right file, or shorten it."
        : "Check the path and its permissions.";
    const refusal = new ConfigError(where, `cannot read ${path}: ${reasonOf(error)}`, remedy);
    throw Object.assign(refusal, { cause: error });
  }
}
