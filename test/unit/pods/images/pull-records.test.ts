import { expect, test } from "bun:test";
import { ImageFile } from "../../../../src/pods/images/image-file.ts";
import { PullRecords } from "../../../../src/pods/images/pull-records.ts";
import { realDisk } from "../../../../src/system/disk.ts";
import { silentLog } from "../../../../src/system/log.ts";
import { tempDir } from "../../../support/cleanup.ts";

const NAME = "registry.example/team/app:1";
const PULLED = {
  id: "sha256:1",
  repoTags: [NAME],
  repoDigests: [`registry.example/team/app@sha256:${"a".repeat(64)}`],
};
const LOADED = { ...PULLED, repoDigests: [] };
const SECRET = { auth: { username: "team", password: "right" }, secret: { uid: "uid-1" } };

/** As a new agent finds them. */
async function recordsIn(rootDir, policy?, allowlist?) {
  const file = new ImageFile({ settings: { rootDir }, disk: realDisk(), log: silentLog(), problems: { report() {} } });
  await file.load();
  const settings = { imagePullCredentialsVerificationPolicy: policy, preloadedImagesVerificationAllowlist: allowlist };
  return new PullRecords(settings, file);
}

async function pull(rootDir, login, local?) {
  const records = await recordsIn(rootDir);
  const end = await records.intend(NAME, local, [login]);
  records.notePulled(PULLED, login);
  await end(false);
}

test.each([
  [undefined, undefined, [true, true, false]],
  ["NeverVerify", undefined, [true, true, true]],
  ["AlwaysVerify", undefined, [false, true, false]],
  ["NeverVerifyAllowlistedImages", ["registry.example/team"], [false, true, false]],
  ["NeverVerifyAllowlistedImages", ["registry.example/team/app"], [true, true, false]],
  ["NeverVerifyAllowlistedImages", ["registry.example/*"], [true, true, false]],
])("under %p and %p, a preloaded, a public and a private image are open: %p", async (policy, allowlist, expected) => {
  const isOpen = async (login) => {
    const dir = tempDir("images");
    if (login) await pull(dir, login);
    return (await recordsIn(dir, policy, allowlist)).isOpen(NAME, PULLED);
  };
  expect(await Promise.all([undefined, { auth: undefined }, SECRET].map(isOpen))).toEqual(expected);
});

test("a preloaded image stays open once a Secret has pulled it too", async () => {
  const dir = tempDir("images");
  await pull(dir, SECRET, LOADED);
  expect((await recordsIn(dir)).isOpen(NAME, PULLED)).toBe(true);
});

test("an image that arrived just before a power cut is private, and one loaded in its place is not", async () => {
  const dir = tempDir("images");
  await (await recordsIn(dir)).intend(NAME, undefined, [SECRET]);
  const records = await recordsIn(dir);
  expect([PULLED, LOADED].map((image) => records.isOpen(NAME, image))).toEqual([false, true]);
  await records.prune(async () => [PULLED]);
  expect((await recordsIn(dir)).isOpen(NAME, PULLED)).toBe(false);
});

test("a damaged file opens no image that came from a registry", async () => {
  const dir = tempDir("images");
  await Bun.write(`${dir}/images.json`, '{"version":1,"pul');
  await (await recordsIn(dir)).prune(async () => []);
  const records = await recordsIn(dir);
  expect([PULLED, LOADED].map((image) => records.isOpen(NAME, image))).toEqual([false, true]);
});
