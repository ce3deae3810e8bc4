import { describe, expect, test } from "bun:test";
import { createPrivateKey } from "node:crypto";
import { mkdir } from "node:fs/promises";
import { createServer } from "node:http";
import { join } from "node:path";
import { parse } from "yaml";
import { Agent } from "../../support/agent.ts";
import { sharedCluster } from "../../support/cluster.ts";
import { base64, certificateUser, kubeconfigText } from "../../support/kubeconfig.ts";
import { listen } from "../../support/ports.ts";
import { plainEnv, run } from "../../support/process.ts";
import { program } from "../../support/tools.ts";

const cluster = await sharedCluster();
const { name, tokens } = cluster.takeTokenNode();
const [token] = tokens;
const ec = await cluster.ca.issueNode(name);
const rsa = await cluster.ca.issueNode(name, { keyType: "rsa" });
const plain = cluster.kubeconfig({ token });
const keyAs = ({ key }, type) => createPrivateKey(key).export({ type, format: "pem" });
const byFile = (file) => cluster.kubeconfig({ "client-certificate": file, "client-key": file });
const at = (fields) => kubeconfigText({ server: cluster.server, ...fields }, { token });
const admin = join(cluster.dir, "admin.pem");
const AS_NODE = {
  as: `system:node:${name}`,
  "as-groups": ["edge", "system:nodes"],
  "as-user-extra": { site: ["a", "b"] },
};
const handTyped = `# the pump house
current-context: "edge"   # the only one
defaults: &tls {certificate-authority-data: ${base64(cluster.ca.cert)}}
clusters:
  -   name: 'prod'
      cluster:
          <<: *tls
          server: ${cluster.server}/
          disable-compression: yes
  - {name: broken, cluster: {certificate-authority: /nowhere}}
preferences: {}
users:
- name: me
  user:
    token: stale
    token: >-
      ${token}
contexts: [{name: edge, context: {cluster: prod, user: me, namespace: default}}]
`;

async function both(files) {
  const device = await Agent.prepare(undefined, { name });
  await mkdir(join(device.rootDir, "sub dir"));
  for (const [file, content] of Object.entries(files)) await Bun.write(join(device.rootDir, file), content);
  const kubectl = [await program("kubectl"), `--kubeconfig=${device.kubeconfigFile}`, "get", "--raw", "/api"];
  return {
    kubectl: await run(kubectl, { env: plainEnv() }),
    once: await device.run(["--once"]),
    file: device.kubeconfigFile,
  };
}

describe("what kubectl accepts, limpet accepts", () => {
  test.each(
    Object.entries({
      "typed by hand, with anchors, a repeated key and a broken unused entry": { kubeconfig: handTyped },
      "saved on Windows": { kubeconfig: `\uFEFF${plain.replaceAll("\n", "\r\n")}` },
      "redirected by PowerShell, in UTF-16": { kubeconfig: Buffer.from(`\uFEFF${plain}`, "utf16le") },
      "JSON indented with tabs": { kubeconfig: JSON.stringify(parse(plain), null, "\t") },
      "between document markers": { kubeconfig: `---\n${plain}...\n` },
      "base64 wrapped over lines": {
        kubeconfig: at({ "certificate-authority-data": base64(cluster.ca.cert).replace(/.{64}/g, "$&\n") }),
      },
      "a relative CA file with comments": {
        kubeconfig: at({ "certificate-authority": "sub dir/ca.crt" }),
        "sub dir/ca.crt": `# ours\n${cluster.ca.cert}`,
      },
      "a server by name": {
        kubeconfig: cluster.kubeconfig({ token }, { server: `https://localhost:${cluster.port}` }),
      },
      "insecure-skip-tls-verify": { kubeconfig: at({ "insecure-skip-tls-verify": true }) },
      "a server with doubled slashes": {
        kubeconfig: cluster.kubeconfig({ token }, { server: `${cluster.server}/%2F/` }),
      },
      "no context, and no names": {
        kubeconfig: JSON.stringify({
          clusters: [{ cluster: parse(plain).clusters[0].cluster }],
          users: [{ user: { token } }],
        }),
      },
      "a token beside keys and a plugin that are not used": {
        kubeconfig: cluster.kubeconfig({
          token,
          "client-key": "kubeconfig",
          "client-key-data": base64(ec.key),
          exec: { apiVersion: "client.authentication.k8s.io/v1", command: "ask", interactiveMode: "Always" },
        }),
      },
      "an administrator who impersonates the node, in several groups": {
        kubeconfig: cluster.kubeconfig({ "client-certificate": admin, "client-key": admin, ...AS_NODE }),
      },
      "a token file with a line end": { kubeconfig: cluster.kubeconfig({ tokenFile: "token" }), token: `${token}\r\n` },
      "key and certificate in one CRLF file": {
        kubeconfig: byFile("both.pem"),
        "both.pem": (ec.key + ec.cert).replaceAll("\n", "\r\n"),
      },
      "a SEC1 key after its parameters": {
        kubeconfig: byFile("both.pem"),
        "both.pem": `${ec.cert}-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n${keyAs(ec, "sec1")}`,
      },
      "an RSA key in PKCS#1": {
        kubeconfig: cluster.kubeconfig(certificateUser({ cert: rsa.cert, key: keyAs(rsa, "pkcs1") })),
      },
    }),
  )("%s", async (_, files) => {
    const { kubectl, once } = await both(files);
    expect([kubectl.exitCode, kubectl.stderr]).toEqual([0, ""]);
    expect([once.exitCode, once.stdout]).toEqual([
      0,
      expect.stringMatching(new RegExp(`authentication .* system:node:${name}`)),
    ]);
  });
});

test.each([
  ["no user", undefined, []],
  ["a user who impersonates", [{ name: "u", user: AS_NODE }], ["edge", "system:nodes"]],
])("over plain HTTP with %s, limpet sends what kubectl sends", async (_, users, groups) => {
  const sent = {};
  const proxy = createServer(({ headers, rawHeaders }, reply) => {
    sent[headers["user-agent"].split("/")[0]] = rawHeaders.filter((_, at) =>
      /^impersonate-group$/i.test(rawHeaders[at - 1]),
    );
    reply.writeHead(403, { connection: "close" }).end();
  });
  const clusters = [{ name: "c", cluster: { server: `http://127.0.0.1:${await listen(proxy)}` } }];
  const contexts = [{ name: "c", context: { cluster: "c", user: users && "u" } }];
  await both({ kubeconfig: JSON.stringify({ clusters, users, contexts, "current-context": "c" }) });
  proxy.close();
  expect(sent).toMatchObject({ kubectl: groups, limpet: groups });
});

describe("what kubectl refuses, limpet refuses with the file, the field and the fix", () => {
  test.each([
    [
      cluster.kubeconfig({ token }, { "certificate-authority": "ca" }),
      "clusters[0].cluster: it has both certificate-authority and",
    ],
    [
      cluster.kubeconfig({ token }, { "insecure-skip-tls-verify": true }),
      "clusters[0].cluster: it has both a CA and insecure",
    ],
    [
      at({ "certificate-authority-data": base64("junk") }),
      "clusters[0].cluster.certificate-authority-data: it holds no whole PEM",
    ],
    [
      cluster.kubeconfig(certificateUser({ cert: ec.cert, key: rsa.key })),
      "users[0].user.client-key-data: the certificate does not belong",
    ],
    [byFile("missing.pem"), "users[0].user.client-certificate: cannot read"],
    [
      plain.replace("current-context: test", "current-context: prod"),
      'current-context: there is no "prod" in contexts. Use one of "test".',
    ],
    [plain.replace("      token:", "\ttoken:"), "line 11: a tab is used to indent"],
    [plain.replace("token: ", 'token: "'), "line "],
  ])("%#", async (kubeconfig, message) => {
    const { kubectl, once, file } = await both({ kubeconfig });
    expect(kubectl.exitCode).toBe(1);
    expect([once.exitCode, once.stderr]).toEqual([2, expect.stringContaining(`${file}: ${message}`)]);
    expect(once.stdout + once.stderr).not.toContain(token);
  });
});
