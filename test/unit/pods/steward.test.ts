import { expect, test } from "bun:test";
import { Steward } from "../../../src/pods/eviction/eviction-manager.ts";
import { silentLog } from "../../../src/system/log.ts";
import type { Amount } from "../../../src/system/machine.ts";

/** Whether pods are held to be under disk pressure, with a threshold of 1000 free inodes. */
async function diskPressureWith(inodes: Amount): Promise<boolean> {
  const oneTurn = new AbortController();
  const context = {
    settings: {
      rootDir: "/limpet",
      systemReserved: { memoryBytes: 0 },
      kubeReserved: { memoryBytes: 0 },
      evictionHard: { "nodefs.inodesFree": { kind: "amount", amount: 1000 } },
    },
    system: {
      machine: { usage: async () => ({ disk: { bytes: { total: 100, available: 50 }, inodes } }) },
      clock: { monotonicMs: () => 0, after: () => oneTurn.abort() },
    },
    host: { sizeOf: async () => 0, writeFile: async () => {} },
    monitor: { state: { kind: "unknown" } },
    log: silentLog(),
  };
  const manager = { pressure: undefined };
  await new Steward(context, manager, {}).guardResources(oneTurn.signal).catch(() => {});
  return manager.pressure.disk;
}

test("a file system that does not count inodes, such as btrfs, is never short of them", async () => {
  expect(await diskPressureWith({ total: 5000, available: 0 })).toBe(true);
  expect(await diskPressureWith({ total: 0, available: 0 })).toBe(false);
});
