import { expect, test } from "bun:test";
import { parseImageName } from "../../../../src/pods/spec/image-name.ts";

const HEX = "a".repeat(64);

test.each([
  ["app", "docker.io", "library/app"],
  ["index.docker.io/app:1", "docker.io", "library/app"],
  ["registry-1.docker.io/me/app", "registry-1.docker.io", "me/app"],
  ["Registry/app", "Registry", "app"],
  ["localhost:5000/a__b/c--d.e", "localhost:5000", "a__b/c--d.e"],
  ["[2001:DB8::1]:5000/app", "[2001:DB8::1]:5000", "app"],
  [`r.example/app:V1@sha256:${HEX}`, "r.example", "app"],
])("%s is on %s, as %s", (image, registry, repository) => {
  expect(parseImageName(image)).toMatchObject({ registry, repository });
});

test.each([
  "/app",
  "app/",
  "team//app",
  "team/../app",
  "a___b",
  "app-",
  "r.example/App",
  "-r.example/app",
  "https://r.example/app",
  "app:1\n",
  "app@sha256:0123456789abcdef0123456789abcdef",
  `app@md5:${HEX}`,
  `r.example/${"a".repeat(256)}`,
  HEX,
])("%j is no image's name", (image) => {
  expect(parseImageName(image)).toBeUndefined();
});
