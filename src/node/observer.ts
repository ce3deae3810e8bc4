import type { Settings } from "../config/settings.ts";
import type { MachineFacts } from "../system/machine.ts";
import type { System } from "../system/system.ts";
import { LingeringPressure, pressureNow } from "./pressure.ts";
import type { RuntimeSource } from "./runtime.ts";
import type { Observation } from "./status.ts";

/** Looks at the device for the Node's status. */
export class Observer {
  /** Set once the code that runs pods is loaded. */
  runtime: RuntimeSource | undefined;
  readonly #pressure: LingeringPressure;
  #sourceAddress: string | undefined;

  /** `sourceAddress` is the local end of the connection to the API server, while there is one. */
  constructor(
    private readonly settings: Settings,
    private readonly system: System,
    readonly facts: MachineFacts,
    private readonly sourceAddress: () => string | undefined,
  ) {
    this.#pressure = new LingeringPressure(settings.evictionPressureTransitionPeriod);
  }

  readonly nodeIps = (): string[] => {
    this.#sourceAddress = this.sourceAddress()?.replace(/^::ffff:(?=\d+\.)|%.*$/, "") || this.#sourceAddress;
    // As for the kubelet, the unspecified address asks for the default.
    const given = this.settings.nodeIP.filter((ip) => ip !== "0.0.0.0" && ip !== "::");
    return given.length > 0 || !this.#sourceAddress ? given : [this.#sourceAddress];
  };

  async observe(): Promise<Observation> {
    const usage = await this.system.machine.usage(this.settings.rootDir);
    const runtime = this.runtime?.report();
    const own = pressureNow(usage, this.settings.evictionHard);
    const now = {
      ...own,
      memory: own.memory || !!runtime?.podsMemoryShort,
      disk: own.disk || !!runtime?.imageDiskFull,
    };
    const pressure = this.#pressure.update(now, this.system.clock.monotonicMs());
    return { facts: this.facts, usage, pressure, runtime, ips: this.nodeIps() };
  }
}
