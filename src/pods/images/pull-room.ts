/** Keeps pulls from filling the disk. Pressure would evict pods, and the same bytes would be fetched again and again. */
import type { Clock } from "../../system/clock.ts";
import { formatBytes } from "../../values/quantity.ts";
import type { ImageGarbageCollector } from "./garbage-collector.ts";
import { canonicalName } from "./names.ts";

export const NO_ROOM_REMEDY =
  "Free space on the disk that holds images, or roll out a smaller image under another tag. The pull then goes on.";

/** What ran out may have been inodes or a quota, which free bytes do not show. */
const RECHECK_MS = 86_400_000;

export class NoRoom extends Error {
  /** `freeBytes` must be free, which is `lackingBytes` more than are. Both are lower bounds. */
  constructor(
    freeBytes: number,
    readonly lackingBytes: number,
  ) {
    super(`the disk has no room for it, since it needs at least ${formatBytes(freeBytes)} free`);
  }
}

export class PullRoom {
  /** What must be free before a pull that ran out of room is tried again, by the image's canonical name. */
  readonly #needs = new Map<string, { bytes: number; untilMs: number }>();

  constructor(
    private readonly clock: Clock,
    private readonly collector: Pick<ImageGarbageCollector, "freeBytes" | "thresholdBytes" | "makeRoom">,
  ) {}

  freeBytes(signal: AbortSignal): Promise<number> {
    return this.collector.freeBytes(signal);
  }

  /** A pull must leave `floorBytes` free. A disk that is short already admits only critical pods, which may use it all. */
  async measure(signal: AbortSignal): Promise<{ floorBytes: number; freeBytes: number }> {
    const thresholdBytes = await this.collector.thresholdBytes(signal);
    const freeBytes = await this.freeBytes(signal);
    return { floorBytes: freeBytes < thresholdBytes ? 0 : thresholdBytes, freeBytes };
  }

  /** Removes unused images until that much is free, or else throws NoRoom. */
  async require(bytes: number, signal: AbortSignal): Promise<void> {
    if ((await this.freeBytes(signal)) >= bytes) return;
    await this.collector.makeRoom(bytes, signal).catch(() => signal.throwIfAborted());
    const lackingBytes = bytes - (await this.freeBytes(signal));
    if (lackingBytes > 0) throw new NoRoom(bytes, lackingBytes);
  }

  /** Throws NoRoom until there is more room than the image's last pull had. */
  async requireFor(image: string, signal: AbortSignal): Promise<void> {
    const need = this.#needs.get(canonicalName(image));
    if (need && this.clock.monotonicMs() < need.untilMs) await this.require(need.bytes, signal);
    this.#needs.delete(canonicalName(image));
  }

  /** Call it once the pull has given back what it will take again. */
  async noteLack(image: string, lackingBytes: number, signal: AbortSignal): Promise<NoRoom> {
    const bytes = (await this.freeBytes(signal)) + lackingBytes;
    this.#needs.set(canonicalName(image), { bytes, untilMs: this.clock.monotonicMs() + RECHECK_MS });
    return new NoRoom(bytes, lackingBytes);
  }

  forgetAllBut(images: string[]): void {
    const kept = new Set(images.map(canonicalName));
    for (const image of this.#needs.keys()) if (!kept.has(image)) this.#needs.delete(image);
  }
}
