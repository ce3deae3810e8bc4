import { expect, test } from "bun:test";
import { basename, dirname } from "node:path";
import { freeBlankLeases } from "../../../../src/pods/executor/cni-leases.ts";
import type { Json } from "../../../support/api.ts";

test("only the leases that stay blank are freed", async () => {
  const folder = "/var/lib/cni/networks/pods";
  const kept = { lock: "", "last_reserved_ip.0": "", "10.0.0.2": "abc\r\neth0", "10.0.0.3": "" };
  const disk = new Map(Object.entries({ ...kept, "10.0.0.4": "", "fd00::5": "\0\0\0" }));
  const files: Json = {
    list: async (path) => (path === folder ? [...disk.keys()] : path === dirname(folder) ? ["pods"] : []),
    sizeOf: async (path) => disk.get(basename(path))?.length,
    readTail: async (path) => disk.get(basename(path)),
    remove: async (path) => disk.delete(basename(path)),
  };
  // The plugin finishes writing one lease between the two looks.
  const clock: Json = {
    after(_, action) {
      disk.set("10.0.0.3", "def\r\neth0");
      queueMicrotask(action);
      return () => {};
    },
  };
  await freeBlankLeases(files, clock, new AbortController().signal);
  expect([...disk.keys()]).toEqual(Object.keys(kept));
});
