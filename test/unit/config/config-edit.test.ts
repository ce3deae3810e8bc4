import { expect, test } from "bun:test";
import { parseArguments } from "../../../src/config/arguments.ts";
import { editsFor, withEdits } from "../../../src/config/config-edit.ts";
import { parseConfigFiles } from "../../../src/config/config-file.ts";
import { OPTIONS } from "../../../src/config/options.ts";
import { resolve } from "../../../src/config/resolve.ts";
import { SETTING_FLAGS } from "../../../src/config/settings.ts";
import { planChange } from "../../../src/config/settings-change.ts";

const system = { env: {}, machine: { hostname: () => "edge" } };
const file = (bytes) => ({ path: "/etc/limpet/config.yaml", bytes: Buffer.from(bytes) });
function settingsOf(text, flags) {
  const written = { args: parseArguments(flags, SETTING_FLAGS), config: file(text), dropIns: [] };
  return resolve({ written, stored: [], defaultRoot: "/state" }, { hostname: "edge" });
}

function stored(text, ...flags) {
  const edits = editsFor(parseArguments(flags, SETTING_FLAGS), parseConfigFiles([file(text)]), settingsOf(text, flags));
  return withEdits(Buffer.from(text), edits).toString();
}

// biome-ignore format: a case a line
test.each([
  ["", "--metered", "metered: true\n"],
  ["# only this", "--max-pods=7", "# only this\n\nmaxPods: 7\n"],
  ["---\n# nothing yet\n", "--metered", "# nothing yet\n---\nmetered: true\n"],
  ["maxPods:   7\r\n", "--metered", "maxPods: 7\nmetered: true\n"],
  ["# a\nmetered: no # b\n\n# c\nmaxPods: 7\n", "--metered", "# a\nmetered: true # b\n\n# c\nmaxPods: 7\n"],
  ["nodeLabels:\n  # why\n  v: 010\n", "--node-labels=k=null", 'nodeLabels:\n  # why\n  v: 010\n  k: "null"\n'],
  ["nodeLabels: a=b\n", "--node-labels=c=d", "nodeLabels:\n  a: b\n  c: d\n"],
  ["nodeLabels:\nport: 1\n", "--node-labels=c=d", "nodeLabels:\n  c: d\nport: 1\n"],
  ["logging:\n  format: json\n", "--v=4", "logging:\n  format: json\n  verbosity: 4\n"],
  ["staticPodPath: /m\nport: 1\n", "--pod-manifest-path=", "port: 1\n"],
  ["containerRuntimeEndpoint: /s\n", "--container-runtime-endpoint=", 'containerRuntimeEndpoint: ""\n'],
  ["maxPods:   7   # same\n", "--max-pods=7", "maxPods:   7   # same\n"],
  ['{"maxPods": 7}', "--metered", '{ "maxPods": 7, "metered": true }\n'],
  ['{"nodeLabels": {"v": 1.10}}', "--v=4", '{ "nodeLabels": { "v": 1.10 }, "logging": { "verbosity": 4 } }\n'],
  ['{"maxPods": 7}', "--max-pods=7", '{"maxPods": 7}'],
  ["---\n---\nmaxPods: 7\n---\n", "--metered", "---\nmaxPods: 7\nmetered: true\n"],
  ["  maxPods: 7\n", "--metered", "maxPods: 7\nmetered: true\n"],
])("%j with %s becomes %j", (text, flag, expected) => expect(stored(text, flag)).toBe(expected));

const changed = (bytes, ...flags) => {
  const disk = { read: async () => bytes, list: async () => [] };
  return planChange(parseArguments(flags, SETTING_FLAGS), { ...system, disk }, "/c.yaml");
};

const utf16 = () => Buffer.from("\ufeff# café\n", "utf16le");
test.each([
  ["UTF-16LE", utf16()],
  ["UTF-16BE", utf16().swap16()],
])("a file in %s becomes UTF-8, but only if it is edited", async (_, bytes) => {
  expect((await changed(bytes)).bytes).toBe(bytes);
  expect((await changed(bytes, "--metered")).bytes.toString()).toBe("# café\n\nmetered: true\n");
});

test("a key that an empty flag removes is not said to be in the file", async () => {
  const { summary } = await changed(Buffer.from("clusterDomain: a\n"), "--cluster-domain=", "--metered");
  expect(summary).toBe("/c.yaml has metered.\n/c.yaml has no clusterDomain.\n");
});

test("a taint is added to those of the file", () => {
  const text = stored("registerWithTaints: [a=1:NoSchedule, b:NoExecute]", "--register-with-taints=a=2:NoSchedule");
  expect(settingsOf(text, []).registerWithTaints).toEqual([
    { key: "a", value: "2", effect: "NoSchedule" },
    { key: "b", effect: "NoExecute" },
  ]);
});

test("the comments among the file's taints stay", () => {
  const text = stored("registerWithTaints:\n# why\n- a:NoSchedule # keep\n", "--register-with-taints=b:NoSchedule");
  expect(text).toMatch(/# why\n.*key: a.*# keep\n.*key: b/s);
});

test("a value is not replaced if another setting is its alias", async () => {
  const change = changed(Buffer.from("maxPods: &n 3\npodPidsLimit: *n\n"), "--max-pods=9");
  await expect(change).rejects.toThrow("/c.yaml: podPidsLimit: it is an alias");
});

test.each(["", "{}", "{ port: 9 }"])("every kind of setting means in the file %j what it meant as a flag", (text) => {
  const flags = [
    ...["--kubeconfig=relative/k", "--api-servers=a:1,b:2", "--rotate-certificates=false", "--exec-timeout=1m"],
    ...["--hostname-override=1234", "--node-ip=::,0.0.0.0", "--node-labels=v=1.10,e=", "--oom-score-adj=-5"],
    ...[
      "--system-reserved=cpu=100m",
      "--eviction-hard=memory.available<5%",
      "--resolv-conf=",
      "--client-ca-file=/a: b",
    ],
    ...["--allowed-unsafe-sysctls=net.*", "--container-log-max-size=1Mi", "--provider-id=null", "--cluster-dns="],
  ];
  const values = (settings) => JSON.stringify([...OPTIONS.keys()].map((key) => settings[key]));
  expect(values(settingsOf(stored(text, ...flags), []))).toBe(values(settingsOf(text, flags)));
});

const KUBELETS = "kind: KubeletConfiguration\n";

test.each(["", KUBELETS])("a duration of zero keeps its meaning in the file %j", (text) => {
  const durations = [...OPTIONS].filter(
    ([key, { flag, kind }]) => flag && kind.placeholder === "DURATION" && !/Timeout$/.test(key),
  );
  for (const [key, { flag }] of [
    ...durations,
    ["streamingConnectionIdleTimeout", { flag: "streaming-connection-idle-timeout" }],
  ]) {
    const flags = [`--${flag}=0s`];
    expect(Math.abs(settingsOf(stored(text, ...flags), [])[key] - settingsOf(text, flags)[key]), key).toBeLessThan(1);
  }
});

test.each([
  ["--max-pods=0", { maxPods: 0 }],
  ["--container-runtime-endpoint=", { declinesPods: true }],
])("%s is stored in limpet's file, and not in one where it would mean the default", (flag, expected) => {
  expect(settingsOf(stored("", flag), [])).toMatchObject(expected);
  expect(() => stored(KUBELETS, flag)).toThrow(`${flag.split("=")[0]}: a KubeletConfiguration would take`);
});

test("an empty --address is not stored", () => {
  expect(() => stored("address: 192.0.2.7\n", "--address=")).toThrow("--address: it is empty");
});
