import { expect, test } from "bun:test";
import { loginsInSecret, parseDockerConfig } from "../../../../src/pods/images/docker-config.ts";
import { loginsFor } from "../../../../src/pods/images/keyring.ts";
import { parseImageName } from "../../../../src/pods/spec/image-name.ts";
import { base64 } from "../../../support/kubeconfig.ts";

/** The keys whose logins are tried, in order. */
function tried(image, keys) {
  const auths = Object.fromEntries(keys.map((key) => [key, { auth: base64(`user:${key}`) }]));
  const logins = parseDockerConfig(JSON.stringify({ auths }), false);
  return loginsFor(parseImageName(image), [logins]).map(({ password }) => password);
}

test.each([
  ["r.example/team/pre", "r.example/team/prefix", true],
  ["r.example/team/", "r.example/team/app", true],
  ["r.example/team/", "r.example/team", false],
  ["r.example/team/app:1", "r.example/team/app:1", false],
  ["https://r.example/v2/", "r.example/app", true],
  ["http://r.example/v1/team", "r.example/team/app", true],
  ["r.example/v2", "r.example/v2app", true],
  ["r.example/v2", "r.example/app", false],
  ["https://me@r.example/?a#b", "r.example/app", true],
  ["r.example/team%2Fapp", "r.example/team/app", true],
  ["*.example", "r.example/app", true],
  ["r*.example", "registry.example/app", true],
  ["*.example", "eu.r.example/app", false],
  ["r.example", "r.example.test/app", false],
  ["r.example", "r.example:5000/app", false],
  ["r.example.*", "r.example:5000/app", false],
  ["r.example:*", "r.example:5000/app", false],
  ["[::1]:5000", "[::1]:5000/app", true],
  ["https://index.docker.io/v1/", "busybox", true],
  ["docker.io/library", "busybox", true],
  ["docker.io", "index.docker.io/me/app", true],
  ["docker.io", "localhost/app", false],
])("a login for %s is tried for %s: %p", (key, image, expected) => {
  expect(tried(image, [key])).toEqual(expected ? [key] : []);
});

test("the most specific login is tried first, however its key is written", () => {
  const keys = ["https://*.example/v2/", "https://r.example/v2/", "r.example/a"];
  expect(tried("r.example/app", keys)).toEqual(keys.toReversed());
});

test("the login for index.docker.io serves only where no other does", () => {
  expect(tried("me/app", ["index.docker.io", "docker.io/me"])).toEqual(["docker.io/me"]);
});

test("an auth with no password in it is refused, and not shown", () => {
  const config = JSON.stringify({ auths: { "r.example": { auth: base64("hunter2") } } });
  expect(() => parseDockerConfig(config, false)).toThrow(/^an "auth" is not USERNAME:PASSWORD in base64$/);
});

test("a token that is not text does not spoil the password beside it", () => {
  const config = JSON.stringify({ auths: { "r.example": { password: "hunter2", identitytoken: false } } });
  expect(parseDockerConfig(config, false)["r.example"].password).toBe("hunter2");
});

test("a pull secret's type says which key holds its logins", () => {
  const logins = (name) => ({ "r.example": { username: name } });
  const binary = {
    ".dockerconfigjson": base64(JSON.stringify({ auths: logins("new") })),
    ".dockercfg": base64(JSON.stringify(logins("old"))),
  };
  expect(loginsInSecret({ binary, type: "kubernetes.io/dockerconfigjson" })).toEqual(logins("new"));
  expect(loginsInSecret({ binary, type: "kubernetes.io/dockercfg" })).toEqual(logins("old"));
  expect(() => loginsInSecret({ binary, type: "Opaque" })).toThrow("its type");
});
