import type { Settings } from "../config/settings.ts";
import { Topic } from "../system/async.ts";
import type { MachineFacts, MachineUsage } from "../system/machine.ts";
import type { System } from "../system/system.ts";
import { LingeringPressure, type PodsUsage, type Pressure, type Scarce, scarceNow } from "./pressure.ts";
import { allocatableOf, capacityOf, type Resources } from "./resources.ts";

/** The one source of the Node's capacity, allocatable and pressure, for its status, admission and eviction alike. */
export class ResourceMonitor {
  readonly pressureChanged = new Topic();
  #usage: MachineUsage | undefined;
  #podsUsage: PodsUsage = {};
  #scarce: Scarce[] = [];
  #pressure: Pressure = { memory: false, disk: false, pids: false };
  readonly #lingering: LingeringPressure;

  constructor(
    private readonly settings: Settings,
    private readonly system: Pick<System, "clock" | "machine">,
    private readonly facts: MachineFacts,
  ) {
    this.#lingering = new LingeringPressure(settings.evictionPressureTransitionPeriod);
  }

  /** The last reading. One that lacks a figure does not replace it. */
  get usage(): MachineUsage | undefined {
    return this.#usage;
  }

  get capacity(): Resources {
    return capacityOf(this.settings, this.facts, this.#usage);
  }

  get allocatable(): Resources {
    return allocatableOf(this.settings, this.capacity);
  }

  /** What was below its hard eviction threshold when last measured, the most urgent first. */
  get scarce(): readonly Scarce[] {
    return this.#scarce;
  }

  /** As the Node's conditions show it: it outlasts its cause. */
  get pressure(): Pressure {
    return this.#pressure;
  }

  /** The figures in `podsUsage` hold until they are given again. */
  async measure(podsUsage?: PodsUsage): Promise<MachineUsage> {
    const { settings, system } = this;
    Object.assign(this.#podsUsage, podsUsage);
    const usage = await system.machine.usage(settings.rootDir);
    if (!this.#usage || (usage.memoryBytes && usage.disk)) this.#usage = usage;
    this.#scarce = scarceNow(usage, this.#podsUsage, settings.evictionHard);
    const before = this.#pressure;
    this.#pressure = this.#lingering.update(this.#scarce, system.clock.monotonicMs());
    if (!Bun.deepEquals(before, this.#pressure)) this.pressureChanged.publish();
    return usage;
  }
}
