import { expect, test } from "bun:test";
import { learnRuntimeFacts } from "../../../../src/pods/runtime/runtime-facts.ts";
import type { Json } from "../../../support/api.ts";

function runtimeOf(runtimeName: string, runtimeVersion: string, config?: Json): Json {
  const status = { info: config ? { config: JSON.stringify(config) } : {}, features: {}, handlers: [] };
  return { call: async (method) => ({ Version: { runtimeName, runtimeVersion }, Status: status })[method] };
}

test.each([
  ["containerd", "1.6.20~ds1", {}, false],
  ["containerd", "v1.7.24", { enableCDI: false }, false],
  ["containerd", "v1.7.24", { enableCDI: true }, true],
  ["containerd", "v2.1.9", {}, true],
  ["cri-o", "1.34.0", undefined, true],
])("%s %s with %j has CDI: %p", async (name, version, config, cdi) => {
  const facts = await learnRuntimeFacts(runtimeOf(name, version, config), "cgroupfs", new AbortController().signal);
  expect(facts.cdi).toBe(cdi);
});
