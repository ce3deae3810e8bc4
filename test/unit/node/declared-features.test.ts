import { expect, test } from "bun:test";
import { featuresPatch } from "../../../src/node/declared-features.ts";

const runtime = { handlers: [{ name: "", features: { userNamespaces: true } }], supplementalGroupsPolicy: true };

test("features are declared only to a server that knows the field", () => {
  expect(featuresPatch(runtime, undefined, 34, true).declaredFeatures).toBeUndefined();
  expect(featuresPatch(runtime, undefined, 36, true).declaredFeatures).toContain("GuaranteedQoSPodCPUResize");
});

test("what the server has dropped is not written again", () => {
  expect(featuresPatch(runtime, {}, 36, false)).toEqual({});
});

test("handlers that the runtime no longer has are removed", () => {
  const held = { runtimeHandlers: runtime.handlers };
  expect(featuresPatch({ ...runtime, handlers: [] }, held, 34, false)).toEqual({ runtimeHandlers: null });
});
