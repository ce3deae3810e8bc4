import type { Settings } from "../config/settings.ts";
import type { MachineFacts } from "../system/machine.ts";
import type { System } from "../system/system.ts";
import { NodeAddresses, type RouteToServer } from "./addresses.ts";
import { ReportedVersion } from "./reported-version.ts";
import { ResourceMonitor } from "./resource-monitor.ts";
import type { RuntimeReport } from "./runtime.ts";
import type { Observation } from "./status.ts";

/** Looks at the device for the Node's status. */
export class NodeObserver {
  readonly resources: ResourceMonitor;
  readonly addresses: NodeAddresses;
  readonly version: ReportedVersion;

  constructor(
    settings: Settings,
    system: System,
    readonly facts: MachineFacts,
    route: RouteToServer,
    /** `undefined` on a node with no runtime. */
    private readonly runtimeReport: () => RuntimeReport | undefined,
  ) {
    this.resources = new ResourceMonitor(settings, system, facts);
    this.addresses = new NodeAddresses(settings.nodeIP, system.machine, route);
    this.version = new ReportedVersion(settings, system.clock);
  }

  readonly nodeIps = (): string[] => this.addresses.current();

  async observe(): Promise<Observation> {
    await this.addresses.refresh();
    const usage = await this.resources.measure();
    const { capacity, allocatable, pressure } = this.resources;
    return {
      facts: this.facts,
      usage,
      capacity,
      allocatable,
      pressure,
      runtime: this.runtimeReport(),
      ips: this.nodeIps(),
      kubeletVersion: this.version.known,
    };
  }
}
