/** containerd's files and images on a throw-away machine. */

import { join } from "node:path";
import { containerdPath } from "./containerd-versions.ts";
import { BUSYBOX, buildImage, type ImageOptions, imageArchive, PAUSE } from "./images.ts";
import { plainEnv } from "./process.ts";
import type { Sandbox } from "./sandbox.ts";
import { DEBIAN_PACKAGES, debianPackages } from "./tools.ts";
import { until } from "./wait.ts";

export interface ContainerdOptions {
  /** Default: 10.88.0.0/24. With false there is no CNI configuration, so the runtime's network is not ready. */
  podCidr?: string | false;
  /** Only on a machine with systemd. */
  systemdCgroup?: boolean;
  /** 1 is the one that Debian installs: 1.6 on Debian 12. Default: LIMPET_CONTAINERD, or 1. */
  containerdVersion?: 1 | 1.7 | 2;
}

export const DEFAULT_CONTAINERD = ([1.7, 2] as const).find((it) => `${it}` === process.env.LIMPET_CONTAINERD) ?? 1;

export class Containerd {
  /** Its files, at the same path here and on the machine. */
  readonly dir: string;
  /** This process can connect to it too. On the machine, /run/containerd/containerd.sock links to it. */
  readonly socket: string;
  /** For `--container-runtime-endpoint`. */
  readonly endpoint: string;
  /** What goes before containerd and ctr, to choose their version. */
  #prefix: string[] = [];
  #hasImages = false;

  constructor(private readonly machine: Sandbox) {
    this.dir = join(machine.dir, "runtime");
    this.socket = join(this.dir, "containerd.sock");
    this.endpoint = `unix://${this.socket}`;
  }

  get command(): string[] {
    return [...this.#prefix, "containerd", "--config", join(this.dir, "config.toml")];
  }

  async configure(options: ContainerdOptions): Promise<void> {
    const { podCidr = "10.88.0.0/24", systemdCgroup = false, containerdVersion = DEFAULT_CONTAINERD } = options;
    await debianPackages(...DEBIAN_PACKAGES.runtime);
    if (containerdVersion !== 1)
      this.#prefix = ["env", `PATH=${await containerdPath(containerdVersion)}:${plainEnv().PATH}`];
    const config = `
      version = 2
      grpc.address = "${this.socket}"
      # It would create /opt/containerd.
      disabled_plugins = ["io.containerd.internal.v1.opt"]
      [plugins."io.containerd.grpc.v1.cri"]
      sandbox_image = "${PAUSE}"
      # Needed wherever CAP_SYS_RESOURCE is missing.
      restrict_oom_score_adj = true
      # Profiles belong to the whole kernel.
      disable_apparmor = true
      cni = { bin_dir = "/usr/lib/cni", conf_dir = "${this.dir}/cni" }
      registry.config_path = "${this.dir}/registries"
      [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
      runtime_type = "io.containerd.runc.v2"
      options.SystemdCgroup = ${systemdCgroup}`;
    await Bun.write(join(this.dir, "config.toml"), config);
    if (podCidr) await this.configureNetwork(podCidr);
  }

  /** Writes the CNI configuration: a bridge, with host ports. */
  async configureNetwork(subnet: string): Promise<void> {
    const ipam = { type: "host-local", subnet, dataDir: "/run/cni-ipam", routes: [{ dst: "0.0.0.0/0" }] };
    const plugins = [
      { type: "bridge", bridge: "cni0", isGateway: true, ipMasq: true, ipam },
      { type: "portmap", capabilities: { portMappings: true } },
    ];
    await Bun.write(
      join(this.dir, "cni/10-pods.conflist"),
      JSON.stringify({ cniVersion: "1.0.0", name: "pods", plugins }),
    );
  }

  /** Allows pulls over plain HTTP from a registry's "host:port". */
  async trust(address: string): Promise<void> {
    await Bun.write(join(this.dir, "registries", address, "hosts.toml"), `[host."http://${address}"]\n`);
  }

  /** Waits for the daemon, and the first time gives it the busybox and pause images. */
  async untilUp(explain: () => string | Promise<string>): Promise<void> {
    await until("containerd to answer", () => this.ctr("--connect-timeout=200ms", "version"), {
      intervalMs: 30,
      explain,
    });
    if (this.#hasImages) return;
    await Promise.all([
      this.importImage(BUSYBOX),
      this.importImage(PAUSE, { config: { Cmd: ["sleep", "2147483647"] } }),
    ]);
    this.#hasImages = true;
  }

  /** Runs ctr in the namespace of CRI, and returns its output. */
  ctr(...args: string[]): Promise<string> {
    return this.machine.must([...this.#prefix, "ctr", "--address", this.socket, "--namespace", "k8s.io", ...args]);
  }

  /** The path of the runc that it uses. */
  async runc(): Promise<string> {
    return (await this.machine.must([...this.#prefix, "sh", "-c", "command -v runc"])).trim();
  }

  /** For a version such as "2.3". */
  async isAtLeast(least: string): Promise<boolean> {
    const [, version] = /Server:\s+Version:\s+v?(\d+\.\d+)/.exec(await this.ctr("version")) ?? [];
    return Bun.semver.order(`${version}.0`, `${least}.0`) >= 0;
  }

  /** Adds a variant of busybox under a name such as "localhost/app:2". */
  async importImage(name: string, options: ImageOptions = {}): Promise<void> {
    const file = join(this.dir, `${encodeURIComponent(name)}.tar`);
    await Bun.write(file, await imageArchive(name, await buildImage(options)));
    await this.ctr("images", "import", file);
    // CRI learns of an image a moment later, and then labels it.
    const managed = `name==${name},labels."io.cri-containerd.image"==managed`;
    await until(`CRI to see ${name}`, () => this.ctr("images", "list", "--quiet", managed), { intervalMs: 20 });
  }

  /** The same, with the name by digest that a pull would have given it. */
  async addPulledImage(name: string, options: ImageOptions = {}): Promise<void> {
    await this.importImage(name, options);
    const [digest] = /sha256:\w+/.exec(await this.ctr("images", "list", `name==${name}`)) ?? [];
    const byDigest = `registry.example/${name.replace(/.*\/|:.*/g, "")}@${digest}`;
    await this.ctr("images", "tag", name, byDigest);
  }

  /** The running processes of containers and sandboxes, by their CRI id. A pid is as the machine sees it. */
  async tasks(): Promise<Map<string, number>> {
    const rows = (await this.ctr("tasks", "list")).split("\n").map((line) => line.trim().split(/\s+/));
    return new Map(rows.filter(([, , status]) => status === "RUNNING").map(([id = "", pid]) => [id, Number(pid)]));
  }
}
