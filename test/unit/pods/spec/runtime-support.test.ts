import { expect, test } from "bun:test";
import { unsupportedByRuntime } from "../../../../src/pods/spec/runtime-support.ts";

test.each([
  ["1.7.24", false],
  ["v2.2.5", false],
  ["v2.3.0", true],
  ["2.10.1+ds1", true],
])("a stopSignal on containerd %s is let through: %p", (version, isSupported) => {
  const containers = [{ name: "main", lifecycle: { stopSignal: "SIGUSR1" } }];
  const runtime = { name: "containerd", version, handlers: [] };
  expect(unsupportedByRuntime({ spec: { containers } }, containers, runtime, "")).toEqual(
    isSupported ? undefined : expect.stringContaining("lifecycle.stopSignal"),
  );
});
