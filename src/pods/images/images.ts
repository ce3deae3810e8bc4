/** The node's images: the parts that all pods share, and their upkeep. */
import type { Settings } from "../../config/settings.ts";
import type { Image } from "../../cri/messages.ts";
import type { Runtime } from "../../cri/runtime.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import type { Clock } from "../../system/clock.ts";
import type { Disk } from "../../system/disk.ts";
import type { Log } from "../../system/log.ts";
import type { Machine } from "../../system/machine.ts";
import type { System } from "../../system/system.ts";
import { formatBytes } from "../../values/quantity.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import type { Pod } from "../spec/pod.ts";
import { AwaitedImages } from "./awaited-images.ts";
import type { Containerd } from "./containerd.ts";
import { Downloads } from "./downloads.ts";
import { ImageGarbageCollector } from "./garbage-collector.ts";
import { ImageFile } from "./image-file.ts";
import { ImageUse } from "./image-use.ts";
import { PullLeases } from "./leases.ts";
import { imagesOf } from "./names.ts";
import { PullBoard } from "./pull-board.ts";
import { PullQueue } from "./pull-queue.ts";
import { PullRecords } from "./pull-records.ts";
import { PullRoom } from "./pull-room.ts";
import { Snapshots } from "./snapshots.ts";

const GIVE_BACK_MS = 5000;

interface ImagesParts extends Pick<System, "run"> {
  settings: Settings;
  bootId: string;
  stopping: AbortSignal;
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
  readonly use: ImageUse;
  readonly snapshots: Snapshots;
  readonly #room: PullRoom;
  readonly #leases: PullLeases;
  readonly #collector: ImageGarbageCollector;
  /** Records grow only by pulls, so they are pruned only after one. */
  #hasPulled = true;

  constructor(private readonly parts: ImagesParts) {
    const { settings, clock, disk, machine, log, problems, resources, runtime, runtimeMonitor, isOnline } = parts;
    const { bootId, run, stopping } = parts;
    this.file = new ImageFile({ settings, disk, log, problems });
    this.records = new PullRecords(settings, this.file);
    this.board = new PullBoard({ metered: settings.metered, clock, problems });
    this.awaited = new AwaitedImages(clock, this.file, settings.imageMinimumGCAge);
    this.#leases = new PullLeases(parts.containerd, runtimeMonitor);
    this.use = new ImageUse(this.file);
    this.snapshots = new Snapshots({
      bootId,
      clock,
      log,
      run,
      runtime,
      stopping,
      leases: this.#leases,
      file: this.file,
    });
    this.#collector = new ImageGarbageCollector(
      { settings, clock, machine, log, resources, runtime, runtimeMonitor, snapshots: this.snapshots },
      {
        named: () => this.#named(),
        awaited: () => this.awaited.list(),
        wasPulled: (image) => this.records.wasPulled(image),
        isSuperseded: (image, inUse) => this.use.isSuperseded(image, inUse),
        isOnline,
      },
    );
    this.#room = new PullRoom(clock, this.#collector);
    this.downloads = new Downloads({
      clock,
      log,
      runtime,
      queue: new PullQueue(settings, { clock, disk }),
      leases: this.#leases,
      board: this.board,
      records: this.records,
      room: this.#room,
      snapshots: this.snapshots,
    });
    this.downloads.pulled.subscribe(() => {
      this.#hasPulled = true;
    });
  }

  /** Removes unused images, and gives up partial pulls that nothing wants. */
  async collect(signal: AbortSignal): Promise<void> {
    const { clock, runtime, isOnline } = this.parts;
    const wanted = (): string[] => [...this.#named(), ...this.downloads.active];
    // A pod that was evicted or ran out of time is replaced, and its replacement goes on with the pull.
    const wantedLater = (): string[] => [...wanted(), ...this.file.state.awaited.map(({ image }) => image)];
    this.#room.forgetAllBut([...wanted(), ...this.awaited.list()]);
    try {
      const isShort = await this.#collector.collect(signal);
      this.#reportSpared(isShort ? this.#collector.spared : []);
      if (isShort) await this.#leases.sweep(wanted, true, signal);
      else if (isOnline()) await this.#leases.sweep(wantedLater, false, signal);
      // No pod is to be evicted for the room that a pull is about to give back.
      if (isShort && this.downloads.active.length > 0) await this.downloads.ended.next(clock, GIVE_BACK_MS, signal);
    } finally {
      await this.file.save();
    }
    if (!this.#hasPulled) return;
    await this.records.prune(async () => (await runtime.call("ListImages", {}, signal)).images);
    this.#hasPulled = false;
  }

  #reportSpared(images: Image[]): void {
    const size = formatBytes(images.reduce((sum, { sizeBytes }) => sum + sizeBytes, 0));
    const names = images.toSorted((a, b) => b.sizeBytes - a.sizeBytes).map(({ repoTags }) => repoTags[0]);
    const message = `the disk is short, and ${size} of unused images stay because they came from a file, such as ${names.slice(0, 3).join(", ")}`;
    const remedy = "Remove those that no pod will need (crictl rmi IMAGE), or set imageMaximumGCAge.";
    const found = images.length > 0 ? problem("housekeeping-failing", message, remedy) : undefined;
    this.parts.problems.report("images from a file", found);
  }

  #named(): string[] {
    return [...this.parts.wantedPods().flatMap(imagesOf), ...this.file.state.prePull];
  }
}
