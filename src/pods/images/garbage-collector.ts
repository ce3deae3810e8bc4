import type { Settings } from "../../config/settings.ts";
import type { Image } from "../../cri/messages.ts";
import type { Runtime } from "../../cri/runtime.ts";
import { unlessGone } from "../../grpc/protocol.ts";
import { isDiskShort } from "../../node/pressure.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import type { Machine } from "../../system/machine.ts";
import { formatBytes } from "../../values/quantity.ts";
import { forEachDespiteFailures } from "../chore.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import { parseImageName } from "../spec/image-name.ts";
import type { Pod } from "../spec/pod.ts";
import { allContainers } from "../spec/traits.ts";

export interface CollectorParts {
  settings: Settings;
  clock: Clock;
  machine: Machine;
  log: Log;
  resources: ResourceMonitor;
  runtime: Runtime;
  runtimeMonitor: Pick<RuntimeMonitor, "facts">;
}

/** By its id, its digest, or its name under any registry. */
function mayBeMeantBy(reference: string, { id, repoTags, repoDigests }: Image): boolean {
  const end = `/${reference}`.replace(/.*(?=[/@])/, "");
  return [id, ...repoTags, ...repoDigests].some((name) => `/${name}`.endsWith(end));
}

/** Removes images that nothing needs. On a device that may go offline, one that a pod names is needed, running or not. */
export class ImageGarbageCollector {
  readonly #unusedSinceMs = new Map<string, number>();
  #imageFolder: string | undefined;

  constructor(
    private readonly parts: CollectorParts,
    private readonly pods: () => Pod[],
  ) {}

  /** Measures the disk that holds images, and frees it if it is past the high threshold or any disk is short. */
  async collect(signal: AbortSignal): Promise<void> {
    const { runtime, machine, settings, resources } = this.parts;
    const { imageGCHighThresholdPercent: highPercent, imageGCLowThresholdPercent: lowPercent } = settings;
    this.#imageFolder ??= (await runtime.call("ImageFsInfo", {}, signal)).filesystems[0]?.mountpoint;
    const usedPercent = async (): Promise<number> => {
      const imageDisk = (await machine.usage(this.#imageFolder ?? settings.rootDir)).disk;
      await resources.measure({ imageDisk });
      const { available = 1, total = 1 } = imageDisk?.bytes ?? {};
      return 100 - (100 * available) / total;
    };
    const high = (await usedPercent()) >= highPercent && highPercent < 100;
    const enough = async (): Promise<boolean> =>
      ((await usedPercent()) <= lowPercent || !high) && !isDiskShort(resources.scarce);
    if (high || isDiskShort(resources.scarce)) await this.#removeUnused(isDiskShort(resources.scarce), enough, signal);
  }

  /** Those unused for longest go first, until `enough` holds. `urgent` spares no image for being new. */
  async #removeUnused(urgent: boolean, enough: () => Promise<boolean>, signal: AbortSignal): Promise<void> {
    const { runtime, log, clock, settings } = this.parts;
    const nowMs = clock.monotonicMs();
    const named = this.#named();
    const unused = await this.#unused(named, signal);
    for (const id of this.#unusedSinceMs.keys())
      if (!unused.some((image) => image.id === id)) this.#unusedSinceMs.delete(id);
    for (const { id } of unused) if (!this.#unusedSinceMs.has(id)) this.#unusedSinceMs.set(id, nowMs);
    const since = ({ id }: Image): number => this.#unusedSinceMs.get(id) ?? nowMs;
    const oldestFirst = unused.sort((a, b) => since(a) - since(b) || b.sizeBytes - a.sizeBytes);
    await forEachDespiteFailures(oldestFirst, async (image) => {
      if ((!urgent && nowMs - since(image) < settings.imageMinimumGCAge) || (await enough())) return;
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
    const images = this.pods()
      .flatMap(allContainers)
      .map(({ image }) => image);
    const sandboxImage = this.parts.runtimeMonitor.facts?.sandboxImage;
    return new Set([...images, sandboxImage ?? ""].flatMap((image) => parseImageName(image)?.reference ?? []));
  }

  async #unused(named: Set<string>, signal: AbortSignal): Promise<Image[]> {
    const { runtime } = this.parts;
    const { images } = await runtime.call("ListImages", {}, signal);
    const references = new Set(named);
    for (const { id } of (await runtime.call("ListContainers", {}, signal)).containers) {
      const status = (await unlessGone(runtime.call("ContainerStatus", { id }, signal)))?.status;
      if (status) references.add(status.imageRef || status.image.image);
    }
    const needed = new Set<string | undefined>();
    for (const image of references) {
      try {
        needed.add((await runtime.call("ImageStatus", { image: { image } }, signal)).image?.id);
      } catch {
        signal.throwIfAborted();
        // CRI-O gives an error for a short name that it cannot resolve.
        for (const each of images) if (mayBeMeantBy(image, each)) needed.add(each.id);
      }
    }
    // Not every runtime pins or names its sandbox image, and without it no pod starts.
    return images.filter(
      ({ id, pinned, repoTags }) => !needed.has(id) && !pinned && !repoTags.some((tag) => /[/-]pause:/.test(tag)),
    );
  }
}
