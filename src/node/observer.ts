import type { Settings } from "../config/settings.ts";
import type { MachineFacts } from "../system/machine.ts";
import type { System } from "../system/system.ts";
import { NodeAddresses, type RouteToServer } from "./addresses.ts";
import { ReportedVersion } from "./reported-version.ts";
import { ResourceMonitor } from "./resource-monitor.ts";
import type { RuntimeSource } from "./runtime.ts";
import type { Observation } from "./status.ts";

/** Looks at the device for the Node's status. */
export class Observer {
  /** Set once the code that runs pods is loaded. */
  runtime: RuntimeSource | undefined;
  readonly resources: ResourceMonitor;
  readonly addresses: NodeAddresses;
  readonly version: ReportedVersion;

  constructor(
    settings: Settings,
    system: System,
    readonly facts: MachineFacts,
    route: RouteToServer,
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
      runtime: this.runtime?.report(),
      ips: this.nodeIps(),
      kubeletVersion: this.version.known,
    };
  }
}
