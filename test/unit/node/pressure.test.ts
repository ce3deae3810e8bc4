import { expect, test } from "bun:test";
import { scarceNow } from "../../../src/node/pressure.ts";
import type { Amount } from "../../../src/system/machine.ts";

test("a file system that does not count inodes, such as btrfs, is never short of them", () => {
  const scarceWith = (inodes: Amount): string[] =>
    scarceNow(
      { memoryBytes: undefined, pids: undefined, disk: { bytes: { total: 100, available: 50 }, inodes } },
      {},
      { "nodefs.inodesFree": { kind: "amount", amount: 1000 } },
    );
  expect([scarceWith({ total: 5000, available: 0 }), scarceWith({ total: 0, available: 0 })]).toEqual([["inodes"], []]);
});
