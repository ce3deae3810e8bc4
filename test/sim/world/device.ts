/** A device that runs the real agent, and can lose power, sleep and have its clock set. */
import { join } from "node:path";
import { type Agent, type AgentWorld, createAgent } from "../../../src/agent/agent.ts";
import { parseArguments } from "../../../src/config/arguments.ts";
import { loadSettings, SETTING_FLAGS } from "../../../src/config/settings.ts";
import { createLog } from "../../../src/system/log.ts";
import type { Machine } from "../../../src/system/machine.ts";
import { realSystem, type System } from "../../../src/system/system.ts";
import { seededKey } from "./authority.ts";
import type { SimDisk } from "./disk.ts";
import { type Path, SimNetwork } from "./network.ts";
import type { Plugin } from "./plugin.ts";
import { DeviceClock, type Dice, type Time } from "./time.ts";

// Simulated time would not wait for the agent to load a part that it turns on, so all are loaded now.
const source = { cwd: join(import.meta.dir, "../../../src"), absolute: true };
for (const path of new Bun.Glob("{agent,identity,pods}/**/*.ts").scanSync(source)) await import(path);

export interface DeviceParts {
  name: string;
  time: Time;
  dice: Dice;
  disk: SimDisk;
  path: Path;
  plugin: Plugin;
  flags: string[];
  features: AgentWorld["features"];
  onLog(line: string): void;
  /** The agent refused to start. */
  onFailure(error: unknown): void;
}

const GIB = 2 ** 30;

export class Device {
  clock: DeviceClock;
  /** `undefined` while the device is off or starting. */
  agent: Agent | undefined;
  /** Asking how full the disk is never returns, as on a dead mount. */
  mountHung = false;
  memoryBytes = GIB;
  freePids = 32_000;
  freeInodes = 400_000;
  boots = 0;
  /** Of garbage. They are only counted, since the heap is the whole simulation's. */
  collections = 0;
  #power: AbortController | undefined;

  constructor(private readonly parts: DeviceParts) {
    this.clock = new DeviceClock(parts.time, 0);
  }

  /** They are read at each boot. */
  get flags(): string[] {
    return this.parts.flags;
  }

  get on(): boolean {
    return this.#power !== undefined;
  }

  /** `skewMs` is how far its clock is ahead of the true date. */
  boot(skewMs = this.clock.skewMs): void {
    if (this.#power) return;
    this.#power = new AbortController();
    this.clock = new DeviceClock(this.parts.time, skewMs);
    this.boots++;
    this.#start(this.#power.signal).catch(this.parts.onFailure);
  }

  cutPower(): void {
    this.parts.path.wire.killFlows();
    this.kill();
    this.parts.disk.cutPower();
  }

  /** SIGKILL. What the agent wrote and did not sync is still there, and still at risk. */
  kill(): void {
    this.clock.stop();
    this.#power?.abort(new Error("the agent is killed"));
    this.#power = undefined;
    this.agent = undefined;
  }

  suspend(spanMs: number): void {
    this.clock.suspend(spanMs);
    this.parts.path.wire.stall(spanMs);
  }

  async #start(signal: AbortSignal): Promise<void> {
    const { dice, disk, path, plugin, flags, features, onLog } = this.parts;
    const { clock } = this;
    const write = (line: string): unknown => signal.aborted || onLog(line.trimEnd());
    const system: System = {
      ...realSystem(),
      clock,
      random: dice.random,
      env: {},
      stdout: write,
      stderr: write,
      generateKey: () => seededKey(dice),
      disk: disk.mount(clock, signal),
      machine: this.#machine(),
      run: plugin.runner(clock),
      collectGarbage: () => void this.collections++,
    };
    const settings = await loadSettings(parseArguments(flags, SETTING_FLAGS), system);
    const log = createLog(clock, write, { format: "text", debug: false, journal: true });
    const network = new SimNetwork(path, clock);
    const agent = await createAgent({ settings, system, network, log, signal, features });
    if (signal.aborted) return;
    this.agent = agent;
    await agent.start();
  }

  #machine(): Machine {
    const { name, disk } = this.parts;
    const facts = {
      machineId: "m1",
      systemUuid: "u1",
      bootId: `boot-${this.boots}`,
      kernelVersion: "6.1.0",
      osImage: "Simulated Linux",
      architecture: "arm64",
      cpus: 4,
    };
    return {
      hostname: () => name,
      addresses: () => ["192.0.2.10"],
      addressTowards: async () => undefined,
      defaultAddresses: async () => ["192.0.2.10"],
      facts: async () => facts,
      usage: async () => {
        if (this.mountHung) await new Promise(() => {});
        return {
          memoryBytes: { total: this.memoryBytes, available: this.memoryBytes / 2 },
          pids: { total: 32_768, available: this.freePids },
          disk: {
            bytes: { total: 8 * GIB, available: disk.full ? 0 : 4 * GIB },
            inodes: { total: 500_000, available: this.freeInodes },
          },
        };
      },
    };
  }
}
