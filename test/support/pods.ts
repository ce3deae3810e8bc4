/** Pods for tests, and a device that runs them. */
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import type { Agent, AgentOptions } from "./agent.ts";
import { type Api, condition, type Json } from "./api.ts";
import { Cluster, uniqueName } from "./cluster.ts";
import type { Host } from "./host.ts";
import { BUSYBOX } from "./images.ts";
import { Network } from "./network.ts";
import { lastLines } from "./process.ts";
import { until } from "./wait.ts";

/** A shell that runs `script`, then stays until SIGTERM. */
export function staying(script = ""): string[] {
  return ["sh", "-c", `trap 'exit 0' TERM\n${script}\nwhile :; do sleep 3600 & wait; done`];
}

export function container(fields: Json = {}): Json {
  return { name: "main", image: BUSYBOX, command: staying(), ...fields };
}

export const IN_SCRATCH = { volumeMounts: [{ name: "v", mountPath: "/v" }] };

/** A pod whose one container has this volume at /v. */
export function withVolume(volume: Json, fields: Json = {}): Json {
  return {
    volumes: [{ name: "v", ...volume }],
    containers: [container({ ...IN_SCRATCH, ...fields })],
  };
}

/** A pod as `limpet status` shows it. */
export async function summary(agent: Agent, name: string): Promise<Json> {
  return (await agent.status()).pods.find((pod: Json) => pod.name === name);
}

export function untilSummary(agent: Agent, name: string, what: string, holds: (pod: Json) => unknown): Promise<Json> {
  return agent.until(`${name} ${what}`, async () => {
    const pod = await summary(agent, name);
    return holds(pod) && pod;
  });
}

/** A pod that exits with 7 on its own stop signal, and with 0 on SIGTERM. */
export const OWN_STOP_SIGNAL = {
  os: { name: "linux" },
  containers: [container({ command: staying("trap 'exit 7' USR1; echo SET"), lifecycle: { stopSignal: "SIGUSR1" } })],
};

/** Thresholds that the state of this machine's own disk cannot trip. */
export const ROOMY = { evictionHard: { "memory.available": "1Mi" }, imageGCHighThresholdPercent: 100 };

export function agentOptions(config: Json = {}, flags: string[] = []): AgentOptions {
  return { config: { ...ROOMY, clusterDNS: ["10.96.0.10"], clusterDomain: "cluster.local", ...config }, flags };
}

/** The pod fields that the tests' version of Kubernetes has, but leaves off. */
export const FEATURE_GATES = Object.fromEntries(
  `ClusterTrustBundle ClusterTrustBundleProjection ContainerRestartRules ContainerStopSignals EnvFiles HostnameOverride
  ImageVolume PodCertificateRequest`
    .split(/\s+/)
    .map((name) => [name, true]),
);
const apiServerFlags = [
  `--feature-gates=${Object.keys(FEATURE_GATES).map((name) => `${name}=true`)}`,
  "--runtime-config=certificates.k8s.io/v1beta1=true,certificates.k8s.io/v1alpha1=true",
];

let shared: Promise<{ network: Network; cluster: Cluster }> | undefined;

/** One network and control plane, with a scheduler, for all the files of a run that need pods. */
export function podCluster(): Promise<{ network: Network; cluster: Cluster }> {
  shared ??= Network.create().then(async (network) => ({
    network,
    cluster: await Cluster.start({ network, scheduler: true, apiServerFlags }),
  }));
  return shared;
}

/** A namespace of its own, whose pods are bound to one device. */
export class Site {
  agent?: Agent;

  private constructor(
    readonly api: Api,
    readonly namespace: string,
    readonly host: Pick<Host, "name" | "path" | "containerd">,
  ) {}

  static async create(cluster: Cluster, host: Site["host"], agent?: Agent): Promise<Site> {
    const site = new Site(cluster.api, uniqueName("ns"), host);
    site.agent = agent;
    await site.api.create("/api/v1/namespaces", { metadata: { name: site.namespace } });
    await until("the namespace to be usable", async () => {
      await site.api.get(site.path("serviceaccounts", "default"));
      return site.api.get(site.path("configmaps", "kube-root-ca.crt"));
    });
    return site;
  }

  path(kind: string, name = ""): string {
    const group = /^(deployments|daemonsets|replicasets)$/.test(kind)
      ? "apis/apps"
      : kind === "jobs"
        ? "apis/batch"
        : "api";
    return `/${group}/v1/namespaces/${this.namespace}/${kind}${name && `/${name}`}`;
  }

  add(kind: string, name: string, fields: Json): Promise<Json> {
    return this.api.create(this.path(kind), { ...fields, metadata: { name, ...fields.metadata } });
  }

  /** Creates a pod that is bound to the device. By default it has one container, which stays. */
  create(name: string, spec: Json = {}, metadata: Json = {}): Promise<Json> {
    return this.add("pods", name, { metadata, spec: { nodeName: this.host.name, containers: [container()], ...spec } });
  }

  /** Creates a pod and waits until it is Ready. */
  async run(name: string, spec: Json = {}, metadata: Json = {}): Promise<Json> {
    await this.create(name, spec, metadata);
    return this.untilReady(name);
  }

  /** Gives a container other resources, as `kubectl patch --subresource=resize` does. */
  resize(name: string, resources: Json, containerName = "main"): Promise<Json> {
    const patch = { spec: { containers: [{ name: containerName, resources }] } };
    return this.api.patch(`${this.path("pods", name)}/resize`, patch, "strategic");
  }

  /** Has the node stop a pod that then stays, and gives its first container's exit code. */
  async expire(name: string): Promise<number> {
    await this.api.patch(this.path("pods", name), { spec: { activeDeadlineSeconds: 1 } });
    const pod = await this.untilPod(name, "to be stopped", (it) => mainStatus(it).state.terminated);
    return mainStatus(pod).state.terminated.exitCode;
  }

  /** Creates a pod, and gives the message with which it is refused. */
  async refusalOf(name: string, spec: Json): Promise<string> {
    await this.create(name, spec);
    return (await this.untilPhase(name, "Failed")).status.message;
  }

  get(name: string): Promise<Json> {
    return this.api.find(this.path("pods", name));
  }

  /** Like `until`, and explains a failure with a pod's status and Events and the agent's log. */
  until<T>(name: string, what: string, probe: () => T | Promise<T>, timeoutMs?: number): ReturnType<typeof until<T>> {
    const explain = async (): Promise<string> =>
      [
        JSON.stringify((await this.get(name))?.status),
        ...(await this.events(name)),
        lastLines(this.agent?.log ?? ""),
      ].join("\n");
    return until(`${name} ${what}`, probe, { explain, timeoutMs, intervalMs: 200 });
  }

  /** Waits until `holds` is true of the pod, and returns the pod. */
  untilPod(name: string, what: string, holds: (pod: Json) => unknown, timeoutMs?: number): Promise<Json> {
    const probe = async (): Promise<Json> => {
      const pod = await this.get(name);
      return holds(pod) && pod;
    };
    return this.until(name, what, probe, timeoutMs);
  }

  untilReady(name: string): Promise<Json> {
    return this.untilPod(name, "to be Ready", isReady);
  }

  untilPhase(name: string, phase: string, timeoutMs?: number): Promise<Json> {
    return this.untilPod(name, `to be ${phase}`, (pod) => pod.status.phase === phase, timeoutMs);
  }

  untilWaiting(name: string, reason: string): Promise<Json> {
    return this.untilPod(name, `to wait with ${reason}`, (pod) => mainStatus(pod).state.waiting.reason === reason);
  }

  async untilGone(name: string): Promise<void> {
    await this.until(name, "to be gone", async () => !(await this.get(name)));
  }

  /** Each as "Reason: message". */
  async events(name: string): Promise<string[]> {
    const events = await this.api.list(`${this.path("events")}?fieldSelector=involvedObject.name=${name}`);
    return events.map(({ reason, message }) => `${reason}: ${message}`);
  }

  untilEvent(name: string, pattern: RegExp): Promise<string> {
    return this.until(name, `to have the Event ${pattern}`, async () =>
      (await this.events(name)).find((it) => pattern.test(it)),
    );
  }

  /** What one run of a container has printed, read from the device's disk. */
  async output(name: string, containerName = "main", run = 0): Promise<string> {
    const logs = this.host.path("/var/log/pods");
    const folder = (await readdir(logs)).find((each) => each.startsWith(`${this.namespace}_${name}_`)) ?? "none";
    const text = await Bun.file(join(logs, folder, containerName, `${run}.log`)).text();
    return text.replace(/^\S+ \w+ [FP] /gm, "");
  }

  untilOutput(name: string, pattern: RegExp, containerName = "main", run = 0): Promise<string> {
    return this.until(name, `to print ${pattern}`, async () => {
      const output = await this.output(name, containerName, run);
      if (!pattern.test(output)) throw new Error(`it printed ${JSON.stringify(output)}`);
      return output;
    });
  }

  /** Runs a script in the pod's first container, without the agent. */
  async exec(pod: Json, script: string): Promise<string> {
    const args = ["tasks", "exec", "--exec-id", uniqueName("exec"), containerId(pod), "sh", "-c", script];
    return (await this.host.containerd.ctr(...args)).trim();
  }
}

export const isReady = (pod: Json): boolean => condition(pod, "Ready")?.status === "True";
export const mainStatus = (pod: Json): Json => pod.status.containerStatuses[0];
export const containerId = (pod: Json): string => mainStatus(pod).containerID.replace(/^.*:\/\//, "");

/** Starts an agent on the host, waits until it is Ready, and gives it a site. */
export async function startSite(
  cluster: Cluster,
  host: Host,
  options = agentOptions(),
): Promise<{ agent: Agent; site: Site }> {
  const agent = await host.startAgent(cluster, options);
  await agent.untilReady();
  return { agent, site: await Site.create(cluster, host, agent) };
}
