import { expect, test } from "bun:test";
import { AwaitedImages } from "../../../../src/pods/images/awaited-images.ts";

const GRACE_MS = 120_000;

/** What is awaited long after each of these Jobs has run a pod with its image, one after the other. */
function awaitedAfter(jobs: Record<string, string>) {
  const clock = { nowMs: 0, monotonicMs: () => clock.nowMs };
  const awaited = new AwaitedImages(clock, { state: { awaited: [] }, save() {} }, GRACE_MS);
  for (const [name, image] of Object.entries(jobs)) {
    const creationTimestamp = new Date(clock.nowMs).toISOString();
    const metadata = { creationTimestamp, ownerReferences: [{ kind: "Job", name }] };
    awaited.update([{ metadata, spec: { containers: [{ name: "main", image }] } }], []);
    awaited.update([], []);
    clock.nowMs += 10 * GRACE_MS;
  }
  return awaited.list();
}

test("a CronJob's image is awaited between its runs", () => {
  expect(awaitedAfter({ "backup-29970000": "backup:1", "backup-29970020": "backup:1" })).toEqual(["backup:1"]);
});

test("a CronJob's image is no longer awaited once it has run another version", () => {
  expect(awaitedAfter({ "backup-29970000": "backup:1", "backup-29970020": "backup:2" })).toEqual(["backup:2"]);
});

test("the image of a Job that runs once is not awaited", () => {
  expect(awaitedAfter({ "migrate-2": "migrate:1" })).toEqual([]);
});
