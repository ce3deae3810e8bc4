/** A private network, 10.77.0.0/24, with no route out. Needs root. */
import { readlink } from "node:fs/promises";
import type { Placement } from "./cluster.ts";
import { Forwarder } from "./forwarder.ts";
import { Child, must, plainEnv } from "./process.ts";
import { DEBIAN_PACKAGES, debianPackages } from "./tools.ts";
import { until } from "./wait.ts";

/** A host's link to the network. It keeps its name and addresses when the host reboots. */
export class Wire {
  /** The name of its end in the network's namespace, for firewall rules. The host's end is eth0. */
  readonly name: string;
  readonly address: string;

  constructor(
    private readonly network: Network,
    readonly index: number,
  ) {
    this.name = `v${index}`;
    this.address = `10.77.0.${10 + index}`;
  }

  /** Gives the network namespace of `pid` its eth0. A wire that was cut stays cut. */
  async plug(pid: number): Promise<void> {
    const mac = `02:00:00:77:01:${this.index.toString(16).padStart(2, "0")}`;
    await this.network.sh(`
      ip link del ${this.name} 2>/dev/null || true
      ip link add ${this.name} master br0 up type veth peer name eth0 address ${mac} netns ${pid}
      # Packets for a host that is gone would be flooded to all the others, and counted as their traffic.
      bridge link set dev ${this.name} flood off
      bridge fdb replace ${mac} dev ${this.name} master static
      nsenter --net=/proc/${pid}/ns/net sh -ec '
        echo 1 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6 || true
        ip addr add ${this.address}/24 dev eth0; ip link set eth0 up; ip route add default via ${this.network.address}'`);
  }

  /** Applies an nftables statement, such as "numgen random mod 100 < 20 drop", to IP packets in both directions. */
  async filter(statement: string): Promise<void> {
    const chain = (name: string, hook: string, side: string): string =>
      `chain ${name} { type filter hook ${hook} priority 0; ip ${side} ${this.address} ${statement}; }`;
    const rules = `table ip ${this.name} {\n${chain("up", "prerouting", "saddr")}\n${chain("down", "postrouting", "daddr")}\n}\n`;
    await must(this.network.wrap(["nft", "-f", "-"]), { env: plainEnv(), stdin: rules });
  }

  /** Silently drops every packet. */
  cut(): Promise<void> {
    return this.filter("drop");
  }

  /** Undoes `cut` and `filter`. */
  async heal(): Promise<void> {
    await this.network.sh(`nft add table ip ${this.name}; nft delete table ip ${this.name}`);
  }

  /** Bytes that the host has sent and received since it booted, Ethernet headers included. */
  async bytes(): Promise<{ sent: number; received: number }> {
    const [{ stats64 }] = JSON.parse(await this.network.sh(`ip -json -stats link show ${this.name}`));
    return { sent: stats64.rx.bytes, received: stats64.tx.bytes };
  }
}

/** `Cluster.start({ network })` puts a control plane on it, and `Host.start({ network })` a device. */
export class Network implements Placement {
  readonly address = "10.77.0.1";
  readonly #holder = new Child(["unshare", "--net", "sleep", "infinity"]);
  readonly #forwarder = new Forwarder(this.#holder.pid);
  #wires = 0;

  private constructor() {}

  static async create(): Promise<Network> {
    await debianPackages(...DEBIAN_PACKAGES.network);
    const network = new Network();
    const ours = await readlink("/proc/self/ns/net");
    // Nothing may be configured until the holder has left this process's namespace.
    await until("a network namespace", async () => (await readlink(`/proc/${network.#holder.pid}/ns/net`)) !== ours, {
      intervalMs: 5,
      explain: () => network.#holder.output,
    });
    await network.sh(`
      echo 0 >/proc/sys/net/ipv4/ip_forward
      # The bridge and its ports would solicit routers, and that would count as the devices' traffic.
      echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6 || true
      ip link set lo up
      ip link add br0 address 02:00:00:77:00:01 up type bridge
      ip addr add ${network.address}/24 dev br0`);
    return network;
  }

  wrap(command: string[]): string[] {
    return ["nsenter", `--net=/proc/${this.#holder.pid}/ns/net`, ...command];
  }

  /** Runs a script in the network's namespace. It must succeed; returns its output. */
  sh(script: string): Promise<string> {
    return must(this.wrap(["sh", "-ec", script]), { env: plainEnv() });
  }

  /** A loopback port of this process that leads to a port of the network, or of a host on it. */
  expose(port: number, host: string = this.address): Promise<number> {
    return this.#forwarder.expose({ host, port });
  }

  /** Lets hosts reach a loopback port of this process, such as a relay's, as 10.77.0.1 and the same port. */
  publish(port: number): Promise<void> {
    return this.#forwarder.publish({ host: this.address, port }, port);
  }

  newWire(): Wire {
    return new Wire(this, ++this.#wires);
  }

  async stop(): Promise<void> {
    await this.#forwarder.stop();
    await this.#holder.stop();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }
}
