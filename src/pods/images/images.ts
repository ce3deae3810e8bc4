/** The node's images: the parts that all pods share, and their upkeep. */
import type { Settings } from "../../config/settings.ts";
import type { Runtime } from "../../cri/runtime.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import type { Clock } from "../../system/clock.ts";
import type { Disk } from "../../system/disk.ts";
import type { Log } from "../../system/log.ts";
import type { Machine } from "../../system/machine.ts";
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

interface ImagesParts {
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

  #named(): string[] {
    return [...this.parts.wantedPods().flatMap(imagesOf), ...this.file.state.prePull];
  }
}
