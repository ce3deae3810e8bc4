/**
 * A throw-away device with containerd. Needs root.
 *
 *     await using network = await Network.create();
 *     await using cluster = await Cluster.start({ network, scheduler: true });
 *     await using host = await Host.start({ network });
 *     const agent = await host.startAgent(cluster);   // or host.startKubelet(cluster)
 *
 * It sees this machine's files, temporary folders included, but has its own /run, /etc, /var/lib (DIR/lib) and
 * /var/log (DIR/log).
 */
import { join } from "node:path";
import { Agent, type AgentOptions } from "./agent.ts";
import type { Json } from "./api.ts";
import type { Cluster } from "./cluster.ts";
import { Containerd, type ContainerdOptions } from "./containerd.ts";
import { type Child, lastLines, plainEnv } from "./process.ts";
import { Sandbox, type SandboxOptions } from "./sandbox.ts";
import { DEBIAN_PACKAGES, debianPackages, program } from "./tools.ts";

export interface HostOptions extends SandboxOptions, ContainerdOptions {
  /** false leaves out containerd. */
  runtime?: boolean;
}

export interface KubeletOptions {
  /** Added to its KubeletConfiguration. */
  config?: Json;
  flags?: string[];
  env?: Record<string, string>;
  /** The URL to reach the cluster by. */
  server?: string;
  /** Gets its certificate by TLS bootstrap, into /var/lib/kubelet/pki, and is not handed one. */
  bootstrap?: boolean;
  /** What to run in place of the kubelet alone. */
  command?: string[];
}

export class Host extends Sandbox {
  readonly containerd = new Containerd(this);
  /** containerd's process, for its log and for signals. */
  runtimeProcess?: Child;

  private constructor(private readonly options: HostOptions) {
    super(options);
  }

  static async start(options: HostOptions = {}): Promise<Host> {
    await debianPackages(...DEBIAN_PACKAGES.network);
    const host = new Host(options);
    if (options.runtime !== false) await host.containerd.configure(options);
    await host.boot();
    return host;
  }

  /** Starts containerd too, but no agent: call its `start` again. */
  async boot(): Promise<void> {
    await this.startInit("host-init.sh");
    if (this.options.runtime !== false) await this.startRuntime();
  }

  async startRuntime(): Promise<void> {
    const daemon = await this.spawn(this.containerd.command);
    this.runtimeProcess = daemon;
    await this.containerd.untilUp(() => lastLines(daemon.output));
  }

  /** Containers go on running. */
  async stopRuntime(signal: NodeJS.Signals = "SIGKILL"): Promise<void> {
    await this.runtimeProcess?.stop(signal);
  }

  /** An agent named after this host and, if there is a runtime, pointed at it. It is not started. */
  prepareAgent(cluster: Cluster | undefined, options: AgentOptions = {}): Promise<Agent> {
    const runtime = this.options.runtime === false ? [] : [`--container-runtime-endpoint=${this.containerd.endpoint}`];
    const flags = [...runtime, ...(options.flags ?? [])];
    return Agent.prepare(cluster, {
      name: this.name,
      rootDir: join(this.dir, "lib/limpet"),
      ...options,
      flags,
      machine: this,
    });
  }

  async startAgent(cluster: Cluster | undefined, options: AgentOptions = {}): Promise<Agent> {
    return (await this.prepareAgent(cluster, options)).start();
  }

  /** Starts the real kubelet, with default settings wherever they work. Its kubeconfig is /var/lib/kubelet/kubeconfig. */
  async startKubelet(cluster: Cluster, options: KubeletOptions = {}): Promise<Child> {
    const { server = cluster.server } = options;
    const file = (name: string): string => `/var/lib/kubelet/${name}`;
    const config = {
      apiVersion: "kubelet.config.k8s.io/v1beta1",
      kind: "KubeletConfiguration",
      containerRuntimeEndpoint: this.containerd.endpoint,
      authentication: { x509: { clientCAFile: cluster.caFile } },
      rotateCertificates: options.bootstrap ?? false,
      failSwapOn: false,
      // Without it, every sync of a pod posts a MissingClusterDNS event.
      clusterDNS: ["10.96.0.10"],
      // The default is under /usr, which is shared.
      volumePluginDir: file("volume-plugins"),
      // A full shared disk must not cost the only copy of the images, nor evict pods.
      imageGCHighThresholdPercent: 100,
      evictionHard: { "memory.available": "100Mi" },
      ...options.config,
    };
    await Bun.write(this.path(file("config.json")), JSON.stringify(config));
    const flags = [
      `--config=${file("config.json")}`,
      `--kubeconfig=${file("kubeconfig")}`,
      `--node-ip=${this.wire.address}`,
    ];
    if (options.bootstrap) {
      await Bun.write(this.path(file("bootstrap")), cluster.kubeconfig({ token: cluster.bootstrapToken }, { server }));
      flags.push(`--bootstrap-kubeconfig=${file("bootstrap")}`);
    } else {
      await Bun.write(this.path(file("kubeconfig")), await cluster.nodeKubeconfig(this.name, { server }));
    }
    const command = options.command ?? [await program("kubelet")];
    return this.spawn([...command, ...flags, ...(options.flags ?? [])], { env: plainEnv(options.env) });
  }
}
