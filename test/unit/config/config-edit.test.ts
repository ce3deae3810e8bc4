import { expect, test } from "bun:test";
import { planChange } from "../../../src/cli/settings-change.ts";
import { parseArguments } from "../../../src/config/arguments.ts";
import { editsFor, withEdits } from "../../../src/config/config-edit.ts";
import { parseConfigFiles } from "../../../src/config/config-file.ts";
import { OPTIONS } from "../../../src/config/options.ts";
import { SETTING_FLAGS, settingsFrom } from "../../../src/config/settings.ts";

const system = { machine: { hostname: () => "edge" } };
const file = (bytes) => ({ path: "/etc/limpet/config.yaml", bytes: Buffer.from(bytes) });
const settingsOf = (text, flags) => settingsFrom(parseArguments(flags, SETTING_FLAGS), system, file(text));

function stored(text, ...flags) {
  const edits = editsFor(
    parseArguments(flags, SETTING_FLAGS),
    parseConfigFiles([file(text)]).values,
    settingsOf(text, flags),
  );
  return withEdits(Buffer.from(text), edits).toString();
}

// biome-ignore format: a case a line
test.each([
  ["", "--metered", "metered: true\n"],
  ["# only this", "--max-pods=7", "# only this\nmaxPods: 7\n"],
  ["---\n# nothing yet\n", "--metered", "---\n# nothing yet\nmetered: true\n"],
  ["maxPods:   7\r\n", "--metered", "maxPods:   7\r\nmetered: true\r\n"],
  ["# a\nmetered: no # b\n\n# c\nmaxPods:   7\n", "--metered", "# a\nmetered: true # b\n\n# c\nmaxPods:   7\n"],
  ["nodeLabels:\n  # why\n  v: 010\nport:  1\n", "--node-labels=k=null", 'nodeLabels:\n  # why\n  v: 010\n  k: "null"\nport:  1\n'],
  ["nodeLabels: a=b\n", "--node-labels=c=d", "nodeLabels:\n  a: b\n  c: d\n"],
  ["nodeLabels:\nport:  1\n", "--node-labels=c=d", "nodeLabels:\n  c: d\nport:  1\n"],
  ["logging:\n  format: json\n", "--v=4", "logging:\n  format: json\n  verbosity: 4\n"],
  ["staticPodPath: /m\nport:  1\n", "--pod-manifest-path=", "port:  1\n"],
  ["maxPods:   7   # same\n", "--max-pods=7", "maxPods:   7   # same\n"],
  ['{"maxPods": 7}', "--metered", '{\n  "maxPods": 7,\n  "metered": true\n}\n'],
  ['{"nodeLabels": {"v": 1.10}}', "--metered", '{\n  "nodeLabels": {\n    "v": 1.10\n  },\n  "metered": true\n}\n'],
  ['{"maxPods": 7}', "--max-pods=7", '{"maxPods": 7}'],
  ["---\n---\nmaxPods: 7\n---\n# end\n", "--metered", "---\n---\nmaxPods: 7\nmetered: true\n---\n# end\n"],
  ["  maxPods: 7\n", "--metered", "maxPods: 7\nmetered: true\n"],
])("%j with %s becomes %j", (text, flag, expected) => expect(stored(text, flag)).toBe(expected));

const changed = (bytes, ...flags) => {
  const disk = { read: async () => bytes, list: async () => [] };
  return planChange(parseArguments(flags, SETTING_FLAGS), { ...system, disk }, "/c.yaml");
};

// Each character here stands for one byte.
// biome-ignore format: a case a line
test.each([
  ["# caf\xe9\nport: 1\n", "--metered", "# caf\xe9\nport: 1\nmetered: true\n"],
  ["port: 1 # \x93\xe0\xa0\x85\r\n", "--port=2", "port: 2 # \x93\xe0\xa0\x85\r\n"],
  ["# \xfc\n", "--pod-manifest-path=/é", "# \xfc\nstaticPodPath: /\xc3\xa9\n"],
  ["  # \xfc\n  staticPodPath: /\xe2\x82\xac\n", "--metered", "# \xfc\nstaticPodPath: /\xe2\x82\xac\nmetered: true\n"],
  ['{"staticPodPath": "/\xe9\\u00e9"}', "--metered", '{\n  "staticPodPath": "/\xe9\xc3\xa9",\n  "metered": true\n}\n'],
  ['{"staticPodPath": "/\xc3\xa9"}', "--pod-manifest-path=/é", '{"staticPodPath": "/\xc3\xa9"}'],
  ["\xef\xbb\xbfport: 1\n", "--port=2", "\xef\xbb\xbfport: 2\n"],
])("the bytes of %j outlast %s", async (text, flag, expected) => {
  expect((await changed(Buffer.from(text, "latin1"), flag)).bytes.toString("latin1")).toBe(expected);
});

test("a file in UTF-16 becomes UTF-8, but only if it is edited", async () => {
  const bytes = Buffer.from("\ufeff# café\n", "utf16le");
  expect((await changed(bytes)).bytes).toBe(bytes);
  expect((await changed(bytes, "--metered")).bytes.toString()).toBe("# café\nmetered: true\n");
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
