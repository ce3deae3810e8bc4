import { expect, test } from "bun:test";
import * as fc from "fast-check";
import { parse, stringify } from "yaml";
import { parseManifest } from "../../../src/pods/sources/manifest.ts";
import { lostEnd } from "../../../src/values/lost-end.ts";
import { SEEDED } from "../../support/fuzz.ts";

const HEAD = `apiVersion: v1
kind: Pod
metadata:
  name: logger # The harbour's
spec:
  volumes:
  - name: data
    emptyDir: {}
  containers:
  - name: main
    image: registry.example/logger:12
    workingDir: /data
    env:
    - name: A
      value: one
    - name: B
      value: two
    volumeMounts:
    - name: data
      mountPath: /data
`;
const ENDS = {
  "a field": "  hostname: gateway\n  terminationGracePeriodSeconds: 300\n",
  "a list": "    args:\n    - --port\n    - --quiet\n    - --quiet\n",
  "a script": "    command:\n    - |\n      cd /data\n      mkdir out\n      exec logger\n",
  "a container": "  - name: side\n    image: side:1\n    workingDir: /side\n",
};

const EDITS: [string, string][] = [
  ["logger:12", "logger:13"],
  ["harbour's", "quay's"],
  ["    workingDir: /data\n", ""],
  ["    - name: A\n      value: one\n", ""],
  ["    env:\n", "    # Its settings\n\n    env:\n"],
  ["    volumeMounts:\n", "    imagePullPolicy: Never\n    volumeMounts:\n"],
  ["spec:\n", "spec:\n  hostNetwork: true\n"],
  ["value: two", 'value: "two"'],
  ["  hostname: gateway\n", ""],
  ["- --port", "- --address"],
  ["      mkdir out\n", ""],
  ["side:1", "side:2"],
];

const lost = (good: string, now: string): string[] => lostEnd(Buffer.from(good), Buffer.from(now));

function uidOf(text: string): string | undefined {
  try {
    return parseManifest(Buffer.from(text), "file", "node").metadata.uid;
  } catch {
    return undefined;
  }
}

/** A file whose last line lacks only its newline has lost nothing. */
function believedCuts(good: string, edited: string): string[] {
  const cuts = Array.from(edited.slice(0, -1), (_, length) => edited.slice(0, length));
  return cuts.filter((cut) => uidOf(cut) && lost(good, cut).length === 0);
}

test.each(Object.entries(ENDS))("an edit of a manifest that ends in %s is believed, and no cut of it is", (_, end) => {
  const good = HEAD + end;
  const check = (edits: typeof EDITS): void => {
    const edited = edits.reduce((text, [from, to]) => text.replace(from, to), good);
    expect([uidOf(edited), lost(good, edited)]).toEqual([expect.any(String), []]);
    expect(believedCuts(good, edited)).toEqual([]);
  };
  fc.assert(fc.property(fc.subarray(EDITS), check), { ...SEEDED, numRuns: Math.ceil(SEEDED.numRuns / 100) });
});

test.each([
  ["a shorter last value", "a: 1\nb: 8080\n", "a: 1\nb: 80\n"],
  ["a new last field, with no newline", "a: 1\n", "a: 1\nb: 2"],
  ["a new last value, in a file that never had a newline", "a: 1", "a: 2"],
  ["another last item", "a:\n- x\n- y\n", "a:\n- x\n- z\n"],
  ["a renamed last item", "a:\n- name: x\n  b: 1\n", "a:\n- name: z\n  b: 1\n"],
  [
    "another source for its last volume",
    "a:\n- name: x\n  emptyDir: {}\n",
    "a:\n- name: x\n  hostPath:\n    path: /x\n",
  ],
  ["no status", "spec:\n  a: 1\nstatus: {}\n", "spec:\n  a: 1\n"],
  ["three dots and a comment", "a: 1\nb: 2\n", "a: 1\n... # meant\n# yes\n"],
  ["less between brackets", "a: [x, y]\n", "a: [x]\n"],
  ["less in JSON", '{"a": 1, "b": 2}', '{"a": 1}'],
  ["another order", "a: 1\nb: 2\n", "b: 2\na: 1\n"],
  ["fewer last fields, and three dots", "a: 1\nb: 2\n", "a: 1\n...\n"],
])("a file with %s is believed", (_, good, now) => {
  expect(lost(good, now)).toEqual([]);
});

test("no cut is believed of a manifest that a tool has sorted, or turned from JSON into YAML", () => {
  const good = HEAD + ENDS["a field"];
  expect(believedCuts(good, stringify(parse(good), { sortMapEntries: true }))).toEqual([]);
  expect(believedCuts(`${JSON.stringify(parse(good))}\n`, good)).toEqual([]);
});

test("what is lost is named by its field, and never by a value", () => {
  expect(lost("a:\n  b:\n  - x\n  - secret\n  c: 1\nd: 2\n", "a:\n  b:\n  - x\n")).toEqual(["a.b", "a.c", "d"]);
});
