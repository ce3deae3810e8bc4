import { expect, test } from "bun:test";
import { parseKubeconfig } from "../../../src/config/kubeconfig.ts";

const parse = (cluster, moreUsers = "") =>
  parseKubeconfig(
    "/kubeconfig",
    Buffer.from(`current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://api.test", ${cluster}}}]
users:
- {name: u, user: {token: secret}}
${moreUsers}`),
  );

test("an empty entry that a template has left in a list is passed over", () => {
  expect(parse("", "-\n").user.token).toBe("secret");
});

test("an address as tls-server-name may stand in brackets", () => {
  expect(parse('tls-server-name: "[2001:db8::1]"').cluster.serverName).toBe("2001:db8::1");
});
