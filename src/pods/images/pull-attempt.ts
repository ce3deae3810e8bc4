/** One try at a pull in containerd, under the image's lease. It ends early if it stalls or runs out of room. */
import type { RequestOf, Runtime } from "../../cri/runtime.ts";
import { unlessGone } from "../../grpc/protocol.ts";
import { scoped, sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Containerd } from "./containerd.ts";
import type { PullLeases } from "./leases.ts";
import type { PullBoard } from "./pull-board.ts";
import { PullMonitor, STALLED_MS } from "./pull-monitor.ts";
import { NoRoom, type PullRoom } from "./pull-room.ts";

interface AttemptParts {
  clock: Clock;
  runtime: Runtime;
  containerd: Containerd;
  leases: PullLeases;
  board: PullBoard;
  room: PullRoom;
}

const POLL_MS = { first: 2000, later: 5000 };
/** The image's size is known only once the download has begun, so the first looks come soon. */
const ROOM_POLL_MS = { first: 50, later: 1000 };
export const DISK_FULL = /no space left on device|disk quota exceeded/;
/** What a pull that has filled the disk is taken to lack, if nothing shows more. */
const LEAST_LACK_BYTES = 1 << 20;

/** A try that has failed in a way that the next one may well mend. */
export class Interrupted extends Error {}

export class Stalled extends Interrupted {
  constructor(readonly hasAdvanced: boolean) {
    super(`the registry has sent nothing for ${STALLED_MS / 1000} s`);
  }
}

export class PullAttempt {
  readonly #monitor: PullMonitor;
  /** What the pull must leave free, and what was free when it began. */
  #disk = { floorBytes: 0, freeBytes: Infinity };
  /** The images that were there before. The pull may only give one of them another name. */
  #earlierIds = new Set<string>();

  constructor(
    private readonly parts: AttemptParts,
    private readonly reference: string,
    private readonly lease: string,
    /** No image had that name before. */
    private readonly isNew: boolean,
  ) {
    this.#monitor = new PullMonitor(parts.containerd, lease, parts.clock);
  }

  async run(request: RequestOf<"PullImage">, signal: AbortSignal): Promise<string> {
    const { runtime, containerd, room } = this.parts;
    const monitor = this.#monitor;
    await monitor.begin(signal);
    this.#earlierIds = new Set((await runtime.call("ListImages", {}, signal)).images.map(({ id }) => id));
    this.#disk = await room.measure(signal);
    const { floorBytes } = this.#disk;
    try {
      await room.require(floorBytes + monitor.bytesToCome, signal);
      const imageRef = await scoped(signal, (scope, abort) => {
        this.#untilStalled(scope).catch(abort);
        this.#untilNoRoom(scope).catch(abort);
        return containerd.pull(request, this.lease, scope);
      });
      await monitor.readStored(signal);
      if (this.isNew && monitor.hasSnapshots && !this.#earlierIds.has(imageRef)) await room.require(floorBytes, signal);
      return imageRef;
    } catch (error) {
      if (signal.aborted) throw error;
      if (error instanceof NoRoom) throw await this.#giveBack(error.lackingBytes, signal);
      if (!DISK_FULL.test(messageOf(error))) throw error;
      await monitor.readStored(signal);
      throw await this.#giveBack(Math.max(floorBytes + monitor.bytesToCome, LEAST_LACK_BYTES), signal);
    }
  }

  /** After a failure: whether it was the download that broke off, having got further. */
  async wasCutShort(signal: AbortSignal): Promise<boolean> {
    await this.#monitor.readStored(signal);
    const { bytes, totalBytes } = this.#monitor.stored;
    return this.#monitor.hasAdvanced && bytes < totalBytes;
  }

  async #untilStalled(signal: AbortSignal): Promise<never> {
    const { clock, board } = this.parts;
    const monitor = this.#monitor;
    for (let waitMs = POLL_MS.first; ; waitMs = POLL_MS.later) {
      await sleep(clock, waitMs, signal);
      await monitor.poll(signal);
      signal.throwIfAborted();
      board.noteProgress(this.reference, monitor.progress);
      if (monitor.hasStalled) throw new Stalled(monitor.hasAdvanced);
    }
  }

  async #untilNoRoom(signal: AbortSignal): Promise<never> {
    const { clock, room } = this.parts;
    const { floorBytes } = this.#disk;
    let isSizeKnown = false;
    const monitor = this.#monitor;
    for (let waitMs = ROOM_POLL_MS.first; ; waitMs = Math.min(2 * waitMs, ROOM_POLL_MS.later)) {
      await sleep(clock, waitMs, signal);
      isSizeKnown ||= monitor.bytesToCome > 0;
      if (isSizeKnown && (await room.freeBytes(signal)) >= floorBytes + monitor.bytesToCome) continue;
      await monitor.readStored(signal);
      if (monitor.hasSnapshots) await room.require(floorBytes + monitor.bytesToCome, signal);
    }
  }

  /**
   * Frees what was unpacked, which costs nothing to make again, and keeps what was downloaded. That goes too only if it
   * has itself left the disk short, on a link so fast that it came before the image's size was known.
   */
  async #giveBack(lackingBytes: number, signal: AbortSignal): Promise<NoRoom> {
    const { leases, room } = this.parts;
    const monitor = this.#monitor;
    try {
      await monitor.readStored(signal);
      if (this.isNew && monitor.hasSnapshots) await this.#removeImage(signal);
      if (monitor.hasSnapshots) await leases.releaseSnapshots(this.reference, signal);
      const { floorBytes, freeBytes } = this.#disk;
      const isToBlame = freeBytes - monitor.addedBytes < floorBytes && (await room.freeBytes(signal)) < floorBytes;
      if (isToBlame) await leases.release(this.reference, signal, true);
    } catch {
      // On a full disk containerd may be unable to note even that.
      signal.throwIfAborted();
    }
    return room.noteLack(this.reference, lackingBytes, monitor.layers, signal);
  }

  /** The lease keeps the blobs. The config's must go, as it holds on to the snapshots. */
  async #removeImage(signal: AbortSignal): Promise<void> {
    const { runtime, containerd } = this.parts;
    const { image: made } = await runtime.call("ImageStatus", { image: { image: this.reference } }, signal);
    if (!made || made.repoTags.length > 1 || this.#earlierIds.has(made.id)) return;
    await runtime.call("RemoveImage", { image: { image: made.id } }, signal);
    await unlessGone(containerd.call("deleteBlob", { digest: made.id }, signal));
  }
}
