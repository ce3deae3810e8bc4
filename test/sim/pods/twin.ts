/** A second device from a copy of the first one's card. It runs the same pods, on a runtime of its own. */
import { startPods } from "../../../src/agent/features/pods.ts";
import { Device } from "../world/device.ts";
import { SimDisk, textIn } from "../world/disk.ts";
import { Dice, HOUR, MINUTE } from "../world/time.ts";
import { Wire } from "../world/wire.ts";
import { NAME } from "../world/world.ts";
import { featuresWithPods } from "./features.ts";
import { ModelHost } from "./model-host.ts";
import { ModelRuntime } from "./model-runtime.ts";
import type { PodWorld } from "./pod-world.ts";

export class Twin {
  readonly wire: Wire;
  readonly disk = new SimDisk(new Dice("the twin's disk"));
  readonly device: Device;
  readonly runtime: ModelRuntime;

  /** It is off until `device.boot()`. */
  constructor(podWorld: PodWorld) {
    const { time, server, authority, goAway, plugin, disk, options } = podWorld.world;
    for (const [path, inode] of disk.live) {
      if (inode.kind !== "folder") this.disk.put(path, textIn(disk.live, path));
    }
    this.wire = new Wire(time);
    this.runtime = new ModelRuntime(time, () => this.device.clock.wallMs(), new Dice("the twin's runtime"));
    // Real ids are random, so two runtimes never give the same.
    this.runtime.lastId = 5000;
    const host = new ModelHost(podWorld);
    this.device = new Device({
      name: NAME,
      time,
      plugin,
      disk: this.disk,
      dice: new Dice("the twin"),
      path: { wire: this.wire, server, authority, protocol: options.protocol ?? "h2", goAway },
      flags: options.flags ?? [],
      features: featuresWithPods((core) => {
        const { clock } = core.system;
        return startPods(core, this.runtime.client(clock, core.signal), host.client(clock));
      }),
      onLog: (line) => podWorld.world.note(`the twin's log: ${line}`),
      onFailure: (error) => podWorld.world.fail(`the twin did not start: ${error}`),
    });
  }
}

/** Fails the world as soon as a wire has carried more than `burstBytes`, and `bytesPerHour` since. */
export function boundBytes({ world }: PodWorld, wire: Wire, burstBytes: number, bytesPerHour: number): void {
  const total = (): number => wire.bytes.up + wire.bytes.down;
  const [fromMs, fromBytes] = [world.time.elapsedMs, total()];
  world.time.checks.push(() => {
    const [spanMs, bytes] = [world.time.elapsedMs - fromMs, total() - fromBytes];
    if (bytes > burstBytes + (bytesPerHour * spanMs) / HOUR)
      world.fail(`${bytes} bytes in ${Math.ceil(spanMs / MINUTE)} minutes`);
  });
}
