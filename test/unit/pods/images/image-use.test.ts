import { expect, test } from "bun:test";
import { ImageUse } from "../../../../src/pods/images/image-use.ts";

const imageOf = (tag, id = tag) => ({ id, repoTags: [tag], repoDigests: [] });

function device() {
  const use = new ImageUse({ state: { started: [], containers: [] }, save() {} });
  const told = [];
  use.changed.subscribe(({ message }) => told.push(message));
  const start = (image, metadata = {}, id = image) =>
    use.noteStart(
      { metadata: { namespace: "default", name: "app", labels: {}, ...metadata } },
      { name: "main", image },
      imageOf(image, id),
    );
  return { use, told, start };
}

const ofDeployment = (hash, creationTimestamp) => ({
  name: `app-${hash}-x`,
  creationTimestamp,
  labels: { "pod-template-hash": hash },
  ownerReferences: [{ kind: "ReplicaSet", name: `app-${hash}` }],
});

test("a Deployment's update and its rollback are told once each, however its pods restart", () => {
  const { told, start } = device();
  for (const [image, hash, createdAt] of [
    ["app:1", "aaa", "1"],
    ["app:2", "bbb", "2"],
    ["app:1", "aaa", "1"],
    ["app:2", "bbb", "2"],
    ["app:1", "aaa", "3"],
  ])
    start(image, ofDeployment(hash, createdAt));
  expect(told).toEqual([
    'Container main starts with image "app:1" (app:1), which is new on the device',
    'Container main starts with image "app:2" (app:2), in place of "app:1" (app:1)',
    'Container main starts with image "app:1" (app:1), in place of "app:2" (app:2)',
  ]);
});

test("new content under the same tag is told", () => {
  const { told, start } = device();
  for (const id of ["sha256:aa", "sha256:bb"]) start("app:latest", {}, id);
  expect(told[1]).toEndWith('"app:latest" (bb), in place of "app:latest" (aa)');
});

test("one pod after another with the same image is told only the first time", () => {
  const { told, start } = device();
  for (let run = 0; run < 1000; run++) start("task:1", { name: `task-${run}` });
  expect(told).toHaveLength(1);
});

test.each([
  ["once a later version of it is in use", ["app:1", "app:2"], "app:2", true],
  ["not if it has never run", ["app:0"], "app:0", false],
  ["not by the version that pods were rolled back to", ["app:0", "app:1", "app:0"], "app:0", false],
  ["not by another application", ["app:1", "db:1"], "db:1", false],
])("an image is superseded %s", (_, started, inUse, isSuperseded) => {
  const { use, start } = device();
  for (const image of started) start(image);
  expect(use.isSuperseded(imageOf("app:1"), [imageOf(inUse)])).toBe(isSuperseded);
});
