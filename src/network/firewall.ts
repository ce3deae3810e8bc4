import type { System } from "../system/system.ts";
import { contains, type Family, ipFromBytes } from "../values/cidr.ts";
import { forgetUdpFlows } from "./conntrack.ts";
import { allowLoopbackTo, type DeviceAddress, enableForwarding } from "./device-links.ts";
import { releaseForwarding } from "./forwarding.ts";
import { setLoopbackRoutes } from "./loopback.ts";
import { fingerprint, generation, heldFamilies, loadRules, readSet } from "./nftables.ts";
import { type Affinities, type RulesInput, removalScript, rulesScript, TRIED_SET } from "./rules.ts";
import type { Address } from "./service-ports.ts";
import { isStale, type UdpTargets, udpTargets } from "./stale-flows.ts";

const affinities: Affinities = (family, set) =>
  readSet(family, set).map(({ key, expiresInMs }) => ({ ip: ipFromBytes(key), expiresInMs }));

/** Makes the kernel hold the rules and routes that an input asks for. They outlast the agent. */
export class Firewall {
  /** The hash of the script in force, and what the kernel then held. */
  #loaded: { hash: bigint | number; families: Family[]; held: string; generation: number | undefined } | undefined;
  #udpTargets: UdpTargets = new Map();

  constructor(private readonly system: Pick<System, "clock" | "run" | "env">) {}

  /** False once somebody has flushed or changed the rules. */
  isIntact(): boolean {
    const loaded = this.#loaded;
    if (!loaded) return false;
    const now = generation();
    if (now !== loaded.generation && fingerprint(loaded.families) !== loaded.held) this.#loaded = undefined;
    loaded.generation = now;
    return this.#loaded !== undefined;
  }

  /** The ClusterIPs and ports with no pod on the device that were called in the last minute, and since the last `apply`. */
  tried(families: Family[]): Address[] {
    return (this.#loaded ? families : [])
      .flatMap((family) => readSet(family, TRIED_SET))
      .map(({ key }) => ({ ip: ipFromBytes(key.subarray(0, -4)), port: key.readUInt16BE(key.length - 4) }));
  }

  async apply(input: RulesInput, signal: AbortSignal): Promise<void> {
    const { ranges, pods, ports } = input;
    const families = ranges.map(({ family }) => family);
    const hash = Bun.hash(rulesScript(input));
    const wasIntact = this.isIntact();
    const isApiLocal = ports.some(({ endpoints }) => endpoints.some(({ ip }) => ip.startsWith("127.")));
    if (!wasIntact || hash !== this.#loaded?.hash) {
      this.#loaded = undefined;
      const unwanted = heldFamilies().filter((family) => !families.includes(family));
      await loadRules(this.system, removalScript(unwanted) + rulesScript(input, affinities), signal);
      const [before, now] = [this.#udpTargets, udpTargets(input)];
      if (!wasIntact || !Bun.deepEquals(before, now))
        for (const family of families) forgetUdpFlows(family, (flow) => isStale(flow, input, now, before));
      this.#udpTargets = now;
      const held = fingerprint(families);
      // Nothing means that they were flushed at this very moment.
      if (held) this.#loaded = { hash, families, held, generation: undefined };
    }
    await allowLoopbackTo(pods.flatMap(({ ips, hostPorts }) => (isApiLocal || hostPorts.length > 0 ? ips : [])));
  }

  /** A DNS address on one of the device's own networks is some machine's, which must stay reachable. */
  async route({ ranges, ports, dnsAddresses }: RulesInput, device: DeviceAddress[]): Promise<void> {
    const dns = dnsAddresses.filter((ip) => !device.some(({ network }) => contains(network, ip)));
    setLoopbackRoutes(ranges, [...ports.map(({ ip }) => ip), ...dns]);
    await enableForwarding(ranges);
  }

  async clear(signal: AbortSignal): Promise<void> {
    this.#loaded = undefined;
    await releaseForwarding();
    const families = heldFamilies();
    if (families.length > 0) await loadRules(this.system, removalScript(families), signal);
    setLoopbackRoutes([], []);
  }
}
