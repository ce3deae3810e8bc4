import { expect, test } from "bun:test";
import { join } from "node:path";
import { REPOSITORY } from "../../../build/compile.ts";
import { nodeSigningRequest } from "../../../src/pki/signing-request.ts";
import { realSystem } from "../../../src/system/system.ts";
import { Agent } from "../../support/agent.ts";
import { CSRS, nodePath } from "../../support/api.ts";
import { sharedCluster } from "../../support/cluster.ts";
import { plainEnv, run } from "../../support/process.ts";
import { program } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

test("the security page's steps shut a stolen device out", async () => {
  const cluster = await sharedCluster();
  await using agent = await Agent.start(cluster);
  await agent.untilReady();
  await agent.stop();
  const { name } = agent;
  const page = await Bun.file(join(REPOSITORY, "docs/security.md")).text();
  const [policy = "", commands = ""] = [...page.matchAll(/^ {3}```\w+\n(.*?)^ {3}```/gms)].map(([, block = ""]) =>
    block.replace(/^ {3}/gm, "").replaceAll("edge-1", name),
  );
  const namespace = "/api/v1/namespaces/default";
  await cluster.api.create(`${namespace}/secrets`, { metadata: { name } });
  await cluster.api.create(`${namespace}/serviceaccounts`, { metadata: { name } });
  const containers = [{ name: "main", image: "none", envFrom: [{ secretRef: { name } }] }];
  await cluster.api.create(`${namespace}/pods`, {
    metadata: { name },
    spec: { nodeName: name, serviceAccountName: name, containers },
  });

  const thief = async (args: string[], stdin?: string) => {
    const command = [await program("kubectl"), `--kubeconfig=${agent.kubeconfigFile}`, `--cache-dir=${agent.rootDir}`];
    const { exitCode, stderr } = await run([...command, ...args], { env: plainEnv(), stdin });
    return exitCode === 0 ? "allowed" : stderr;
  };
  const post = (path: string, body: object) => thief(["create", `--raw=${path}`, "-f", "-"], JSON.stringify(body));
  const { uid } = (await cluster.api.get(`${namespace}/pods/${name}`)).metadata;
  const boundObjectRef = { apiVersion: "v1", kind: "Pod", name, uid };
  const token = () => post(`${namespace}/serviceaccounts/${name}/token`, { spec: { boundObjectRef } });
  const secret = () => thief(["get", `--raw=${namespace}/secrets/${name}`]);
  const request = Buffer.from(nodeSigningRequest(realSystem().generateKey(), name)).toString("base64");
  const spec = {
    request,
    signerName: "kubernetes.io/kube-apiserver-client-kubelet",
    usages: ["digital signature", "client auth"],
  };
  const renewal = () => post(`${CSRS}?dryRun=All`, { metadata: { name }, spec });
  await until("the thief's access", async () => (await secret()) === "allowed");
  expect([await token(), await renewal()]).toEqual(["allowed", "allowed"]);

  await cluster.kubectl(["apply", "-f", "-"], { stdin: policy });
  await until("the policy to hold", async () => (await renewal()).includes("this device is revoked"));
  expect(await token()).toContain("this device is revoked");
  for (const line of commands.trim().split("\n")) await cluster.kubectl(line.split(" ").slice(1));
  await until("the Secret to be out of reach", async () => (await secret()).includes("Forbidden"));

  await agent.start();
  await agent.until("its registration to be refused", () => agent.log.includes("this device is revoked"));
  expect(await cluster.api.find(nodePath(name))).toBeUndefined();
});
