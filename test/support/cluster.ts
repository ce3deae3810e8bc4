/** A throw-away control plane of the real programs, with Node,RBAC authorization and NodeRestriction. */
import { generateKeyPairSync, randomBytes } from "node:crypto";
import { isIPv6 } from "node:net";
import { join } from "node:path";
import { Api, type Json } from "./api.ts";
import { tempDir } from "./cleanup.ts";
import { allowJoining, createBootstrapToken } from "./joining.ts";
import { base64, certificateUser, kubeconfigText } from "./kubeconfig.ts";
import { Authority, type CertificateOptions, type KeyPair } from "./pki.ts";
import { freePort } from "./ports.ts";
import { Child, lastLines, must, plainEnv, type Result, type RunOptions, run } from "./process.ts";
import { type Program, program } from "./tools.ts";
import { Hopeless, until } from "./wait.ts";

/** A network namespace to run in, such as a `Network` from network.ts. */
export interface Placement {
  /** The control plane's address there. */
  address: string;
  /** Prefixes a command so that it runs there. */
  wrap(command: string[]): string[];
  /** A loopback port of this process that leads to a port there. */
  expose(port: number, host?: string): Promise<number>;
}

export interface ClusterOptions {
  /** The longest life of a certificate that the cluster signs, such as "10m". Default: a year. */
  signingDuration?: string;
  /** How long a silent Node stays Ready. Default: "50s". */
  gracePeriod?: string;
  scheduler?: boolean;
  /** false leaves out the controller manager: nothing signs, taints or collects, and the start is quicker. */
  controllers?: boolean;
  apiServerFlags?: string[];
  controllerFlags?: string[];
  /** Default: 127.0.0.1. "::1" works too. */
  bindAddress?: string;
  network?: Placement;
  /** Node names for `nodeTokens`, besides those that `takeTokenNode` hands out. */
  tokenNodes?: string[];
}

export interface CaRoles {
  /** Signs the API server's certificate. */
  server: Authority;
  /** Signs requests. */
  signer: Authority;
  /** Those whose certificates the API server accepts. */
  clients: Authority[];
}

const AUDIT_POLICY = {
  apiVersion: "audit.k8s.io/v1",
  kind: "Policy",
  omitStages: ["RequestReceived"],
  rules: [{ level: "Request", userGroups: ["system:nodes", "system:bootstrappers"] }, { level: "None" }],
};
const SPARE_TOKEN_NODES = 256;

/** A name that no other test on the same cluster has, like "edge-3fa9c1". */
export const uniqueName = (prefix = "edge"): string => `${prefix}-${randomBytes(3).toString("hex")}`;

export const hostPort = (host: string, port: number): string => `${isIPv6(host) ? `[${host}]` : host}:${port}`;

export class Cluster {
  readonly dir = tempDir("cluster");
  readonly caFile = join(this.dir, "ca.crt");
  /** For kubectl, from this process's network namespace. */
  readonly adminKubeconfig = join(this.dir, "admin.conf");
  /** The same for programs on the cluster's own network. */
  readonly innerKubeconfig = join(this.dir, "components.conf");
  /** The API server's address, port and URL as nodes see them. */
  readonly host: string;
  port = 0;
  server = "";
  /** The API server as this process reaches it, which differs only in a network namespace. */
  local = { host: "", port: 0 };
  /** Acts as an administrator. */
  api!: Api;
  /** The API server's certificate, for 127.0.0.1, ::1, localhost, kubernetes and `host`. */
  serving!: KeyPair;
  /** A token for `limpet join` or a bootstrap kubeconfig; the CA's hash is `ca.pin`. */
  bootstrapToken = "";

  readonly #secret = randomBytes(12).toString("hex");
  readonly #children = new Map<Program, Child>();
  readonly #accountKey = generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey;
  #etcdUrl = "";
  #tokenNodesTaken = 0;

  private constructor(
    readonly ca: Authority,
    private readonly options: ClusterOptions,
  ) {
    this.host = options.network?.address ?? options.bindAddress ?? "127.0.0.1";
  }

  /** Returns once nodes can join, in 5 to 10 s. */
  static async start(options: ClusterOptions = {}): Promise<Cluster> {
    const cluster = new Cluster(await Authority.create(), options);
    try {
      await cluster.#boot();
    } catch (error) {
      await cluster.stop();
      throw error;
    }
    return cluster;
  }

  async #boot(): Promise<void> {
    const { network, controllers = true, scheduler } = this.options;
    this.port = await freePort();
    this.server = `https://${hostPort(this.host, this.port)}`;
    this.local = network
      ? { host: "127.0.0.1", port: await network.expose(this.port, this.host) }
      : { host: this.host, port: this.port };
    await this.#writeFiles();
    await this.#startEtcd();
    await this.startApiServer();
    await allowJoining(this.api, this.server, this.ca.cert);
    if (scheduler) await this.#spawn("kube-scheduler", this.#componentFlags);
    if (controllers) await this.#startControllers();
    this.bootstrapToken = await createBootstrapToken(this.api, { awaitSignature: controllers });
  }

  #path(name: string): string {
    return join(this.dir, name);
  }

  async #writeFiles(roles: CaRoles = { server: this.ca, signer: this.ca, clients: [this.ca] }): Promise<void> {
    const hosts = [...new Set(["127.0.0.1", "::1", "localhost", "kubernetes", "10.96.0.1", this.host])];
    this.serving = await roles.server.issue("CN=kube-apiserver", { hosts });
    const admin = await roles.signer.issue("O=system:masters, CN=admin");
    const trust = { "certificate-authority-data": base64(roles.server.cert) };
    this.api = new Api(`https://${hostPort(this.local.host, this.local.port)}`, roles.server.cert, this.#secret);
    const spares = Array.from({ length: SPARE_TOKEN_NODES }, (_, index) => `token-node-${index}`);
    const tokens = [...spares, ...(this.options.tokenNodes ?? [])].flatMap((name) =>
      this.nodeTokens(name).map((token) => `${token},system:node:${name},${name},system:nodes`),
    );
    const files = {
      "ca.crt": roles.clients.map(({ cert }) => cert).join(""),
      "signer.crt": roles.signer.cert,
      "ca.key": roles.signer.key,
      "serving.pem": this.serving.cert + this.serving.key,
      "admin.pem": admin.cert + admin.key,
      "accounts.key": this.#accountKey.export({ type: "sec1", format: "pem" }),
      "tokens.csv": [`${this.#secret},admin,admin,system:masters`, ...tokens].join("\n"),
      "audit.json": JSON.stringify(AUDIT_POLICY),
      "components.conf": this.kubeconfig(certificateUser(admin), trust),
      "admin.conf": this.kubeconfig(certificateUser(admin), {
        ...trust,
        server: `https://${hostPort(this.local.host, this.local.port)}`,
      }),
    };
    for (const [name, text] of Object.entries(files)) await Bun.write(this.#path(name), text);
  }

  async #spawn(name: Program, flags: string[]): Promise<void> {
    const command = [await program(name), ...flags];
    this.#children.set(name, new Child(this.options.network?.wrap(command) ?? command, { env: plainEnv() }));
  }

  async #until(name: Program, probe: () => Promise<unknown>): Promise<void> {
    const alive = (): Promise<unknown> => {
      for (const [each, child] of this.#children) {
        if (!child.running) throw new Hopeless(`${each} exited:\n${lastLines(child.output)}`);
      }
      return probe();
    };
    await until(`${name} to start`, alive, { timeoutMs: 110_000, explain: () => lastLines(this.log(name)) });
  }

  async #startEtcd(): Promise<void> {
    this.#etcdUrl ||= `http://127.0.0.1:${await freePort()}`;
    const help = await run([await program("etcd"), "--help"]);
    const prefix = /--watch-progress-notify-interval/.test(help.stdout + help.stderr) ? "" : "experimental-";
    await this.#spawn("etcd", [
      `--data-dir=${this.#path("etcd")}`,
      `--listen-client-urls=${this.#etcdUrl}`,
      `--advertise-client-urls=${this.#etcdUrl}`,
      `--listen-peer-urls=http://127.0.0.1:${await freePort()}`,
      "--unsafe-no-fsync",
      // Without frequent progress notices, etcd 3.4 fails a watch that names no resourceVersion.
      `--${prefix}watch-progress-notify-interval=1s`,
    ]);
  }

  /** Starts the API server again after `stopApiServer`, on the same port and data. */
  async startApiServer(): Promise<void> {
    await this.#spawn("kube-apiserver", [
      `--bind-address=${this.host}`,
      `--secure-port=${this.port}`,
      // The API server refuses to advertise loopback. Nothing dials this documentation address.
      "--advertise-address=192.0.2.1",
      "--endpoint-reconciler-type=none",
      `--etcd-servers=${this.#etcdUrl}`,
      "--service-cluster-ip-range=10.96.0.0/16",
      `--tls-cert-file=${this.#path("serving.pem")}`,
      `--tls-private-key-file=${this.#path("serving.pem")}`,
      `--client-ca-file=${this.caFile}`,
      `--token-auth-file=${this.#path("tokens.csv")}`,
      `--kubelet-client-certificate=${this.#path("admin.pem")}`,
      `--kubelet-client-key=${this.#path("admin.pem")}`,
      "--kubelet-preferred-address-types=InternalIP",
      `--service-account-key-file=${this.#path("accounts.key")}`,
      `--service-account-signing-key-file=${this.#path("accounts.key")}`,
      "--service-account-issuer=https://kubernetes.default.svc",
      "--allow-privileged",
      "--authorization-mode=Node,RBAC",
      "--enable-admission-plugins=NodeRestriction",
      "--enable-bootstrap-token-auth",
      `--audit-policy-file=${this.#path("audit.json")}`,
      `--audit-log-path=${this.#path("audit.log")}`,
      ...(this.options.apiServerFlags ?? []),
    ]);
    await this.#until("kube-apiserver", () => this.api.text("/readyz"));
  }

  async stopApiServer(signal: NodeJS.Signals = "SIGKILL"): Promise<void> {
    await this.#children.get("kube-apiserver")?.stop(signal);
    this.#children.delete("kube-apiserver");
  }

  /** Copies etcd's data. The result stops the API server and etcd, puts the copy back, and starts them again. */
  async backUpEtcd(): Promise<() => Promise<void>> {
    const [data, copy] = [this.#path("etcd"), this.#path("etcd-copy")];
    const etcd = this.#children.get("etcd");
    etcd?.signal("SIGSTOP");
    await must(["cp", "-a", data, copy]).finally(() => etcd?.signal("SIGCONT"));
    return async () => {
      await this.stopApiServer();
      await etcd?.stop("SIGKILL");
      await must(["sh", "-ec", 'rm -r "$0"; mv "$1" "$0"', data, copy]);
      await this.#startEtcd();
      await this.startApiServer();
    };
  }

  /** Restarts the API server and the controller manager with those CAs. */
  async useCas(roles: CaRoles): Promise<void> {
    await this.#children.get("kube-controller-manager")?.stop();
    this.#children.delete("kube-controller-manager");
    await this.stopApiServer();
    await this.#writeFiles(roles);
    await this.startApiServer();
    await this.#startControllers();
  }

  get #componentFlags(): string[] {
    return [`--kubeconfig=${this.innerKubeconfig}`, "--leader-elect=false", "--secure-port=0"];
  }

  async #startControllers(): Promise<void> {
    await this.#spawn("kube-controller-manager", [
      ...this.#componentFlags,
      "--controllers=*,bootstrapsigner,tokencleaner",
      `--cluster-signing-cert-file=${this.#path("signer.crt")}`,
      `--cluster-signing-key-file=${this.#path("ca.key")}`,
      `--cluster-signing-duration=${this.options.signingDuration ?? "8760h"}`,
      `--node-monitor-grace-period=${this.options.gracePeriod ?? "50s"}`,
      `--root-ca-file=${this.caFile}`,
      `--service-account-private-key-file=${this.#path("accounts.key")}`,
      // The default is under /usr, and gets created.
      `--flex-volume-plugin-dir=${this.#path("flex")}`,
      "--kube-api-qps=200",
      ...(this.options.controllerFlags ?? []),
    ]);
    await this.#until("kube-controller-manager", () =>
      this.api.find("/api/v1/namespaces/default/serviceaccounts/default"),
    );
  }

  /** A kubeconfig's text for this cluster. `cluster` adds or replaces fields, such as `{ server: relay.server }`. */
  kubeconfig(user: Json, cluster: Json = {}): string {
    return kubeconfigText(
      { server: this.server, "certificate-authority-data": base64(this.ca.cert), ...cluster },
      user,
    );
  }

  /** A kubeconfig's text with a new certificate for that node. */
  async nodeKubeconfig(name: string, options: CertificateOptions & { server?: string } = {}): Promise<string> {
    const user = certificateUser(await this.ca.issueNode(name, options));
    return this.kubeconfig(user, { server: options.server ?? this.server });
  }

  /** Three bearer tokens, each of which authenticates as a node named in the `tokenNodes` option. */
  nodeTokens(name: string): [string, string, string] {
    const token = (index: number): string => `${Bun.hash(`${this.#secret} ${name}`).toString(16)}-secret-${index}`;
    return [token(0), token(1), token(2)];
  }

  /** An unused node name with its tokens. The API server reads tokens only at its start, hence the fixed names. */
  takeTokenNode(): { name: string; tokens: [string, string, string] } {
    if (this.#tokenNodesTaken === SPARE_TOKEN_NODES) throw new Error("every token node is taken");
    const name = `token-node-${this.#tokenNodesTaken++}`;
    return { name, tokens: this.nodeTokens(name) };
  }

  /** The arguments of `limpet` or `kubeadm` that join this cluster. */
  joinArgs(token = this.bootstrapToken): string[] {
    return ["join", hostPort(this.host, this.port), "--token", token, "--discovery-token-ca-cert-hash", this.ca.pin];
  }

  /** kubectl as admin, as a command line for a `Child`. */
  async kubectlCommand(args: string[]): Promise<string[]> {
    return [
      await program("kubectl"),
      `--kubeconfig=${this.adminKubeconfig}`,
      `--cache-dir=${this.#path("cache")}`,
      ...args,
    ];
  }

  /** Runs kubectl as admin. It must succeed; returns its output. */
  async kubectl(args: string[], options: RunOptions = {}): Promise<string> {
    return must(await this.kubectlCommand(args), { env: plainEnv(), ...options });
  }

  async tryKubectl(args: string[], options: RunOptions = {}): Promise<Result> {
    return run(await this.kubectlCommand(args), { env: plainEnv(), ...options });
  }

  /** Audit events, with request bodies, of all nodes and bootstrap tokens, or of one node. A watch shows up twice. */
  async audit(node?: string): Promise<Json[]> {
    const lines = (await Bun.file(this.#path("audit.log")).text()).split("\n").slice(0, -1);
    const wanted = node ? lines.filter((line) => line.includes(`"username":"system:node:${node}"`)) : lines;
    return wanted.map((line) => JSON.parse(line));
  }

  log(name: Program): string {
    return this.#children.get(name)?.output ?? "";
  }

  async stop(): Promise<void> {
    await Promise.all([...this.#children.values()].map((child) => child.stop()));
    this.#children.clear();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }
}

let shared: Promise<Cluster> | undefined;

/**
 * One default cluster for all files of a run, started on first use: `const cluster = await sharedCluster()` at the top
 * of a file. Use `uniqueName`, and start your own cluster to stop its API server or change what all nodes depend on.
 */
export function sharedCluster(): Promise<Cluster> {
  shared ??= Cluster.start();
  return shared;
}
