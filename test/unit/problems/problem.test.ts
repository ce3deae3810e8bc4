import { describe, expect, test } from "bun:test";
import { at, checked } from "../../../src/config/config-error.ts";
import { listOf, textAs } from "../../../src/config/scalars.ts";
import { CATALOGUE } from "../../../src/problems/catalogue.ts";
import { describeWithCode, problem, problemOf } from "../../../src/problems/problem.ts";
import { InvalidValue } from "../../../src/values/invalid.ts";
import { checkNodeLabel } from "../../../src/values/labels.ts";

function problemFrom(work) {
  try {
    work();
  } catch (error) {
    return error.problem;
  }
}

test("an error that limpet did not foresee is not blamed on the server", () => {
  expect(problemOf(new TypeError("x is undefined"))).toMatchObject({
    code: "internal-error",
    message: "x is undefined",
  });
});

test.each([
  ['"a. b" is odd', "Look. Then run: ls .", "Look. Then run: ls ."],
  ['"a. b" is odd', undefined, "Correct it."],
])("the fault %j and the remedy %j stay apart, whatever their full stops", (fault, given, remedy) => {
  const parse = () => {
    throw new InvalidValue(fault, given);
  };
  expect(problemFrom(() => at("--flag", parse))).toMatchObject({ message: `--flag: ${fault}`, remedy });
  expect(problemFrom(() => checked("key", listOf(textAs(parse)), ["x"]))).toMatchObject({
    message: `key[0]: ${fault}`,
    remedy,
  });
});

describe("a remedy that ends in a command", () => {
  test("has no full stop in the catalogue", () => {
    const commands = Object.values(CATALOGUE).flatMap(
      ({ remedy }) => /: ((?:sudo|kube\w+|\w+ctl|limpet|ip|apt) .*)$/.exec(remedy)?.[1] ?? [],
    );
    expect(commands.length).toBeGreaterThan(8);
    expect(commands.filter((command) => command.endsWith("."))).toEqual([]);
  });

  test("ends the line, and the code comes before it", () => {
    const found = problemFrom(() => at("--node-labels", () => checkNodeLabel("node-role.kubernetes.io/edge", "yes")));
    expect(describeWithCode(found)).toMatch(/ \[config-invalid\]\. .*: kubectl label node NAME \S+edge=yes$/);
    expect(describeWithCode(problem("dns-failed", "no name", "Mend it."))).toBe("no name. Mend it. [dns-failed]");
  });
});
