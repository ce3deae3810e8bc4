import { describe, expect, test } from "bun:test";
import * as fc from "fast-check";
import { stringify } from "yaml";
import { parseArguments } from "../../../src/config/arguments.ts";
import { ConfigError } from "../../../src/config/config-error.ts";
import { parseConfigFiles } from "../../../src/config/config-file.ts";
import { parseKubeconfig } from "../../../src/config/kubeconfig.ts";
import { OPTIONS } from "../../../src/config/options.ts";
import { loadSettings, SETTING_FLAGS } from "../../../src/config/settings.ts";
import { damaged, expectQuickRefusal, forAll, HOSTILE, misshapen, resultOrRefusal } from "../../support/fuzz.ts";

const FILE = "/etc/limpet/file.yaml";
const parseConfigFile = (path, bytes) => parseConfigFiles([{ path, bytes }]);
const SECRET = "hunter2hunter2";

const CONFIG = {
  rootDir: "state",
  metered: true,
  healthzPort: 1234,
  execTimeout: "1m30s",
  nodeIP: ["192.0.2.7"],
  nodeLabels: { site: "lab", firmware: "1.10" },
  registerWithTaints: [{ key: "a", value: "b", effect: "NoSchedule" }, "c:NoExecute"],
  systemReserved: { cpu: "100m", memory: "64Mi" },
  evictionHard: { "memory.available": "5%" },
  logging: { format: "json" },
};
const KUBELET_CONFIG = {
  ...{ kind: "KubeletConfiguration", apiVersion: "kubelet.config.k8s.io/v1beta1", clusterDNS: ["10.96.0.10"] },
  authentication: { anonymous: { enabled: false }, x509: { clientCAFile: "/ca.crt" } },
  ...{ authorization: { mode: "Webhook" }, featureGates: { A: true }, syncFrequency: "0s" },
  ...{ cpuManagerPolicy: "none", tlsMinVersion: "VersionTLS12" },
};
const kubeconfigOf = (user) => ({
  ...{ apiVersion: "v1", kind: "Config", "current-context": "c" },
  contexts: [{ name: "c", context: { cluster: "k", user: "u" } }],
  clusters: [
    {
      name: "k",
      cluster: {
        ...{ server: "https://cluster.test:6443/prefix", "certificate-authority": "ca.crt" },
        "proxy-url": `http://me:${SECRET}@proxy.test:3128`,
        extensions: [{ name: "client.authentication.k8s.io/exec", extension: { retries: 3 } }],
      },
    },
  ],
  users: [{ name: "u", user }],
});
const KUBECONFIG = kubeconfigOf({
  ...{ token: SECRET, "client-certificate": "node.crt", "client-key-data": SECRET, as: "edge", "as-groups": ["g"] },
  exec: {
    ...{ apiVersion: "client.authentication.k8s.io/v1", command: "./plugin", interactiveMode: "Never" },
    ...{ args: [SECRET], env: [{ name: "A", value: SECRET }] },
  },
});

/** The ways in which tools and editors write one document. */
const saved = fc
  .tuple(
    fc.constantFrom(
      (value) => JSON.stringify(value),
      (value) => JSON.stringify(value, null, "\t"),
      (value) => stringify(value),
      (value) => `# a comment\n---\n${stringify(value, { indent: 4, indentSeq: false })}...\n`,
      (value) => stringify(value, { collectionStyle: "flow", defaultStringType: "QUOTE_SINGLE" }),
    ),
    fc.constantFrom("\n", "\r\n"),
    fc.constantFrom(
      (text) => Buffer.from(text),
      (text) => Buffer.from(`\uFEFF${text}`),
      (text) => Buffer.from(`\uFEFF${text}`, "utf16le"),
      (text) => Buffer.from(`\uFEFF${text}`, "utf16le").swap16(),
    ),
  )
  .map(
    ([write, newline, encode]) =>
      (value) =>
        encode(write(value).replaceAll("\n", newline)),
  );

function expectReadOrRefused(parse, bytes) {
  const result = resultOrRefusal(ConfigError, () => parse(FILE, bytes));
  if (!(result instanceof ConfigError)) return result;
  const { message, remedy } = result.problem;
  expect(message).toStartWith(FILE);
  expect(message).not.toMatch(/[\p{Cc}]|Invalid type|\[object /u);
  expect(remedy).not.toBe("");
  return result;
}

describe.each([
  ["a config file", parseConfigFile, CONFIG],
  ["a KubeletConfiguration", parseConfigFile, KUBELET_CONFIG],
  ["a kubeconfig", parseKubeconfig, KUBECONFIG],
])("%s", (_, parse, sound) => {
  test("means the same however it was saved", () => {
    const expected = parse(FILE, Buffer.from(JSON.stringify(sound)));
    return forAll(saved, (save) => expect(parse(FILE, save(sound))).toEqual(expected));
  });

  test("with damaged bytes is read, or refused with its name and a remedy", () =>
    forAll(fc.oneof(damaged(stringify(sound)), damaged(JSON.stringify(sound))), (bytes) =>
      expectReadOrRefused(parse, bytes),
    ));

  test("with any value in any place is read or refused, and shows no secret", () =>
    forAll(misshapen(sound), (value) => {
      const result = expectReadOrRefused(parse, Buffer.from(JSON.stringify(value)));
      expect(JSON.stringify(result.problem ?? "")).not.toContain(SECRET);
      expect({}.a).toBeUndefined();
    }));
});

test("a kubeconfig that is not valid YAML never has its text repeated", () =>
  forAll(damaged(stringify(KUBECONFIG)), (bytes) => {
    const { problem } = expectReadOrRefused(parseKubeconfig, bytes);
    if (problem?.message.includes(": line ")) expect(JSON.stringify(problem)).not.toContain(SECRET);
  }));

test("a plugin's arguments arrive as they were written, whatever they look like", () => {
  const word = fc.oneof(
    fc.string({ unit: "grapheme" }),
    fc.constantFrom("1.10", "010", "1e3", "no", "null", "~", "0x1f"),
  );
  return forAll(fc.tuple(fc.array(word), saved), ([args, save]) => {
    const exec = { apiVersion: "client.authentication.k8s.io/v1", command: "plugin", args };
    expect(parseKubeconfig(FILE, save(kubeconfigOf({ exec }))).user.exec.args).toEqual(args);
  });
});

test("any value of any flag is taken, or refused by the flag's name", () => {
  const flags = fc.constantFrom(...[...OPTIONS.values()].flatMap(({ flag }) => flag || []));
  const parts = fc.constantFrom(..."=,:<%/.-01e", "a", "cpu", "memory.available", "Mi", "s", "NoSchedule", "__proto__");
  const system = {
    disk: { list: async () => [], read: () => Promise.reject(Object.assign(new Error("missing"), { code: "ENOENT" })) },
    env: {},
    machine: { hostname: () => "edge" },
  };
  return forAll(fc.tuple(flags, fc.oneof(fc.string(), fc.string({ unit: parts }))), async ([flag, value]) => {
    const result = await loadSettings(parseArguments([`--${flag}=${value}`], SETTING_FLAGS), system).catch((e) => e);
    if (!(result instanceof Error)) return expect(result.heartbeatMs).toBeGreaterThan(0);
    expect(result).toBeInstanceOf(ConfigError);
    expect(result.message).toStartWith("--");
  });
});

test.each(Object.keys(HOSTILE))("a file of %s is refused quickly", (name) => {
  const [text, reason] = HOSTILE[name];
  for (const parse of [parseConfigFile, parseKubeconfig]) {
    expectQuickRefusal(ConfigError, () => parse(FILE, Buffer.from(text)), reason);
  }
});
