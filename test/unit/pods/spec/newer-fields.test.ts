/** What newer versions of Kubernetes put in a pod, and what Go's programs accept of a file. */
import { expect, test } from "bun:test";
import { refusal } from "../../../../src/pods/admission/predicates.ts";
import { containerResources, sandboxResources } from "../../../../src/pods/executor/linux-resources.ts";
import { loginsInSecret } from "../../../../src/pods/images/docker-config.ts";
import { parseManifest } from "../../../../src/pods/sources/manifest.ts";
import { tolerationOf } from "../../../../src/pods/spec/placement.ts";
import { containerSecurity } from "../../../../src/pods/spec/security.ts";
import { statusPatch } from "../../../../src/pods/status/patch.ts";
import { box, podOf } from "../examples.ts";

const FEATURES = { unified: true, controllers: ["cpu", "memory"], cfsQuota: true };
const probed = (readinessProbe) => podOf({ containers: [box("main", { readinessProbe })] });

test("fields that ask nothing of a node, and the newest safe sysctls, are accepted", () => {
  const sysctls = ["tcp_slow_start_after_idle", "tcp_notsent_lowat"].map((it) => ({
    name: `net.ipv4.${it}`,
    value: "0",
  }));
  const groups = {
    workloadRef: { name: "w" },
    schedulingGroup: { podGroupName: "g" },
    evictionResponders: [{ name: "r" }],
  };
  expect(refusal(podOf({ ...groups, securityContext: { sysctls } }))).toBeUndefined();
});

test("a probe may name the default protocol, and no other", () => {
  expect(refusal(probed({ httpGet: { port: 1, protocol: "HTTP1" } }))).toBeUndefined();
  expect(refusal(probed({ grpc: { port: 1, mode: "Plaintext" } }))).toBeUndefined();
  expect(refusal(probed({ httpGet: { port: 1, protocol: "HTTP2" } })).message).toEndWith(
    "readinessProbe.httpGet.protocol",
  );
  expect(refusal(probed({ grpc: { port: 1, mode: "TLS" } })).message).toEndWith("readinessProbe.grpc.mode");
});

test("Gt and Lt tolerate by the order of integers", () => {
  const tolerates = (operator, value) =>
    Boolean(
      tolerationOf(podOf({ tolerations: [{ key: "sla", operator, value }] }), {
        key: "sla",
        value: "10",
        effect: "NoExecute",
      }),
    );
  expect([tolerates("Gt", "9"), tolerates("Lt", "100")]).toEqual([true, true]);
  expect([tolerates("Gt", "10"), tolerates("Lt", "9"), tolerates("Gt", "x")]).toEqual([false, false, false]);
});

test("the AppArmor annotation stands for the field, and the CPUs' thermal counters are masked", () => {
  const pod = podOf({ containers: [box("main")] });
  const key = "container.apparmor.security.beta.kubernetes.io/main";
  pod.metadata.annotations = { [key]: "localhost/mine" };
  expect(refusal(pod)).toBeUndefined();
  expect(containerSecurity(pod, pod.spec.containers[0], {}, { thermalThrottles: ["/hot"] }, undefined)).toMatchObject({
    appArmor: { type: "Localhost", localhostRef: "mine" },
    maskedPaths: expect.arrayContaining(["/hot"]),
  });
  pod.metadata.annotations = { [key]: "mine" };
  expect(refusal(pod).message).toContain(key);
});

test("a RuntimeClass's overhead is sent apart, and singleProcessOOMKill leaves the group alone", () => {
  const pod = podOf({
    overhead: { memory: "1Mi" },
    containers: [box("main", { resources: { limits: { memory: "8Mi" } } })],
  });
  expect(sandboxResources(pod, FEATURES, {})).toMatchObject({
    resources: { memoryLimitBytes: 8 << 20 },
    overhead: { memoryLimitBytes: 1 << 20 },
  });
  expect(containerResources(pod, pod.spec.containers[0], FEATURES, 1, { singleProcessOOMKill: true }).unified).toEqual(
    {},
  );
});

test("conditions are not sent again to a server that drops observedGeneration", () => {
  const status = (observedGeneration) => ({
    observedGeneration,
    conditions: [{ type: "Ready", status: "True", observedGeneration }],
  });
  expect(statusPatch(status(undefined), status(2))).toBeUndefined();
  expect(statusPatch(status(1), status(2)).conditions).toHaveLength(1);
});

test("a manifest's yes and off are booleans, and a null argument is empty", () => {
  const spec = "{hostNetwork: yes, containers: [{name: a, image: b, tty: off, args: [no, ~]}]}";
  expect(
    parseManifest(Buffer.from(`{apiVersion: v1, kind: Pod, metadata: {name: p}, spec: ${spec}}`), "/p", "n").spec,
  ).toMatchObject({
    hostNetwork: true,
    containers: [{ tty: false, args: ["no", ""] }],
  });
});

test("a pull secret that cannot be read says so without its content", () => {
  const secret = { binary: { ".dockerconfigjson": btoa('{"auths": {"r": {"password": ["hunter2"]}}}') } };
  expect(() => loginsInSecret(secret)).toThrow(/^it is not a mapping of registries to logins\.?$/);
});
