/** `npm run demo [-- --keep]`: the compiled binary outlives a dead connection and a certificate, on a real control plane. */
import { X509Certificate } from "node:crypto";
import { mkdir, symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Agent, binary } from "../test/support/agent.ts";
import { Cluster } from "../test/support/cluster.ts";
import { Relay } from "../test/support/relay.ts";
import { Renewals } from "../test/support/renewals.ts";
import { program } from "../test/support/tools.ts";

const NODE = "demo-device";
/** Long enough that its renewal falls after the recovery. */
const CERTIFICATE_LIFE_MS = 50_000;

const args = process.argv.slice(2);
if (args.some((arg) => arg !== "--keep")) {
  console.error("Usage: npm run demo [-- --keep]\n--keep leaves the cluster and the node running until Ctrl-C.");
  process.exit(2);
}
// npm takes `npm run demo --keep` for a setting of its own.
const keep = args.includes("--keep") || process.env.npm_config_keep === "true";

let steps = 0;
const step = (title: string): void => console.log(`\n${++steps}. ${title}`);
const say = (text: string): void => console.log(text.trimEnd().replace(/^/gm, "   "));
const seconds = (ms: number): string => `${(ms / 1000).toFixed(1)} s`;

/** Gives the device what `limpet join` would, but with a certificate that lasts seconds, which no cluster signs. */
async function provision(cluster: Cluster, agent: Agent, server: string): Promise<string> {
  const validity = { notBefore: new Date(), notAfter: new Date(Date.now() + CERTIFICATE_LIFE_MS) };
  const { cert, key } = await cluster.ca.issueNode(NODE, validity);
  const pki = join(agent.rootDir, "pki");
  const current = join(pki, "kubelet-client-current.pem");
  const first = join(pki, "kubelet-client-2000-01-01-00-00-00.pem");
  await mkdir(pki);
  await writeFile(first, cert + key, { mode: 0o600 });
  await symlink(first, current);
  await writeFile(
    agent.kubeconfigFile,
    cluster.kubeconfig({ "client-certificate": current, "client-key": current }, { server }),
  );
  return current;
}

async function expiry(path: string): Promise<string> {
  return new X509Certificate(await Bun.file(path).text()).validToDate.toISOString();
}

async function demo(): Promise<void> {
  step("Compiling limpet");
  say(await binary());

  step("Starting a throw-away control plane on loopback: etcd, kube-apiserver and kube-controller-manager");
  await using cluster = await Cluster.start();
  say(`Kubernetes ${(await cluster.api.get("/version")).gitVersion} at ${cluster.server}`);
  const kubectl = async (...command: string[]): Promise<void> =>
    say(`$ kubectl ${command.join(" ")}\n${await cluster.kubectl(command)}`);
  await program("kubectl");

  step("Starting limpet with a node's identity, behind a relay that stands for a NAT");
  await using relay = await Relay.start(cluster);
  using renewals = await Renewals.record(cluster.api, NODE);
  await using agent = await Agent.prepare(cluster, { name: NODE, kubeconfig: false });
  const certificate = await provision(cluster, agent, relay.server);
  const firstExpiry = await expiry(certificate);
  const started = performance.now();
  await agent.start();
  await agent.untilReady();
  say(`Ready after ${seconds(performance.now() - started)}`);
  await kubectl("get", "nodes");

  let shown = agent.log.length;
  const showLog = (): void => {
    if (agent.log.length > shown) say(agent.log.slice(shown).trimEnd().replace(/^/gm, "limpet| "));
    shown = agent.log.length;
  };

  step("Killing its connection silently: no FIN, no RST, no answer. Heartbeats are 10 s apart");
  await agent.until("the first heartbeat", () => renewals.times.length);
  relay.freeze();
  const frozen = performance.now();
  const connections = relay.totalConnections;
  await agent.until("a new connection", () => relay.totalConnections > connections);
  const recovered = await agent.until("a heartbeat over it", () => renewals.times.find((time) => time > frozen + 1000));
  await agent.until("the dead connection to be closed", () => relay.openConnections === 1);
  showLog();
  say(
    `Recovered ${seconds(recovered - frozen)} after the cut, with ${seconds(Math.max(...renewals.gapsMs))} between heartbeats.`,
  );
  say("Kubernetes allows 50 s before it marks a Node as lost.");

  step(`Waiting for it to rotate its certificate, which expires at ${firstExpiry}`);
  await agent.until("a new certificate", async () => (await expiry(certificate)) !== firstExpiry);
  await renewals.next();
  await agent.until("the old connection to be closed", () => relay.openConnections === 1);
  showLog();
  await kubectl("get", "csr");
  say(`The new one lasts until ${await expiry(certificate)}.`);
  await agent.untilReady();
  await kubectl("get", "nodes");

  if (!keep) return step("Done. Cleaning up");
  step("Still running. In another terminal:");
  say(`export KUBECONFIG=${cluster.adminKubeconfig}`);
  say(`${await program("kubectl")} describe node ${NODE}`);
  say(`${await binary()} status --healthz-port=${agent.healthPort}`);
  say("Press Ctrl-C here to stop and clean up.");
  for (const signal of ["SIGINT", "SIGTERM"] as const) process.prependListener(signal, () => process.exit(0));
  throw new Error(`limpet exited with ${await agent.process.exited}:\n${agent.log}`);
}

try {
  await demo();
  process.exit(0);
} catch (error) {
  console.error(`\nThe demo failed: ${error instanceof Error ? error.message : error}`);
  process.exit(1);
}
