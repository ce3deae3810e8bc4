import { expect, test } from "bun:test";
import { statusPatch } from "../../../src/node/status.ts";

// The API server has this field only from 1.35, so the end-to-end tests cannot show it.
test("the features that a kubelet declared are removed, and that is not repeated", () => {
  const kubeletVersion = "v1.36.0+limpet.1";
  const observed = { facts: {}, usage: {}, capacity: {}, allocatable: {}, pressure: {}, ips: [], kubeletVersion };
  const patchAfter = (kubeletVersion) => {
    const held = { conditions: [], addresses: [], capacity: {}, allocatable: {}, nodeInfo: { kubeletVersion } };
    return statusPatch({ nodeName: "edge" }, observed, held, 0).status;
  };
  expect(patchAfter("v1.36.0").declaredFeatures).toBeNull();
  expect(patchAfter(kubeletVersion)).not.toHaveProperty("declaredFeatures");
});
