/** Keeps pulls from filling the disk. Pressure would evict pods, and the same bytes would be fetched again and again. */
import type { Clock } from "../../system/clock.ts";
import { formatBytes } from "../../values/quantity.ts";
import type { ImageGarbageCollector } from "./garbage-collector.ts";
import { canonicalName } from "./names.ts";

export const NO_ROOM_REMEDY =
  "Free space on the disk that holds images, or roll out a smaller image. The pull then goes on.";

/** What ran out may have been inodes or a quota, which free bytes do not show. */
const RECHECK_MS = 86_400_000;
/** A tag may move to a smaller image. To ask costs a handshake and a manifest, so the pause doubles. */
const LOOK_MS = { first: 7000, cap: 3_600_000 };

interface Need {
  bytes: number;
  untilMs: number;
  /** The digests of the layers that did not fit, if it got so far. */
  layers: string[];
  lookAtMs: number;
  pauseMs: number;
}

/** A pull that still lacks room, unless its name has come to stand for other layers. */
export interface Doubt {
  layers: string[];
  lack: NoRoom;
}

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
  readonly #needs = new Map<string, Need>();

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

  /** Throws NoRoom until there is more room than the image's last pull had. Now and then it gives a doubt instead. */
  async requireFor(image: string, signal: AbortSignal): Promise<Doubt | undefined> {
    const need = this.#needs.get(canonicalName(image));
    const nowMs = this.clock.monotonicMs();
    try {
      if (need && nowMs < need.untilMs) await this.require(need.bytes, signal);
    } catch (lack) {
      if (!(lack instanceof NoRoom) || !need?.layers.length || nowMs < need.lookAtMs) throw lack;
      need.pauseMs = Math.min(2 * need.pauseMs, LOOK_MS.cap);
      need.lookAtMs = nowMs + need.pauseMs;
      return { layers: need.layers, lack };
    }
    this.forget(image);
    return undefined;
  }

  /** Call it once the pull has given back what it will take again. */
  async noteLack(image: string, lackingBytes: number, layers: string[], signal: AbortSignal): Promise<NoRoom> {
    const bytes = (await this.freeBytes(signal)) + lackingBytes;
    const [nowMs, pauseMs] = [this.clock.monotonicMs(), LOOK_MS.first];
    const need = { bytes, layers, untilMs: nowMs + RECHECK_MS, lookAtMs: nowMs + pauseMs, pauseMs };
    this.#needs.set(canonicalName(image), need);
    return new NoRoom(bytes, lackingBytes);
  }

  forget(image: string): void {
    this.#needs.delete(canonicalName(image));
  }

  forgetAllBut(images: string[]): void {
    const kept = new Set(images.map(canonicalName));
    for (const image of this.#needs.keys()) if (!kept.has(image)) this.#needs.delete(image);
  }
}
