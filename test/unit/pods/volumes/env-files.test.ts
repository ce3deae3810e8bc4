import { expect, test } from "bun:test";
import { envFileValue } from "../../../../src/pods/volumes/env-files.ts";

test.each([
  ["A='one two'", "one two"],
  ["# note\n\n  A='$x \\n' # why\n", "$x \\n"],
  ["B='\nA=inside\n'\nA='two\nlines'", "two\nlines"],
  ["A='first'\r\nA='second'\r\n", "first"],
  ["A=plain=text\n", "plain=text"],
  ["A= # nothing\n", ""],
  ["AA='other'\n", undefined],
])("%j gives A the value %j", (text, value) => {
  expect(envFileValue(text, "A")).toBe(value);
});

test.each(["secret", "B ='secret'", "B='secret", "B='secret'x"])(
  "the line %j is refused by its number alone",
  (line) => {
    expect(() => envFileValue(`C='c'\n${line}\nA=a`, "A")).toThrow(/^line 2 is not NAME='value'$/);
  },
);
