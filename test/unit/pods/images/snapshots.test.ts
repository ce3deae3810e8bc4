import { expect, test } from "bun:test";
import { Snapshots } from "../../../../src/pods/images/snapshots.ts";

test("a check that fails holds no pod back, and fails each flush until it has worked", async () => {
  const { signal } = new AbortController();
  let isBroken = true;
  const containerd = {
    call: async () => ({}),
    snapshots: async () => (isBroken ? Promise.reject(new Error("input/output error")) : []),
  };
  const file = { state: {}, save: async () => {} };
  const snapshots = new Snapshots({
    bootId: "this boot",
    log: { warn() {} },
    runtime: { call: async () => ({ filesystems: [] }) },
    leases: { containerd },
    file,
    stopping: signal,
  });
  await snapshots.untilChecked(signal);
  await expect(snapshots.flush(signal)).rejects.toThrow("input/output error");
  isBroken = false;
  await snapshots.flush(signal);
  expect(file.state.flushed).toEqual({ bootId: "this boot", snapshots: [] });
});
