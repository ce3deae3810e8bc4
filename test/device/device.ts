/** A guest as its operator and its cluster see it. */
import { expect } from "bun:test";
import { condition, type Json, leasePath, nodePath } from "../support/api.ts";
import type { Cluster } from "../support/cluster.ts";
import { container, isReady } from "../support/pods.ts";
import { until } from "../support/wait.ts";
import { type Guest, PATIENCE_MS } from "./guest.ts";

export const CONFIG = "/etc/limpet/config.yaml";
export const RUNS_PODS = "containerRuntimeEndpoint: unix:///run/containerd/containerd.sock\nclusterDNS: [10.96.0.10]\n";
const PODS = "/api/v1/namespaces/default/pods";

export class Device {
  constructor(
    readonly guest: Guest,
    readonly cluster: Cluster,
  ) {}

  until<T>(what: string, probe: () => T | Promise<T>): ReturnType<typeof until<T>> {
    return until(what, probe, { timeoutMs: PATIENCE_MS, intervalMs: 500 });
  }

  /** Writes the config file, and waits until it is on the disk. */
  async configure(text: string): Promise<void> {
    await this.guest.sh(`mkdir -p /etc/limpet; printf %s ${Bun.$.escape(text)} >${CONFIG}; sync`);
  }

  get joinCommand(): string {
    return `limpet ${this.cluster.joinArgs().join(" ")}`;
  }

  /** The quick start, with the binary of that name in /media. */
  async setUp(binary = "limpet", config = RUNS_PODS): Promise<void> {
    await this.configure(config);
    await this.guest.sh(`/media/${binary} install; ${this.joinCommand}`);
    await this.untilReady();
  }

  /** Waits until the cluster has the Node Ready from this very boot, and the agent agrees. */
  async untilReady(): Promise<Json> {
    const { api } = this.cluster;
    const bootId = await this.guest.sh("cat /proc/sys/kernel/random/boot_id");
    const node = await this.until("the Node to be Ready", async () => {
      const found = await api.get(nodePath(this.guest.name));
      const isCurrent = found.status.nodeInfo.bootID === bootId && (await api.find(leasePath(this.guest.name)));
      return isCurrent && condition(found, "Ready").status === "True" && found;
    });
    await this.guest.sh("limpet wait --ready --timeout 5m");
    return node;
  }

  async status(): Promise<Json> {
    return JSON.parse(await this.guest.sh("limpet status --output json"));
  }

  async problems(): Promise<string[]> {
    return (await this.status()).problems.map(({ code }: Json) => code);
  }

  /** The name in /media of the binary that the service runs. */
  runningBinary(): Promise<string> {
    return this.guest.sh(`exe=/proc/$(systemctl show --value -p MainPID limpet)/exe
      cd /media; for file in *; do ! cmp -s $exe $file || echo $file; done`);
  }

  /** A figure of the agent's /proc/PID/status, in MiB. */
  async memoryMib(field: "RssAnon" | "VmRSS"): Promise<number> {
    const line = await this.guest.sh(`grep ${field} /proc/$(systemctl show --value -p MainPID limpet)/status`);
    return Number(/\d+/.exec(line)?.[0]) / 1024;
  }

  #path(name: string): string {
    return `${PODS}/${this.guest.name}-${name}`;
  }

  /** `main` adds to its one container. It tolerates any taint, so that only the device ends it. */
  createPod(name: string, main: Json = {}, spec: Json = {}): Promise<Json> {
    return this.cluster.api.create(PODS, {
      metadata: { name: `${this.guest.name}-${name}` },
      spec: {
        nodeName: this.guest.name,
        tolerations: [{ operator: "Exists" }],
        containers: [container(main)],
        ...spec,
      },
    });
  }

  pod(name: string): Promise<Json> {
    return this.cluster.api.find(this.#path(name));
  }

  untilPod(name: string, what: string, holds: (pod: Json) => unknown): Promise<Json> {
    return this.until(`the pod ${name} ${what}`, async () => {
      const pod = await this.pod(name);
      if (!holds(pod)) throw new Error(JSON.stringify(pod?.status));
      return pod;
    });
  }

  async runPod(name: string, main: Json = {}, spec: Json = {}): Promise<Json> {
    await this.createPod(name, main, spec);
    return this.untilPod(name, "to be Ready", isReady);
  }

  /** Runs a script in the pod, through the API server and the node API. */
  async exec(name: string, script: string): Promise<string> {
    const args = ["exec", `${this.guest.name}-${name}`, "--", "sh", "-c", script];
    return (await this.cluster.kubectl(args, { timeoutMs: PATIENCE_MS })).trim();
  }

  /** A status from before a power cut says Ready too, so this also asks the container itself. */
  async untilRunning(name: string): Promise<void> {
    await this.until(`the pod ${name} to run`, async () => isReady(await this.pod(name)) && this.exec(name, "echo up"));
  }

  /** Deletes pods, and checks that nothing of them is left. */
  async deletePods(...names: string[]): Promise<void> {
    const uids = await Promise.all(
      names.map(async (name) => (await this.cluster.api.delete(this.#path(name))).metadata.uid),
    );
    for (const name of names) await this.until(`the pod ${name} to be gone`, async () => !(await this.pod(name)));
    const pattern = uids.map((uid) => uid.replaceAll("-", ".")).join("|");
    const left = `{ cat /proc/mounts; find /sys/fs/cgroup/kubepods.slice -type d; ls /var/lib/limpet/*/; } | grep -E '${pattern}' || true`;
    await this.until("the pods' mounts, cgroups and files to go", async () => {
      expect(await this.guest.sh(left)).toBe("");
      return true;
    });
  }
}
