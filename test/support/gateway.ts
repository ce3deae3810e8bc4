/** `limpet gateway` beside the API server of a `Network`, behind a Service. Needs root. */
import { join } from "node:path";
import { binary } from "./agent.ts";
import { nodePath } from "./api.ts";
import { tempDir } from "./cleanup.ts";
import { type Cluster, type Placement, uniqueName } from "./cluster.ts";
import type { Host } from "./host.ts";
import type { Network } from "./network.ts";
import { freePort } from "./ports.ts";
import { Child, lastLines, plainEnv } from "./process.ts";
import { until } from "./wait.ts";

export const GATEWAY_NAME = "gateway.test";

/** The same network, on which programs resolve `GATEWAY_NAME` to its address. */
export async function withGatewayName(network: Network): Promise<Placement> {
  const hosts = join(tempDir("hosts"), "hosts");
  await Bun.write(hosts, `127.0.0.1 localhost\n${network.address} ${GATEWAY_NAME}\n`);
  const mounted = ["unshare", "--mount", "sh", "-ec", 'mount --bind "$0" /etc/hosts; exec "$@"', hosts];
  return {
    address: network.address,
    wrap: (command) => network.wrap([...mounted, ...command]),
    expose: (port, host) => network.expose(port, host),
  };
}

/** Gives a host a private address, and drops every connection that it did not open. */
export function hideBehindNat(host: Host, address: string): Promise<string> {
  return host.sh(`
    ip addr add ${address}/32 dev eth0
    nft 'add table inet nat-router
      add chain inet nat-router input { type filter hook input priority 0; }
      add rule inet nat-router input iifname eth0 tcp flags & (syn | ack) == syn drop'`);
}

export interface GatewayOptions {
  /** Default: `GATEWAY_NAME`. */
  address?: string;
  range?: string;
  /** Default: the binary under test. */
  program?: string;
}

export class Gateway {
  process!: Child;
  #leave?: () => Promise<void>;
  #exposed?: Promise<number>;

  private constructor(
    private readonly cluster: Cluster,
    private readonly place: Placement,
    readonly port: number,
    private readonly options: GatewayOptions,
    readonly namespace = uniqueName("gateway"),
  ) {}

  /** Makes what the API server's proxy needs, and starts nothing. */
  static async prepare(cluster: Cluster, place: Placement, options: GatewayOptions = {}): Promise<Gateway> {
    const gateway = new Gateway(cluster, place, await freePort(), options);
    const { namespace, port } = gateway;
    const add = (group: string, kind: string, fields: object) =>
      cluster.api.create(`/${group}/v1/namespaces/${namespace}/${kind}`, { metadata: { name: "gateway" }, ...fields });
    await cluster.api.create("/api/v1/namespaces", { metadata: { name: namespace } });
    await add("api", "serviceaccounts", {});
    // The proxy goes only to an address that a pod has, so one that never runs stands for the process.
    const containers = [{ name: "gateway", image: "none" }];
    await add("api", "pods", { spec: { containers, serviceAccountName: "gateway", schedulerName: "none" } });
    await cluster.api.patch(`/api/v1/namespaces/${namespace}/pods/gateway/status`, {
      status: { podIP: place.address },
    });
    await add("api", "services", { spec: { clusterIP: "None", ports: [{ port }] } });
    const addresses = [{ ip: place.address, targetRef: { kind: "Pod", namespace, name: "gateway" } }];
    await add("api", "endpoints", { subsets: [{ addresses, ports: [{ port }] }] });
    const rule = { apiGroups: [""], resources: ["services/proxy"], resourceNames: [`gateway:${port}`], verbs: ["get"] };
    const rbac = "apis/rbac.authorization.k8s.io";
    await add(rbac, "roles", { rules: [rule] });
    const subjects = [{ kind: "Group", name: "system:nodes" }];
    await add(rbac, "rolebindings", { subjects, roleRef: { kind: "Role", name: "gateway" } });
    return gateway;
  }

  /** Another gateway, not started, that the same Service leads to for as long as it is not disposed of. */
  async replica(network: Network): Promise<Gateway> {
    const { cluster, namespace, port } = this;
    const holder = new Child(["unshare", "--net", "sh", "-c", "echo ready; exec sleep infinity"]);
    await until("a network namespace", () => holder.output.includes("ready"));
    const wire = network.newWire();
    await wire.plug(holder.pid);
    const place: Placement = {
      address: wire.address,
      wrap: (command) => ["nsenter", `--net=/proc/${holder.pid}/ns/net`, ...command],
      expose: (inner) => network.expose(inner, wire.address),
    };
    const [base, name] = [`/api/v1/namespaces/${namespace}`, uniqueName("replica")];
    const spec = {
      containers: [{ name: "gateway", image: "none" }],
      serviceAccountName: "gateway",
      schedulerName: "none",
    };
    await cluster.api.create(`${base}/pods`, { metadata: { name }, spec });
    await cluster.api.patch(`${base}/pods/${name}/status`, { status: { podIP: wire.address } });
    const { subsets } = await cluster.api.get(`${base}/endpoints/gateway`);
    const added = { ip: wire.address, targetRef: { kind: "Pod", namespace, name } };
    await cluster.api.patch(`${base}/endpoints/gateway`, {
      subsets: [{ ...subsets[0], addresses: [...subsets[0].addresses, added] }],
    });
    const replica = new Gateway(cluster, place, port, { address: wire.address }, namespace);
    replica.#leave = async () => {
      await cluster.api.patch(`${base}/endpoints/gateway`, { subsets });
      await holder.stop();
    };
    return replica;
  }

  /** For a device. */
  get flag(): string {
    return `--gateway=${this.namespace}/gateway:${this.port}`;
  }

  async start(changes: GatewayOptions = {}): Promise<this> {
    const { address = GATEWAY_NAME, range = "40000-40999", program } = { ...this.options, ...changes };
    const config = Bun.YAML.parse(await Bun.file(this.cluster.innerKubeconfig).text());
    config.contexts[0].context.namespace = this.namespace;
    const kubeconfig = join(tempDir("gateway"), "kubeconfig");
    await Bun.write(kubeconfig, JSON.stringify(config));
    const flags = [`--kubeconfig=${kubeconfig}`, `--advertise-address=${address}`, `--port=${this.port}`];
    const command = [program ?? (await binary()), "gateway", ...flags, `--port-range=${range}`];
    this.process = new Child(this.place.wrap(command), { env: plainEnv() });
    await this.until("the gateway to be ready, or to stand by", async () => {
      const answer = await this.get("/readyz");
      return answer.ok || (await answer.text()).includes("another gateway");
    });
    return this;
  }

  async get(path: string, headers: Record<string, string> = {}): Promise<Response> {
    this.#exposed ??= this.place.expose(this.port);
    return fetch(`http://127.0.0.1:${await this.#exposed}${path}`, { headers, keepalive: false });
  }

  /** One sample's value, by its name after `limpet_gateway_`, with its labels. */
  async metric(sample: string): Promise<number> {
    const lines = (await (await this.get("/metrics")).text()).split("\n");
    return Number(lines.find((line) => line.startsWith(`limpet_gateway_${sample} `))?.split(" ")[1]);
  }

  until<T>(what: string, probe: () => T | Promise<T>, timeoutMs?: number): ReturnType<typeof until<T>> {
    return until(what, probe, { timeoutMs, explain: () => `The gateway's log:\n${lastLines(this.process.output)}` });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.process?.stop();
    await this.#leave?.();
  }
}

/** Where the API server dials that node. */
export async function advertised({ api }: Cluster, node: string): Promise<{ address: string; port: number }> {
  const { addresses, daemonEndpoints } = (await api.get(nodePath(node))).status;
  return { address: addresses[0].address, port: daemonEndpoints.kubeletEndpoint.Port };
}
