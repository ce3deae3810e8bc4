import { expect, test } from "bun:test";
import { basename, dirname } from "node:path";
import { removeDamagedCniFiles } from "../../../../src/pods/executor/cni-cache.ts";
import type { Json } from "../../../support/api.ts";

test("only the unreadable CNI files of the one sandbox are removed", async () => {
  const kept = {
    "results/pods-abc-lo": "{}",
    "results/pods-abcd-eth0": "",
    "results/pods-def-eth0": "",
    "networks/abc": "",
  };
  const damaged = { "results/pods-abc-eth0": "", "results/other-abc-net1": '{"kind":', "flannel/abc": "\0\0\0" };
  const disk = new Map(Object.entries({ ...kept, ...damaged }).map(([path, text]) => [`/var/lib/cni/${path}`, text]));
  const files: Json = {
    list: async (folder) => [...disk.keys()].filter((path) => dirname(path) === folder).map((path) => basename(path)),
    sizeOf: async (path) => disk.get(path)?.length,
    readTail: async (path) => disk.get(path),
    remove: async (path) => disk.delete(path),
  };
  expect([await removeDamagedCniFiles(files, "abc"), await removeDamagedCniFiles(files, "abc")]).toEqual([true, false]);
  expect([...disk.keys()]).toEqual(Object.keys(kept).map((path) => `/var/lib/cni/${path}`));
});
