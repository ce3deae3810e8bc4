/** The node's images: the parts that all pods share, and their upkeep. */
import type { Settings } from "../../config/settings.ts";
import type { Runtime } from "../../cri/runtime.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { withDeadline } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Disk } from "../../system/disk.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import type { Machine } from "../../system/machine.ts";
import type { System } from "../../system/system.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import type { Pod } from "../spec/pod.ts";
import { AwaitedImages } from "./awaited-images.ts";
import type { Containerd } from "./containerd.ts";
import { Downloads } from "./downloads.ts";
import { ImageGarbageCollector } from "./garbage-collector.ts";
import { ImageFile } from "./image-file.ts";
import { PullLeases } from "./leases.ts";
import { imagesOf } from "./names.ts";
import { PullBoard } from "./pull-board.ts";
import { PullQueue } from "./pull-queue.ts";
import { PullRecords } from "./pull-records.ts";

const FLUSH_MS = 120_000;

interface ImagesParts extends Pick<System, "run"> {
  settings: Settings;
  clock: Clock;
  disk: Disk;
  machine: Machine;
  log: Log;
  problems: ProblemBoard;
  resources: ResourceMonitor;
  runtime: Runtime;
  containerd: Containerd | undefined;
  runtimeMonitor: Pick<RuntimeMonitor, "facts">;
  /** The pods that run, or may yet. */
  wantedPods(): Pod[];
  /** The API server answers, and has told of the node's pods. */
  isOnline(): boolean;
}

export class Images {
  readonly file: ImageFile;
  readonly records: PullRecords;
  readonly board: PullBoard;
  readonly downloads: Downloads;
  readonly awaited: AwaitedImages;
  readonly #leases: PullLeases;
  readonly #collector: ImageGarbageCollector;
  /** Records grow only by pulls, so they are pruned only after one. */
  #hasPulled = true;

  constructor(private readonly parts: ImagesParts) {
    const { settings, clock, disk, machine, log, problems, resources, runtime, runtimeMonitor, isOnline } = parts;
    this.file = new ImageFile({ settings, disk, log, problems });
    this.records = new PullRecords(settings, this.file);
    this.board = new PullBoard({ metered: settings.metered, clock, problems });
    this.awaited = new AwaitedImages(clock, this.file, settings.imageMinimumGCAge);
    this.#leases = new PullLeases(parts.containerd, runtimeMonitor);
    this.downloads = new Downloads({
      clock,
      log,
      runtime,
      queue: new PullQueue(settings, { clock, disk }),
      leases: this.#leases,
      board: this.board,
      records: this.records,
      flush: (signal) => this.#flush(signal),
    });
    this.downloads.pulled.subscribe(() => {
      this.#hasPulled = true;
    });
    this.#collector = new ImageGarbageCollector(
      { settings, clock, machine, log, resources, runtime, runtimeMonitor },
      {
        named: () => this.#named(),
        awaited: () => this.awaited.list(),
        wasPulled: (image) => this.records.wasPulled(image),
        isOnline,
      },
    );
  }

  /** Removes unused images, and gives up partial pulls that nothing wants. If the disk stays short, all idle ones go. */
  async collect(signal: AbortSignal): Promise<void> {
    const { runtime, isOnline } = this.parts;
    const wanted = (): string[] => [...this.#named(), ...this.downloads.active];
    try {
      if (await this.#collector.collect(signal)) await this.#leases.sweep(() => this.downloads.active, true, signal);
      else if (isOnline()) await this.#leases.sweep(wanted, false, signal);
    } finally {
      await this.file.save();
    }
    if (!this.#hasPulled) return;
    await this.records.prune(async () => (await runtime.call("ListImages", {}, signal)).images);
    this.#hasPulled = false;
  }

  /**
   * containerd records an image at once, and leaves its files to the kernel for half a minute. A power cut in that time
   * leaves them empty for good, so no old version may stop for the image until they are written.
   */
  async #flush(signal: AbortSignal): Promise<void> {
    const { clock, log, run, runtime } = this.parts;
    const late = (): Error => new Error("sync did not finish in time");
    try {
      for (const { mountpoint } of (await runtime.call("ImageFsInfo", {}, signal)).filesystems) {
        if (!mountpoint) continue;
        const command = { argv: ["sync", "-f", mountpoint], maxOutputBytes: 4096 };
        const { exit } = await withDeadline(clock, FLUSH_MS, signal, late, (own) => run(command, own));
        if (exit !== 0) throw new Error(`sync ended with ${exit}`);
      }
    } catch (error) {
      signal.throwIfAborted();
      log.warn("cannot flush a new image to the disk", { cause: messageOf(error) });
    }
  }

  #named(): string[] {
    return [...this.parts.wantedPods().flatMap(imagesOf), ...this.file.state.prePull];
  }
}
