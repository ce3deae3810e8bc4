import type { Settings } from "../../config/settings.ts";
import type { Image } from "../../cri/messages.ts";
import type { Runtime } from "../../cri/runtime.ts";
import { unlessGone } from "../../grpc/protocol.ts";
import { isDiskShort, scarceNow } from "../../node/pressure.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import type { DiskUsage, Machine } from "../../system/machine.ts";
import { formatBytes } from "../../values/quantity.ts";
import { thresholdAmount } from "../../values/threshold.ts";
import { forEachDespiteFailures } from "../chore.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import { parseImageName } from "../spec/image-name.ts";
import { cameFromRegistry } from "./names.ts";
import type { Snapshots } from "./snapshots.ts";

export interface CollectorParts {
  settings: Settings;
  clock: Clock;
  machine: Machine;
  log: Log;
  resources: ResourceMonitor;
  runtime: Runtime;
  runtimeMonitor: Pick<RuntimeMonitor, "facts">;
  snapshots: Pick<Snapshots, "idleBytes">;
}

export interface Wants {
  /** The images that pods or the Node's annotation name. */
  named(): string[];
  /** Those that a pod is likely to name again. */
  awaited(): string[];
  /** limpet itself has pulled it, so it can do that again. */
  wasPulled(image: Image): boolean;
  /** Pods have run it, and have gone on to a version that is among `inUse`. */
  isSuperseded(image: Image, inUse: Image[]): boolean;
  /** The API server answers, and has told of the node's pods. */
  isOnline(): boolean;
}

/** By its id, its digest, or its name under any registry. */
function mayBeMeantBy(reference: string, { id, repoTags, repoDigests }: Image): boolean {
  const end = `/${reference}`.replace(/.*(?=[/@])/, "");
  return [id, ...repoTags, ...repoDigests].some((name) => `/${name}`.endsWith(end));
}

/** By their figures, since subvolumes and bind mounts share their space whatever their device numbers say. */
function shareSpace(one: DiskUsage | undefined, other: DiskUsage | undefined): boolean {
  if (!one || !other) return true;
  const { total, available } = one.bytes;
  return total === other.bytes.total && Math.abs(available - other.bytes.available) < total / 100;
}

function isLoaded(image: Image): boolean {
  return image.repoTags.length > 0 && !cameFromRegistry(image);
}

function referencesOf(images: string[]): Set<string> {
  return new Set(images.flatMap((image) => parseImageName(image)?.reference ?? []));
}

/** Removes images that nothing needs. On a device that may go offline, one that a pod names is needed, running or not. */
export class ImageGarbageCollector {
  /** The images from a file that the last removal spared though no pod names them. */
  spared: Image[] = [];
  readonly #unusedSinceMs = new Map<string, number>();
  #imageFolder: string | undefined;

  constructor(
    private readonly parts: CollectorParts,
    private readonly wants: Wants,
  ) {}

  /** Frees the disk that holds images if it is past the high threshold or short. Says whether it is still short. */
  async collect(signal: AbortSignal): Promise<boolean> {
    const { settings } = this.parts;
    const { imageGCHighThresholdPercent: highPercent, imageGCLowThresholdPercent: lowPercent } = settings;
    const { usedPercent, isShort } = await this.#measure(signal);
    const isHigh = usedPercent >= highPercent && highPercent < 100;
    if (!isHigh && !isShort && !settings.imageMaximumGCAge) return false;
    await this.#removeUnused(async (ageMs) => {
      if (this.#isTooOld(ageMs)) return true;
      const now = await this.#measure(signal);
      return now.isShort || (isHigh && now.usedPercent > lowPercent && ageMs >= settings.imageMinimumGCAge);
    }, signal);
    return (await this.#measure(signal)).isShort;
  }

  /** Removes unused images until that much is free, or none if even all of them would free too little. */
  makeRoom(bytes: number, signal: AbortSignal): Promise<void> {
    let mostBytes: number | undefined;
    return this.#removeUnused(async (_, removable) => {
      const freeBytes = await this.freeBytes(signal);
      mostBytes ??= removable.reduce(
        (sum, { sizeBytes }) => sum + sizeBytes,
        freeBytes + (await this.parts.snapshots.idleBytes(signal)),
      );
      return freeBytes < bytes && bytes <= mostBytes;
    }, signal);
  }

  /** On the disk that holds images. */
  async freeBytes(signal: AbortSignal): Promise<number> {
    return (await this.#imageDisk(signal))?.bytes.available ?? Infinity;
  }

  /** With less than this free, that disk is short. */
  async thresholdBytes(signal: AbortSignal): Promise<number> {
    const { machine, settings } = this.parts;
    const imageDisk = await this.#imageDisk(signal);
    const isShared = shareSpace((await machine.usage(settings.rootDir)).disk, imageDisk);
    const total = imageDisk?.bytes.total ?? 0;
    const forNode = isShared ? thresholdAmount(settings.evictionHard["nodefs.available"], total) : 0;
    return Math.max(forNode, thresholdAmount(settings.evictionHard["imagefs.available"], total));
  }

  async #imageDisk(signal: AbortSignal): Promise<DiskUsage | undefined> {
    const { runtime, machine, settings } = this.parts;
    this.#imageFolder ??= (await runtime.call("ImageFsInfo", {}, signal)).filesystems[0]?.mountpoint;
    return (await machine.usage(this.#imageFolder ?? settings.rootDir)).disk;
  }

  #isTooOld(ageMs: number): boolean {
    const { imageMaximumGCAge = 0 } = this.parts.settings;
    return imageMaximumGCAge > 0 && ageMs >= imageMaximumGCAge;
  }

  /** The root folder's disk may be short while images are on another, where removing them would free nothing. */
  async #measure(signal: AbortSignal): Promise<{ usedPercent: number; isShort: boolean }> {
    const { settings, resources } = this.parts;
    const imageDisk = await this.#imageDisk(signal);
    const { disk } = await resources.measure({ imageDisk });
    const { available = 1, total = 1 } = imageDisk?.bytes ?? {};
    const nothingElse = { memoryBytes: undefined, pids: undefined, disk: undefined };
    const scarce = shareSpace(disk, imageDisk)
      ? resources.scarce
      : scarceNow(nothingElse, { imageDisk }, settings.evictionHard);
    return { usedPercent: 100 - (100 * available) / total, isShort: isDiskShort(scarce) };
  }

  /** Those that can be pulled again go first, and of them those unused for longest. */
  async #removeUnused(
    mustGo: (ageMs: number, removable: Image[]) => Promise<boolean>,
    signal: AbortSignal,
  ): Promise<void> {
    const { runtime, log, clock } = this.parts;
    const nowMs = clock.monotonicMs();
    const named = this.#named();
    const { images } = await runtime.call("ListImages", {}, signal);
    const unused = await this.#unused(images, named, signal);
    for (const id of this.#unusedSinceMs.keys())
      if (!unused.some((image) => image.id === id)) this.#unusedSinceMs.delete(id);
    for (const { id } of unused) if (!this.#unusedSinceMs.has(id)) this.#unusedSinceMs.set(id, nowMs);
    const since = ({ id }: Image): number => this.#unusedSinceMs.get(id) ?? nowMs;
    const awaited = await this.#idsOf(referencesOf(this.wants.awaited()), images, signal);
    const inUse = images.filter((image) => !unused.includes(image));
    // An image from a file may be meant for a rollout that is yet to come, or for a workload that has no pod just now.
    const mayBeWanted = (image: Image): boolean =>
      isLoaded(image) && !this.wants.isSuperseded(image, inUse) && !this.#isTooOld(nowMs - since(image));
    // Offline, nothing can be pulled, and nobody knows which pods are on their way.
    const isSpared = (image: Image): boolean =>
      this.wants.isOnline()
        ? (awaited.has(image.id) || mayBeWanted(image)) && !this.wants.wasPulled(image)
        : awaited.has(image.id) || isLoaded(image);
    this.spared = unused.filter((image) => isLoaded(image) && isSpared(image));
    unused.sort(
      (a, b) => Number(isLoaded(a)) - Number(isLoaded(b)) || since(a) - since(b) || b.sizeBytes - a.sizeBytes,
    );
    const removable = unused.filter((image) => !isSpared(image));
    await forEachDespiteFailures(removable, async (image) => {
      if (isSpared(image) || !(await mustGo(nowMs - since(image), removable))) return;
      // A pod that has arrived meanwhile may need this very image.
      if (!this.#named().isSubsetOf(named)) return;
      const name = image.repoTags[0] ?? image.id;
      await runtime.call("RemoveImage", { image: { image: image.id } }, signal).catch((error) => {
        throw new Error(`${name}: ${messageOf(error)}`);
      });
      log.info("removed an unused image", { image: name, size: formatBytes(image.sizeBytes) });
    });
  }

  #named(): Set<string> {
    return referencesOf([...this.wants.named(), this.parts.runtimeMonitor.facts?.sandboxImage ?? ""]);
  }

  async #unused(images: Image[], named: Set<string>, signal: AbortSignal): Promise<Image[]> {
    const { runtime } = this.parts;
    const references = new Set(named);
    for (const { id } of (await runtime.call("ListContainers", {}, signal)).containers) {
      const status = (await unlessGone(runtime.call("ContainerStatus", { id }, signal)))?.status;
      if (status) references.add(status.imageRef || status.image.image);
    }
    const needed = await this.#idsOf(references, images, signal);
    // Not every runtime pins or names its sandbox image, and without it no pod starts.
    return images.filter(
      ({ id, pinned, repoTags }) => !needed.has(id) && !pinned && !repoTags.some((tag) => /[/-]pause:/.test(tag)),
    );
  }

  async #idsOf(references: Set<string>, images: Image[], signal: AbortSignal): Promise<Set<string | undefined>> {
    const ids = new Set<string | undefined>();
    for (const image of references) {
      try {
        ids.add((await this.parts.runtime.call("ImageStatus", { image: { image } }, signal)).image?.id);
      } catch {
        signal.throwIfAborted();
        // CRI-O gives an error for a short name that it cannot resolve.
        for (const each of images) if (mayBeMeantBy(image, each)) ids.add(each.id);
      }
    }
    return ids;
  }
}
