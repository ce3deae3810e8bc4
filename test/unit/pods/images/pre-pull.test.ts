import { expect, test } from "bun:test";
import { nodeImagesOf } from "../../../../src/pods/images/node-images.ts";
import { parsePrePull } from "../../../../src/pods/images/pre-pull.ts";

test("the annotation may be a YAML block, and a wrong name costs no other", () => {
  expect(parsePrePull("app:1,\r\n  db\n,app:1,")).toEqual({ images: ["app:1", "db:latest"], fault: undefined });
  expect(parsePrePull("App,db:2")).toEqual({ images: ["db:2"], fault: `"App" is not an image's name` });
});

test("images past the hundredth are left out, and that is said", () => {
  const { images, fault } = parsePrePull(Array.from({ length: 101 }, (_, at) => `app:${at}`).join());
  expect([images.length, fault]).toEqual([100, expect.stringContaining("over 100")]);
});

test("the Node lists a pre-pulled image however small it is", () => {
  const image = (name, sizeBytes) => ({
    id: name,
    repoTags: [`docker.io/library/${name}:1`],
    repoDigests: [],
    sizeBytes,
  });
  const listed = nodeImagesOf([image("large", 9), image("medium", 5), image("small", 1)], 2, ["small:1"]);
  expect(listed.map(({ sizeBytes }) => sizeBytes)).toEqual([1, 9]);
});
