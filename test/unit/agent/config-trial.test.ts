import { expect, test } from "bun:test";
import { hasReturned, untilTrialFails } from "../../../src/agent/config-trial.ts";

/** When the trial fails, if the last good settings work at the times that `works` says. */
async function failsAtSeconds(works) {
  let nowMs = 0;
  const clock = {
    after(delayMs, action) {
      nowMs += delayMs;
      queueMicrotask(action);
      return () => {};
    },
  };
  await untilTrialFails(async () => works(nowMs / 1000), clock, new AbortController().signal);
  return nowMs / 1000;
}

test("changed settings are given up after 65 s if the last good ones work", async () => {
  expect(await failsAtSeconds(() => true)).toBe(65);
});

test("changed settings stay through an outage, and get their grace after it", async () => {
  expect(await failsAtSeconds((seconds) => seconds > 86_400)).toBeWithin(86_400 + 45, 86_400 + 3700);
});

test("a link that is up only for a moment does not fail the trial", async () => {
  expect(await failsAtSeconds((seconds) => seconds < 30 || seconds > 1000)).toBeGreaterThan(1000);
});

test.each([
  [true, 1, [], true],
  [true, 1, ["runtime-unreachable"], false],
  [true, 1, ["runtime-not-set"], false],
  [false, 1, ["pod-network-not-ready"], true],
  [false, 0, ["pod-network-not-ready"], false],
  [false, 1, ["node-name-mismatch"], false],
])("Ready %p after %d renewals with the errors %j has returned: %p", (ready, renewals, codes, expected) => {
  const problems = codes.map((code) => ({ code, severity: "error" }));
  expect(hasReturned({ ready, heartbeat: { renewals }, problems })).toBe(expected);
});
