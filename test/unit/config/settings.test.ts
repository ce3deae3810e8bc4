import { describe, expect, test } from "bun:test";
import { parseArguments } from "../../../src/config/arguments.ts";
import { proxyFromEnvironment } from "../../../src/config/proxy-settings.ts";
import { loadSettings, SETTING_FLAGS } from "../../../src/config/settings.ts";
import { describe as explain } from "../../../src/problems/problem.ts";

const FILE = "/etc/limpet/config.yaml";
const KUBELET = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";

function load(file, ...flags) {
  const read = async () =>
    file === undefined ? Promise.reject(Object.assign(new Error(), { code: "ENOENT" })) : Buffer.from(file);
  return loadSettings(parseArguments(flags, SETTING_FLAGS), {
    disk: { read, list: async () => [] },
    machine: { hostname: () => "Edge-01\n" },
    env: {},
  });
}

const refusal = (...args) =>
  load(...args).then(
    () => "accepted",
    (error) => explain(error.problem),
  );

describe("settings", () => {
  test("have the documented defaults with no file", async () => {
    expect(await load(undefined)).toMatchObject({
      nodeName: "edge-01",
      kubeconfig: "/var/lib/limpet/kubeconfig",
      certDir: "/var/lib/limpet/pki",
      healthzBindAddress: "127.0.0.1",
      healthzPort: 10248,
      readOnlyPort: 0,
      heartbeatMs: 10_000,
      containerRuntimeEndpoint: undefined,
    });
  });

  test("come from flags before the file, and from the file before defaults", async () => {
    const file = "healthzPort: 1\nmetered: yes\nrootDir: state\nnodeLabels: {a: b}";
    expect(await load(file, "--healthz-port", "2", "--node-labels=c=d", "--node_labels=e=")).toMatchObject({
      healthzPort: 2,
      heartbeatMs: 20_000,
      certDir: "/etc/limpet/state/pki",
      nodeLabels: { c: "d", e: "" },
    });
    expect((await load(file, "--metered=false")).heartbeatMs).toBe(10_000);
  });

  test.each(["root-dir", "cert-dir", "kubeconfig", "config", "pod-logs-dir", "address", "healthz-port"])(
    "refuse an empty --%s, and do not take the default for it",
    async (flag) => {
      for (const words of [[`--${flag}=`], [`--${flag}`, ""]]) {
        expect(await refusal("rootDir: /srv/limpet", ...words)).toContain(`--${flag}: it is empty. Give a value`);
      }
    },
  );

  test("are taken back by an empty flag where there may be none", async () => {
    const file = "bootstrapKubeconfig: a\nstaticPodPath: b\nhostnameOverride: c\nclusterDomain: d\nnodeIP: 192.0.2.7";
    const flags = ["bootstrap-kubeconfig", "pod-manifest-path", "hostname-override", "cluster-domain", "node-ip"];
    expect(await load(file, "--resolv-conf=", ...flags.map((flag) => `--${flag}=`))).toMatchObject({
      bootstrapKubeconfig: undefined,
      staticPodPath: undefined,
      nodeName: "edge-01",
      clusterDomain: "",
      nodeIP: [],
      resolvConf: "",
    });
  });

  test("keep a label's value as it was typed", async () => {
    const { nodeLabels } = await load("nodeLabels:\n  version: 1.10\n  rack: 007\n  wet: no\n  empty:\n");
    expect(nodeLabels).toEqual({ version: "1.10", rack: "007", wet: "no", empty: "" });
  });

  test("take taints as objects or as text", async () => {
    const { registerWithTaints } = await load("registerWithTaints:\n- {key: a, effect: NoSchedule}\n- b=c:NoExecute");
    expect(registerWithTaints).toEqual([
      { key: "a", effect: "NoSchedule" },
      { key: "b", value: "c", effect: "NoExecute" },
    ]);
  });

  test.each([
    ["node-labels: a=b", `${FILE}: node-labels: unknown key. Did you mean nodeLabels?`],
    ["podManifestPath: /x", "Did you mean staticPodPath?"],
    ["logging: {fromat: json}", "logging.fromat: unknown key. Did you mean logging.format?"],
    ["metered: true\nmetered: false", `${FILE}: line 2: the key "metered" stands twice. Keep one.`],
    ["metered: maybe", `${FILE}: metered: "maybe" is not a boolean. Write true or false.`],
    ["execTimeout: 20", '"20" is not a duration. Give a number with a unit'],
    ["nodeLabels: [a]", `${FILE}: nodeLabels: it is not a mapping`],
    ["nodeLabels: {app.kubernetes.io/component: x}", "may not give itself the label app.kubernetes.io/component"],
    ["registerWithTaints: [{key: a, effect: Never}]", 'registerWithTaints[0]: "Never" is not a taint effect'],
    ["systemReserved: {memory: 1GB}", 'systemReserved.memory: "1GB" is not a quantity'],
    ["evictionHard: {memory.free: 1Mi}", "it is not a signal"],
    ["hostnameOverride: my_pi", '"my_pi" is not a node name'],
    ["metered:\u00a0true\nhealthzPort: 1", "line 1: "],
    ["```yaml\nmetered: true\n```", "line 1: "],
    ['// ours\n{"metered": true}', "line 1: "],
    ["imageGCLowThresholdPercent: 90", "imageGCLowThresholdPercent: 90 is above the high threshold of 85. Raise"],
    ["imageGCHighThresholdPercent: 70", "imageGCHighThresholdPercent: 70 is below the low threshold of 80. Lower"],
    ["kind: Config", "This looks like a kubeconfig"],
    ["a: 1\n---\nb: 2", "several documents"],
    [
      `${KUBELET}authentication: {anonymous: {enabled: true}}`,
      "authentication.anonymous.enabled: it cannot be honoured",
    ],
    [`${KUBELET}cpuManagerPolicy: static`, "cpuManagerPolicy: it cannot be honoured"],
  ])("refuse %j", async (file, message) => expect(await refusal(file)).toContain(message));

  test("from a KubeletConfiguration treat Go's zero as unset, and list the fields that have no effect", async () => {
    const settings = await load(
      `${KUBELET}nodeStatusUpdateFrequency: 0s\nsyncFrequency: 1m\ncontainerRuntimeEndpoint: ""\nhealthzPort: 7`,
    );
    expect(settings).toMatchObject({ nodeStatusUpdateFrequency: 10_000, healthzPort: 7, ignored: ["syncFrequency"] });
    expect(settings.containerRuntimeEndpoint).toBeUndefined();
  });
});

describe("devices", () => {
  test("takes a list of globs, or one alone, and has no flag", async () => {
    const { devices } = await load(
      "devices:\n  example.com/a: [/dev/serial/by-id/*, /dev/ttyS0]\n  example.com/b: /dev/i2c-1",
    );
    expect(devices).toEqual({
      "example.com/a": ["/dev/serial/by-id/*", "/dev/ttyS0"],
      "example.com/b": ["/dev/i2c-1"],
    });
    expect(SETTING_FLAGS).not.toContainKey("devices");
  });

  test.each([
    ["[/dev/ttyS0]", "it is not a mapping"],
    ["{serial: [/dev/ttyS0]}", "Write it like example.com/serial"],
    ["{example.com/a: []}", "example.com/a needs a list of absolute paths"],
    ["{example.com/a: [ttyS0]}", "example.com/a needs a list of absolute paths"],
    ["{example.com/a: [/**/tty]}", 'without "**"'],
    [`{example.com/a: [${Array(65).fill("/dev/x")}]}`, "over 64 paths"],
  ])("refuses a mistake (%#)", async (value, why) => {
    const said = await refusal(`devices: ${value}`);
    expect([said.includes(`${FILE}: devices`), said]).toEqual([true, expect.stringContaining(why)]);
  });
});

describe("the proxy from the environment", () => {
  test.each([
    ["api.example.com", "", true],
    ["localhost", "", false],
    ["127.8.0.1", "", false],
    ["[::1]", "", false],
    ["api.example.com", "*", false],
    ["api.example.com", "other.com, EXAMPLE.com", false],
    ["example.com", ".example.com", true],
    ["example.com", "*.example.com", true],
    ["api.example.com", "*.example.com", false],
    ["badexample.com", "example.com", true],
    ["example.com", "example.com:6443", false],
    ["example.com", "example.com:443", true],
    ["10.1.2.3", "10.0.0.0/8", false],
    ["10.1.2.3", "10.0.0.0/99", true],
    ["example.com", "10.0.0.0/8", true],
    ["[2001:db8::1]", "2001:db8:0::1", false],
    ["[2001:db8::1]", "[2001:db8::1]:6443", false],
  ])("for %s with NO_PROXY=%j is used: %p", (host, NO_PROXY, used) => {
    const proxy = proxyFromEnvironment(new URL(`https://${host}:6443`), { HTTPS_PROXY: "proxy:3128", NO_PROXY });
    expect(proxy?.href).toBe(used ? "http://proxy:3128/" : undefined);
  });

  test("is the upper-case variable first, and never HTTP_PROXY", () => {
    const chosen = (env) => proxyFromEnvironment(new URL("https://api.example"), env)?.host;
    expect([
      chosen({ HTTPS_PROXY: "a", https_proxy: "b" }),
      chosen({ https_proxy: "b" }),
      chosen({ HTTP_PROXY: "c" }),
    ]).toEqual(["a", "b", undefined]);
  });
});

test.each([
  ["127.0.0.1", "loopback"],
  ["0:0::1", "loopback"],
  ["::ffff:127.0.0.2", "loopback"],
  ["169.254.3.4", "link-local"],
  ["FE80::1%eth0", "link-local"],
  ["224.0.0.1", "multicast"],
  ["192.0.2.7,ff02::1", "multicast"],
])("--node-ip=%s is refused as a %s address, as by the kubelet", async (addresses, kind) => {
  expect(await refusal(undefined, `--node-ip=${addresses}`)).toMatch(new RegExp(`--node-ip.* is a ${kind} address`));
});
