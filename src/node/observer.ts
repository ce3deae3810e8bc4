import type { Settings } from "../config/settings.ts";
import type { MachineFacts } from "../system/machine.ts";
import type { System } from "../system/system.ts";
import { ResourceMonitor } from "./resource-monitor.ts";
import type { RuntimeSource } from "./runtime.ts";
import type { Observation } from "./status.ts";

/** Looks at the device for the Node's status. */
export class Observer {
  /** Set once the code that runs pods is loaded. */
  runtime: RuntimeSource | undefined;
  readonly resources: ResourceMonitor;
  #sourceAddress: string | undefined;

  /** `sourceAddress` is the local end of the connection to the API server, while there is one. */
  constructor(
    private readonly settings: Settings,
    system: System,
    readonly facts: MachineFacts,
    private readonly sourceAddress: () => string | undefined,
  ) {
    this.resources = new ResourceMonitor(settings, system, facts);
  }

  readonly nodeIps = (): string[] => {
    this.#sourceAddress = this.sourceAddress()?.replace(/^::ffff:(?=\d+\.)|%.*$/, "") || this.#sourceAddress;
    // As for the kubelet, the unspecified address asks for the default.
    const given = this.settings.nodeIP.filter((ip) => ip !== "0.0.0.0" && ip !== "::");
    return given.length > 0 || !this.#sourceAddress ? given : [this.#sourceAddress];
  };

  async observe(): Promise<Observation> {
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
    };
  }
}
