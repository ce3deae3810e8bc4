import { describe, expect, test } from "bun:test";
import { type AdmitAttributes, admit } from "../../../../src/pods/admission/predicates.ts";
import { parseManifest } from "../../../../src/pods/sources/manifest.ts";
import { environmentOf, expand } from "../../../../src/pods/spec/environment.ts";
import { parseImageName, pullPolicyOf } from "../../../../src/pods/spec/image-name.ts";
import { outageToleranceSeconds } from "../../../../src/pods/spec/placement.ts";
import { podRequest } from "../../../../src/pods/spec/resources.ts";
import { containerSecurity } from "../../../../src/pods/spec/security.ts";
import { unsupportedFields } from "../../../../src/pods/spec/unsupported.ts";
import type { Json } from "../../../support/api.ts";
import { base64 } from "../../../support/kubeconfig.ts";
import { box, podOf } from "../examples.ts";

const main = (fields: Json): Json => ({ containers: [box("main", fields)] });
const asking = (requests: Json): Json => ({ resources: { requests } });
const allocatable = { cpu: 1000, memory: 100 << 20, "ephemeral-storage": 1 << 30, pods: 2 };

describe("admission", () => {
  const attributes: AdmitAttributes = {
    ...{ nodeName: "n", labels: { zone: "a", cores: "4" }, taints: [], allocatable, strictGroups: false },
    pressure: { memory: false, disk: false, pids: false },
    others: [
      podOf(main({ ...asking({ cpu: "600m" }), ports: [{ containerPort: 1, hostPort: 80, hostIP: "10.0.0.1" }] })),
    ],
  };
  const requiring = (...nodeSelectorTerms: Json[]): Json => ({
    affinity: { nodeAffinity: { requiredDuringSchedulingIgnoredDuringExecution: { nodeSelectorTerms } } },
  });
  const term = (key: string, operator: string, ...values: string[]): Json => ({
    matchExpressions: [{ key, operator, values }],
  });
  const port = (fields: Json): Json => main({ ports: [{ containerPort: 80, ...fields }] });
  const tainted = (effect: string): Json => ({ taints: [{ key: "k", value: "v", effect }] });
  const lowOnMemory = { pressure: { ...attributes.pressure, memory: true } };

  // biome-ignore format: a pod and its verdict a line
  test.each<[string, Json, string | undefined, Json]>([
    ["a request that just fits", main(asking({ cpu: "400m" })), undefined, {}],
    ["too much CPU", main(asking({ cpu: "401m" })), "OutOfcpu", {}],
    ["a limit that stands for its request", main({ resources: { limits: { memory: "101Mi" } } }), "OutOfmemory", {}],
    ["too much disk", main(asking({ "ephemeral-storage": "2Gi" })), "OutOfephemeral-storage", {}],
    ["one pod too many", {}, "OutOfpods", { others: [podOf(), podOf()] }],
    ["a selector on a label that only objects have", { nodeSelector: { constructor: "x" } }, "NodeAffinity", {}],
    ["one term of two that holds", requiring(term("zone", "In", "b"), term("cores", "Gt", "3")), undefined, {}],
    ["NotIn on a label that is absent", requiring(term("rack", "NotIn", "1")), undefined, {}],
    ["Lt on a label that is no number", requiring(term("zone", "Lt", "9")), "NodeAffinity", {}],
    ["an empty term", requiring({}), "NodeAffinity", {}],
    ["another node's name", requiring({ matchFields: [{ key: "metadata.name", operator: "In", values: ["m"] }] }), "NodeAffinity", {}],
    ["a host port on every address", port({ hostPort: 80 }), "NodePorts", {}],
    ["the same on the host's network", { hostNetwork: true, ...port({}) }, "NodePorts", {}],
    ["that port on another address", port({ hostPort: 80, hostIP: "10.0.0.2" }), undefined, {}],
    ["that port for UDP", port({ hostPort: 80, protocol: "UDP" }), undefined, {}],
    ["a NoExecute taint", {}, "TaintToleration", tainted("NoExecute")],
    ["one that is tolerated", { tolerations: [{ key: "k", value: "v" }] }, undefined, tainted("NoExecute")],
    ["a NoSchedule taint", {}, undefined, tainted("NoSchedule")],
    ["a best-effort pod when memory is low", {}, "Evicted", lowOnMemory],
    ["one with a request", main(asking({ memory: "1Mi" })), undefined, lowOnMemory],
    ["strict groups on a runtime without them", { securityContext: { supplementalGroupsPolicy: "Strict" } }, "SupplementalGroupsPolicyNotSupported", {}],
    ["a network sysctl on the host's network", { hostNetwork: true, securityContext: { sysctls: [{ name: "net/ipv4/tcp_syncookies", value: "1" }] } }, "SysctlForbidden", {}],
  ])("%s", (_, spec, reason, differences) => {
    expect(admit(podOf(spec), { ...attributes, ...differences })?.reason).toBe(reason);
  });

  test("an init container's request counts with the sidecars before it, and no others", () => {
    const cpu = (name: string, amount: string, restartPolicy?: string): Json =>
      box(name, { ...asking({ cpu: amount }), restartPolicy });
    const initContainers = [cpu("a", "100m", "Always"), cpu("b", "500m"), cpu("c", "200m", "Always")];
    expect(podRequest(podOf({ initContainers, containers: [cpu("d", "50m")], overhead: { cpu: "1m" } }), "cpu")).toBe(
      601,
    );
  });
});

// biome-ignore format: a field a line
test.each<[string, Json]>([
  ["spec.volumes[0].csi (the driver d)", { volumes: [{ name: "v", csi: { driver: "d" } }] }],
  ["spec.volumes[0].projected.sources[0].fromTheFuture", { volumes: [{ name: "v", projected: { sources: [{ fromTheFuture: { path: "p" } }] } }] }],
  ["spec.volumes[0].emptyDir.medium", { volumes: [{ name: "v", emptyDir: { medium: "HugePages" } }] }],
  ["spec.hostUsers: false beside a namespace of the host's", { hostUsers: false, hostPID: true }],
  ["spec.resources.limits[hugepages-2Mi]", { resources: { limits: { "hugepages-2Mi": "2Mi" } } }],
  ["spec.resourceClaims", { resourceClaims: [{ name: "gpu" }] }],
  ["spec.containers[0].resources.limits[kubernetes.io/gpu]", main({ resources: { limits: { "kubernetes.io/gpu": 1 } } })],
  ["spec.containers[0].restartPolicy", main({ restartPolicy: "Sometimes" })],
  ["spec.containers[0].restartPolicyRules[0].action", main({ restartPolicyRules: [{ action: "RestartAllContainers", exitCodes: { operator: "In" } }] })],
  ["spec.containers[0].lifecycle.stopSignal", main({ lifecycle: { stopSignal: "SIGNONE" } })],
  ["spec.containers[0].securityContext.procMount", main({ securityContext: { procMount: "Unmasked" } })],
  ["spec.containers[0].securityContext.fromTheFuture", main({ securityContext: { fromTheFuture: true }, switchedOff: false })],
  ["spec.securityContext.allowPrivilegeEscalation", { securityContext: { allowPrivilegeEscalation: false } }],
])("%s is refused by name", (field, spec) => {
  expect(unsupportedFields(podOf(spec))).toBe(`limpet does not support ${field}`);
});

test("runAsNonRoot needs a user that is known not to be root", () => {
  const start = (image: Json, runAsUser?: number): unknown => {
    const pod = podOf({ securityContext: { runAsNonRoot: true, runAsUser } });
    return containerSecurity(
      pod,
      pod.spec.containers[0],
      { username: "", ...image },
      { thermalThrottles: [] },
      undefined,
    ).runAsUser;
  };
  expect([start({ uid: 7 }), start({}, 8)]).toEqual([7, 8]);
  expect(() => start({})).toThrow("image will run as root");
  expect(() => start({ uid: 0 })).toThrow("image will run as root");
  expect(() => start({ username: "app" })).toThrow("non-numeric user (app)");
  expect(() => start({ uid: 7 }, 0)).toThrow("breaks non-root policy");
});

test("an outage is tolerated for as long as the first toleration that matches says", () => {
  const unreachable = { key: "node.kubernetes.io/unreachable", operator: "Exists" };
  const cases = [
    [],
    [{ ...unreachable, tolerationSeconds: 60 }],
    [{ operator: "Exists" }],
    [{ ...unreachable, effect: "NoSchedule" }],
  ];
  expect(cases.map((tolerations) => outageToleranceSeconds(podOf({ tolerations })))).toEqual([0, 60, null, 0]);
});

test("expansion leaves alone what it does not know, and never expands a value twice", () => {
  const values = new Map([
    ["A", "$(B)"],
    ["B", "b"],
  ]);
  expect(expand("$(A) $$(A) $$$(B) $(C) $B $() $( $$ $", (name) => values.get(name))).toBe(
    "$(B) $(A) $b $(C) $B $() $( $ $",
  );
});

test("a Secret that cannot be a variable is refused without being shown", async () => {
  const pod = podOf(main({ envFrom: [{ secretRef: { name: "s" } }] }));
  const read = async (): Promise<Json> => ({ text: {}, binary: { KEY: base64("hunter2\0") } });
  const building = environmentOf(pod, pod.spec.containers[0], { hostIps: [], podIps: [], allocatable }, {}, read);
  await expect(building).rejects.toThrow(/^the variable KEY holds a NUL byte$/);
});

describe("images", () => {
  test("only an image without a fixed tag is always pulled by default", () => {
    const images = ["app", "host:5000/app", "app:latest", "app:1", `app@sha256:${"0".repeat(64)}`];
    expect(images.map((image) => pullPolicyOf(box("c", { image })))).toEqual([
      "Always",
      "Always",
      "Always",
      "IfNotPresent",
      "IfNotPresent",
    ]);
    expect(["", "App", "a b", "a:"].map(parseImageName)).toEqual([undefined, undefined, undefined, undefined]);
  });
});

describe("a manifest", () => {
  const parse = (spec: Json, rest: Json = {}): Json =>
    parseManifest(
      Buffer.from(JSON.stringify({ apiVersion: "v1", kind: "Pod", metadata: { name: "p" }, spec, ...rest })),
      "/m/p.yaml",
      "n",
    );

  test("keeps its UID when only its form changes", () => {
    const yaml =
      "# note\nkind: Pod\napiVersion: v1\nspec:\n  volumes:\n  containers:\n  - {image: 'app:1', name: main}\nmetadata: {name: p}\n";
    const { metadata } = parseManifest(Buffer.from(yaml), "/m/p.yaml", "n");
    expect(metadata).toMatchObject({ name: "p-n", namespace: "default", uid: parse(main({})).metadata.uid });
    expect(parse(main({ args: ["x"] })).metadata.uid).not.toBe(metadata.uid);
  });

  test("has the same UID in every release, or an upgrade would restart its pod", () => {
    expect(parse({ containers: [{ name: "a", image: "app:1" }] }).metadata.uid).toBe(
      "fe0d189defb04bf25214001ddb870357",
    );
  });

  test("gives a mode with a leading zero in octal", () => {
    const spec = "{containers: [{name: a, image: b}], volumes: [{name: v, downwardAPI: {defaultMode: 0400}}]}";
    const yaml = `{apiVersion: v1, kind: Pod, metadata: {name: p}, spec: ${spec}}`;
    expect(parseManifest(Buffer.from(yaml), "/m/p.yaml", "n").spec.volumes?.[0].downwardAPI?.defaultMode).toBe(0o400);
  });

  // biome-ignore format: a mistake a line
  test.each<[RegExp, Json, Json]>([
    [/kind: Pod/, main({}), { kind: "Deployment" }],
    [/spec\.containers\.0\.image: it is missing/, { containers: [{ name: "a" }] }, {}],
    [/^spec\.containers\.0\.env\.0\.value: [^7]*$/, main({ env: [{ name: "PIN", value: 777 }] }), {}],
    [/metadata\.namespace: "\.\.\/x" is not a name/, main({}), { metadata: { name: "p", namespace: "../x" } }],
    [/spec\.volumes: "\.\." is not a name/, { ...main({}), volumes: [{ name: "..", emptyDir: {} }] }, {}],
    [/the name a stands twice/, { containers: [box("a")], initContainers: [box("a")] }, {}],
    [/not in spec\.volumes/, main({ volumeMounts: [{ name: "v", mountPath: "/v" }] }), {}],
    [/must be relative/, { ...main({ volumeMounts: [{ name: "v", mountPath: "/v", subPath: "../x" }] }), volumes: [{ name: "v" }] }, {}],
    [/cannot use the Secret s/, main({ envFrom: [{ secretRef: { name: "s" } }] }), {}],
    [/limits\.memory: .*such as 100m or 64Mi/, main({ resources: { limits: { memory: "64MB" } } }), {}],
    [/metadata\.labels: .*values are all text/, main({}), { metadata: { name: "p", labels: { version: 1 } } }],
    [/ports\[0\]\.hostPort: 70000 is out of range/, main({ ports: [{ containerPort: 80, hostPort: 70000 }] }), {}],
    [/periodSeconds: -1 is out of range/, main({ livenessProbe: { tcpSocket: { port: 1 }, periodSeconds: -1 } }), {}],
    [/runAsUser: 4294967296 is out of range/, main({ securityContext: { runAsUser: 2 ** 32 } }), {}],
    [/needs one action/, main({ livenessProbe: {} }), {}],
  ])("is refused with %s", (message, spec, rest) => {
    expect(() => parse(spec, rest)).toThrow(message);
  });
});
