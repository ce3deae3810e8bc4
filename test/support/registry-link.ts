/** Faults of the way to a registry alone, which leave the API server's connection as it is. Needs root. */
import { randomBytes } from "node:crypto";
import type { Network } from "./network.ts";
import type { Registry } from "./registry.ts";
import { until } from "./wait.ts";

/** An image whose one layer is larger by that much, and shares nothing with any other. */
export const padded = (bytes: number): { files: Record<string, Uint8Array> } => ({
  files: { pad: randomBytes(bytes) },
});

export class RegistryLink {
  readonly #table: string;
  readonly #down: string;
  readonly #up: string;

  private constructor(
    private readonly network: Network,
    registry: Registry,
    device: string,
  ) {
    const port = registry.address.split(":")[1];
    this.#table = `ip registry_${port}_${device.replaceAll(".", "_")}`;
    this.#down = `ip daddr ${device} tcp sport ${port}`;
    this.#up = `ip saddr ${device} tcp dport ${port}`;
  }

  /** `device` is its address. */
  static async between(network: Network, registry: Registry, device: string): Promise<RegistryLink> {
    const link = new RegistryLink(network, registry, device);
    await network.sh(`nft 'add table ${link.#table} {
      chain up { type filter hook input priority 0; }
      chain down { type filter hook output priority 0; }
      chain count { type filter hook postrouting priority 0; ${link.#down} counter; }
    }'`);
    return link;
  }

  /** What has passed from the registry to the device, with IP and TCP headers. */
  async bytes(): Promise<number> {
    return Number(/bytes (\d+)/.exec(await this.network.sh(`nft list chain ${this.#table} count`))?.[1]);
  }

  /** Lets that many more bytes through to the device, and then silently none. */
  async allow(bytes: number): Promise<void> {
    await this.#set("", `${this.#down} quota over ${Math.round(bytes)} bytes drop`);
  }

  async untilHeld(timeoutMs?: number): Promise<void> {
    const isUsedUp = async (): Promise<boolean> => {
      const rule = await this.network.sh(`nft -j list chain ${this.#table} down`);
      const { val, val_unit, used = 0, used_unit = "bytes" } = JSON.parse(/"quota": ?({.*?})/.exec(rule)?.[1] ?? "{}");
      const scale = (unit: string): number => 1024 ** ["bytes", "kbytes", "mbytes"].indexOf(unit);
      return used * scale(used_unit) >= val * scale(val_unit);
    };
    await until("the pull to use up its bytes", isUsedUp, { intervalMs: 100, timeoutMs });
  }

  /** Resets the device's connections, and then allows `bytes` on new ones. */
  async reset(bytes = 2 ** 40): Promise<void> {
    const ports = await this.#ports();
    await this.#set(
      `${this.#up} tcp sport { ${ports} } reject with tcp reset`,
      // The device learns of the reset when it acknowledges the one segment that is sent again.
      `${this.#down} tcp dport != { ${ports} } quota over ${Math.round(bytes)} bytes drop`,
    );
  }

  /** The device's present connections die silently, as when a NAT forgets them. New ones work. */
  async freeze(): Promise<void> {
    await this.#set("", `${this.#down} tcp dport { ${await this.#ports()} } drop`);
  }

  heal(): Promise<void> {
    return this.#set("", "");
  }

  async #ports(): Promise<string> {
    const [, device, port] = /daddr (\S+) tcp sport (\d+)/.exec(this.#down) ?? [];
    const sockets = await this.network.sh(`ss -Htn state connected dst ${device} sport = :${port}`);
    return [...sockets.matchAll(/:(\d+)\s*$/gm)].map(([, each]) => each).join() || "1";
  }

  async #set(up: string, down: string): Promise<void> {
    const commands = Object.entries({ up, down }).flatMap(([chain, rule]) => [
      `flush chain ${this.#table} ${chain}`,
      ...(rule ? [`add rule ${this.#table} ${chain} ${rule}`] : []),
    ]);
    await this.network.sh(`nft '${commands.join("; ")}'`);
  }
}
