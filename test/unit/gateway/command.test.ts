import { expect, test } from "bun:test";
import { parseAllDocuments } from "yaml";
import { dispatch } from "../../../src/cli/dispatch.ts";
import { realSystem } from "../../../src/system/system.ts";

async function limpet(line: string) {
  const output = { stdout: "", stderr: "" };
  const to = (name) => (text) => {
    output[name] += text;
  };
  await dispatch(line.split(" "), { ...realSystem(), env: {}, stdout: to("stdout"), stderr: to("stderr") });
  return output;
}

test("the manifest grants the least, to a pod without privileges on the chosen node", async () => {
  const { stdout, stderr } = await limpet(
    "gateway manifest --image i:1 --advertise-address cp.example --node no --port 8100",
  );
  const objects = parseAllDocuments(stdout, { version: "1.1" }).map((it) => it.toJS());
  const rules = objects.flatMap(({ kind, rules = [] }) =>
    rules.map(({ resources, resourceNames = "", verbs }) => `${kind} ${resources} ${resourceNames} ${verbs}`),
  );
  expect(rules).toEqual([
    "ClusterRole nodes  list,watch",
    "Role configmaps  list,create,update",
    "Role services/proxy limpet-gateway:8100 get",
  ]);
  expect(objects.at(-1).spec.template.spec).toMatchObject({
    nodeName: "no",
    hostNetwork: true,
    securityContext: { runAsNonRoot: true },
    containers: [
      { image: "i:1", securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: ["ALL"] } } },
    ],
  });
  expect(stderr).toBe("");
});

test.each([
  ["gateway", "--advertise-address: it is missing"],
  ["gateway --advertise-address cp.example:8099", "is not a host's address"],
  ["gateway --advertise-address 0.0.0.0", "is not a host's address"],
  ["gateway --advertise-address 192.0.2.300", "is not a host's address"],
  ["gateway --advertise-address cp --port-range 3-2", "is not a range of ports"],
  ["gateway --advertise-address cp --image i", "unknown flag"],
  ["gateway --advertise-address cp", "--kubeconfig: it is missing, and this is no pod"],
  ["gateway --advertise-address cp --kubeconfig /nonexistent", "there is no file"],
  ["gateway manifest --advertise-address cp", "--image: it is missing"],
  ["gateway manifest --advertise-address cp --image i --port 443", "--port: the pod is not root"],
  ["gateway manifest --advertise-address cp --image i --port-range 1000-2000", "--port-range: the pod is not root"],
  ["--config /dev/null --gateway limpet-gateway:8099", "is not NAMESPACE/SERVICE:PORT"],
  ["--config /dev/null --gateway a/../b:1", "is not NAMESPACE/SERVICE:PORT"],
  ["--config /dev/null --gateway a/b:1 --cloud-provider external", "a cloud controller would replace its address"],
])("limpet %s is refused", async (line, message) => {
  await expect(limpet(line)).rejects.toMatchObject({
    problem: { code: "config-invalid", message: expect.stringContaining(message) },
  });
});
