import { expect, test } from "bun:test";
import { afterFailure, chooseCredential } from "../../../src/identity/choice.ts";

const NOW = 1_000_000;
const FAILURES = {
  resting: { sinceMs: 0, retryAtMs: NOW + 1, wasRefused: true },
  rested: { sinceMs: 0, retryAtMs: NOW, wasRefused: true },
  unreached: { sinceMs: 0, retryAtMs: NOW + 1, wasRefused: false },
};

// A candidate is `fresh`, has one of those failures, or is in use with a verdict. The most wanted is on the left.
test.each([
  ["", "none"],
  ["fresh fresh", "use 0"],
  ["rested fresh", "use 1"],
  ["resting rested", "use 0"],
  ["accepted fresh", "keep 0"],
  ["untried fresh", "keep 0"],
  ["fresh accepted", "test 0"],
  ["fresh untried", "test 0"],
  ["rested accepted", "test 0"],
  ["resting accepted", "keep 1"],
  ["unreached accepted", "keep 1"],
  ["resting fresh accepted", "test 1"],
  ["rejected", "keep 0"],
  ["fresh rejected", "use 0"],
  ["rejected fresh", "use 1"],
  ["unreached rejected", "use 0"],
  ["rejected rested", "test 1"],
  ["rejected resting", "keep 0"],
  ["resting rejected", "use 0"],
])("of the candidates [%s], the choice is: %s", (row, wanted) => {
  const states = row.split(" ").filter(Boolean);
  const candidates = states.map((state, at) => ({ key: `${at}`, state }));
  const inUse = candidates.find(({ state }) => ["accepted", "untried", "rejected"].includes(state));
  const failures = new Map(candidates.map(({ key, state }) => [key, FAILURES[state]]));
  const active = inUse && { key: inUse.key, verdict: inUse.state };
  const { action, candidate } = chooseCredential(candidates, { active, failures }, NOW);
  expect([action, candidate?.key].join(" ").trim()).toBe(wanted);
});

// Each row has the seconds at which a credential fails, and the seconds of its last rest.
test.each([
  ["a first refusal", true, [0], 20],
  ["refusals for 400 s", true, [0, 200, 400], 100],
  ["refusals for an hour", true, Array.from({ length: 13 }, (_, at) => at * 300), 600],
  ["a refusal long after the last", true, [0, 200, 400, 900], 20],
  ["an outage of any length", false, [0, 200, 400], 20],
])("the rest after %s", (_, isRefusal, times, restS) => {
  const failure = times.reduce((last, atS) => afterFailure(last, isRefusal, atS * 1000), undefined);
  expect(failure.retryAtMs / 1000 - times.at(-1)).toBe(restS);
});
