/** One control plane, and throw-away hosts that each run limpet or the kubelet. */
import { copyFile } from "node:fs/promises";
import { join } from "node:path";
import { type Agent, binary } from "../support/agent.ts";
import { condition, type Json } from "../support/api.ts";
import { tempDir } from "../support/cleanup.ts";
import { Cluster, type ClusterOptions, uniqueName } from "../support/cluster.ts";
import { Host } from "../support/host.ts";
import { BUSYBOX } from "../support/images.ts";
import { Network } from "../support/network.ts";
import { type Child, lastLines } from "../support/process.ts";
import { until } from "../support/wait.ts";

export interface Rig {
  network: Network;
  cluster: Cluster;
  /** A copy of the binary under test, which a build during the run cannot replace. */
  limpet: string;
}

export async function startRig(options: ClusterOptions = {}): Promise<Rig> {
  if (process.getuid?.() !== 0) {
    console.error("This needs root: each device is a set of private namespaces.");
    process.exit(2);
  }
  const limpet = join(tempDir("binary"), "limpet");
  await copyFile(await binary(), limpet);
  const network = await Network.create();
  return { network, limpet, cluster: await Cluster.start({ network, ...options }) };
}

export type Kind = "limpet" | "kubelet";

export interface DeviceOptions {
  /** Gives limpet a runtime. The kubelet always has one, since it cannot start without. */
  runtime?: boolean;
  /** limpet's. */
  flags?: string[];
  server?: string;
}

export class Device {
  process!: Child;
  #agent?: Agent;

  private constructor(
    private readonly rig: Rig,
    readonly kind: Kind,
    readonly host: Host,
    private readonly options: DeviceOptions,
  ) {}

  /** Boots the host, and starts no agent. */
  static async boot(rig: Rig, kind: Kind, options: DeviceOptions = {}): Promise<Device> {
    const runtime = kind === "kubelet" || Boolean(options.runtime);
    return new Device(rig, kind, await Host.start({ network: rig.network, name: uniqueName(kind), runtime }), options);
  }

  static async ready(rig: Rig, kind: Kind, options: DeviceOptions = {}): Promise<Device> {
    const device = await Device.boot(rig, kind, options);
    await device.start();
    await rig.cluster.api.untilReady(device.name, () => lastLines(device.process.output));
    return device;
  }

  get name(): string {
    return this.host.name;
  }

  async start(extraFlags: string[] = []): Promise<void> {
    const { cluster, limpet } = this.rig;
    const { server, runtime, flags = [] } = this.options;
    if (this.kind === "kubelet") {
      this.process = await this.host.startKubelet(cluster, { server });
      return;
    }
    const dns = runtime ? ["--cluster-dns=10.96.0.10"] : [];
    this.#agent ??= await this.host.prepareAgent(cluster, { server, flags: [...dns, ...flags], command: [limpet] });
    this.process = (await this.#agent.start(extraFlags)).process;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.host.powerCut();
  }
}

/** Silently drops the host's open connections to the network's own address, as a NAT that forgot them would. */
export async function dropFlows({ network }: Rig, host: Host): Promise<void> {
  const sockets = await host.sh(`ss -Htn state established dst ${network.address}`);
  const ports = [...sockets.matchAll(/:(\d+)\s+\S+:\d+\s*$/gm)].map(([, port]) => port);
  if (ports.length === 0) throw new Error(`${host.name} has no connection to drop`);
  for (const side of ["sport", "dport"]) await host.wire.filter(`tcp ${side} { ${ports} } drop`);
}

export async function wireBytes(host: Host): Promise<number> {
  const { sent, received } = await host.wire.bytes();
  return sent + received;
}

/** Starts watching one object. `seen` resolves to the time at which a later change first satisfies `wanted`. */
export async function watchFor(
  { api }: Cluster,
  collection: string,
  name: string,
  wanted: (object: Json) => unknown,
): Promise<{ seen: Promise<number> }> {
  const path = `${collection}?fieldSelector=metadata.name=${name}`;
  const events = api.watch(
    `${path}&resourceVersion=${(await api.get(path)).metadata.resourceVersion}`,
    AbortSignal.timeout(120_000),
  );
  async function follow(): Promise<number> {
    for await (const { object } of events) if (wanted(object)) return performance.now();
    throw new Error(`the watch of ${name} ended early`);
  }
  return { seen: follow() };
}

export const PODS = "/api/v1/namespaces/default/pods";

export function podsOn({ api }: Cluster, node: string): Promise<Json[]> {
  return api.list(`${PODS}?fieldSelector=spec.nodeName=${node}`);
}

/** An ordinary pod, with its own network and a service-account token, that does nothing. */
export function idlePod(nodeName: string): Json {
  const containers = [{ name: "main", image: BUSYBOX, command: ["sleep", "2147483647"] }];
  return { metadata: { name: uniqueName("idle") }, spec: { nodeName, containers, terminationGracePeriodSeconds: 1 } };
}

export function podMounting(nodeName: string, configMap: string): Json {
  const pod = idlePod(nodeName);
  pod.spec.volumes = [{ name: configMap, configMap: { name: configMap } }];
  pod.spec.containers[0].volumeMounts = [{ name: configMap, mountPath: `/${configMap}` }];
  return pod;
}

/** Adds idle pods until the node has `count`, and waits for all of them to be Ready. */
export async function fillWithPods(cluster: Cluster, node: string, count: number): Promise<void> {
  for (let has = (await podsOn(cluster, node)).length; has < count; has++)
    await cluster.api.create(PODS, idlePod(node));
  const allReady = async (): Promise<boolean> =>
    (await podsOn(cluster, node)).filter((pod) => condition(pod, "Ready")?.status === "True").length === count;
  await until(`${count} pods to be Ready on ${node}`, allReady, { intervalMs: 1000, timeoutMs: 60_000 + count * 4000 });
}
