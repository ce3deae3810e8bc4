import type * as cri from "../../cri/messages.ts";
import type { RequestOf, Runtime } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus } from "../../grpc/protocol.ts";
import { sleep, Topic } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Log } from "../../system/log.ts";
import type { ImageName } from "../spec/image-name.ts";
import type { PullLeases } from "./leases.ts";
import { canonicalName } from "./names.ts";
import { Interrupted, PullAttempt, Stalled } from "./pull-attempt.ts";
import type { PullBoard } from "./pull-board.ts";
import type { PullQueue } from "./pull-queue.ts";
import type { Login, PullRecords } from "./pull-records.ts";
import { type Doubt, NoRoom, type PullRoom } from "./pull-room.ts";
import type { Snapshots } from "./snapshots.ts";
import { lookUpLayers } from "./tag-lookup.ts";

interface DownloadParts {
  clock: Clock;
  log: Log;
  runtime: Runtime;
  queue: PullQueue;
  leases: PullLeases;
  board: PullBoard;
  records: PullRecords;
  room: PullRoom;
  snapshots: Pick<Snapshots, "tryUnpack" | "untilChecked" | "tryFlush">;
}

export interface Download {
  name: ImageName;
  /** In the order in which to try them. */
  logins(signal: AbortSignal): Promise<Login[]>;
  sandboxConfig?: cri.SandboxConfig | undefined;
  /** Whether a copy that is on the device by the time of its turn will do. */
  accepts(image: cri.Image): boolean;
  /** A `background` pull yields to all others. */
  urgency: "needed" | "optional" | "background";
}

/** On a slow link a pull may take days. */
const NO_DEADLINE = 0;
const RESUME_MS = 1000;
const ROOM_MS = 15_000;
/** A blob's first damage may be a power cut's, and is mended at once. The pause after any more doubles. */
const DAMAGE_PAUSE_MS = { first: 300_000, cap: 86_400_000 };
/** In a row. An optional pull has a copy to fall back on, and one in the background keeps the next waiting. */
const MAX_STALLS = { needed: Infinity, optional: 1, background: 3 };

/** Pulls images for the whole node. With containerd, each try goes on from where the last one ended. */
export class Downloads {
  readonly pulled = new Topic();
  /** A try has ended, well or not. */
  readonly ended = new Topic();
  /** Canonical names. Two pulls of one image would share a lease, so the second waits. */
  readonly #active = new Set<string>();
  /** By the image's reference. Each try at a layer that keeps arriving damaged costs the whole layer. */
  readonly #damaged = new Map<string, { blobs: string[]; untilMs: number; error: Error }>();

  constructor(private readonly parts: DownloadParts) {}

  get active(): string[] {
    return [...this.#active];
  }

  async find(reference: string, signal: AbortSignal): Promise<cri.Image | undefined> {
    const { runtime, snapshots } = this.parts;
    await snapshots.untilChecked(signal);
    const { image } = await runtime.call("ImageStatus", { image: { image: reference } }, signal);
    return image && (await snapshots.tryUnpack(image, signal)) ? image : undefined;
  }

  async pull(download: Download, signal: AbortSignal): Promise<cri.Image> {
    const { clock, log, queue, leases, board } = this.parts;
    const { name, urgency } = download;
    const work = (scope: AbortSignal): Promise<cri.Image> => this.#inTurn(download, scope);
    const leave = board.enter(name.reference);
    try {
      for (let stalls = 0; ; ) {
        try {
          return await (urgency === "background"
            ? queue.runWhenIdle(signal, work, leases.containerd !== undefined)
            : queue.run(signal, work, stalls === 0));
        } catch (error) {
          signal.throwIfAborted();
          if (error instanceof NoRoom && urgency === "needed") {
            board.noteNoRoom(name.reference, error);
            await sleep(clock, ROOM_MS, signal);
            continue;
          }
          stalls = error instanceof Stalled && !error.hasAdvanced ? stalls + 1 : Number(error instanceof Stalled);
          if (!(error instanceof Interrupted) || stalls >= MAX_STALLS[urgency]) throw error;
          log.debug("resuming a pull", { image: name.reference, cause: error.message });
          if (stalls > 0) board.noteStall(name.reference);
        }
        await sleep(clock, RESUME_MS, signal);
      }
    } finally {
      leave();
    }
  }

  async #inTurn(download: Download, signal: AbortSignal): Promise<cri.Image> {
    const { clock, board } = this.parts;
    const { reference } = download.name;
    const key = canonicalName(reference);
    while (this.#active.has(key)) await this.ended.next(clock, Infinity, signal);
    this.#active.add(key);
    board.noteTurn(reference, true);
    try {
      const local = await this.find(reference, signal);
      return local && download.accepts(local) ? local : await this.#tryLogins(download, local, signal);
    } finally {
      board.noteTurn(reference, false);
      this.#active.delete(key);
      this.ended.publish();
    }
  }

  async #tryLogins(download: Download, local: cri.Image | undefined, signal: AbortSignal): Promise<cri.Image> {
    const { clock, records, leases, room, snapshots } = this.parts;
    const { reference } = download.name;
    const damage = this.#damaged.get(reference);
    if (damage && clock.monotonicMs() < damage.untilMs) throw damage.error;
    const doubt = await room.requireFor(reference, signal);
    const logins = await download.logins(signal);
    const endIntent = await records.intend(reference, local, logins);
    let failure: unknown;
    /** The runtime may have made the image though the call failed. */
    let isInDoubt = true;
    try {
      for (const login of logins) {
        const request = { image: { image: reference }, auth: login.auth, sandboxConfig: download.sandboxConfig };
        const imageRef = await this.#settle(doubt, reference, request, signal)
          .then(() => this.#try(reference, request, !local, signal))
          .catch((error) => {
            const isOfNoLogin = error instanceof Interrupted || error instanceof NoRoom;
            if (signal.aborted || isOfNoLogin || hasGrpcStatus(error, GRPC.unavailable)) throw error;
            failure ??= error;
          });
        if (imageRef === undefined) continue;
        const image = await this.find(imageRef, signal);
        if (!image) throw new Error("it was removed as soon as it was pulled");
        records.notePulled(image, login);
        isInDoubt = false;
        this.#damaged.delete(reference);
        await snapshots.tryFlush(signal);
        await leases.release(reference, signal);
        this.pulled.publish();
        return image;
      }
      isInDoubt = false;
      throw failure;
    } finally {
      await endIntent(isInDoubt);
    }
  }

  /** Throws NoRoom unless the tag has moved. Then what was downloaded only for the old image goes. */
  async #settle(
    doubt: Doubt | undefined,
    reference: string,
    request: RequestOf<"PullImage">,
    signal: AbortSignal,
  ): Promise<void> {
    const { clock, leases, room } = this.parts;
    const { containerd } = leases;
    if (!doubt || !containerd) return;
    const layers = await lookUpLayers({ clock, containerd, leases }, reference, doubt.layers, request, signal);
    if (layers.length === 0 || Bun.deepEquals(layers, doubt.layers)) throw doubt.lack;
    await leases.keepOnly(reference, layers, signal);
    room.forget(reference);
  }

  async #try(reference: string, request: RequestOf<"PullImage">, isNew: boolean, signal: AbortSignal): Promise<string> {
    const { clock, log, runtime, leases, board, room } = this.parts;
    const { containerd } = leases;
    const lease = await leases.take(reference, signal);
    if (!containerd || !lease) return (await runtime.call("PullImage", request, signal, NO_DEADLINE)).imageRef;
    const attempt = new PullAttempt({ clock, runtime, containerd, leases, board, room }, reference, lease, isNew);
    try {
      return await attempt.run(request, signal);
    } catch (error) {
      if (signal.aborted || !(error instanceof Error) || error instanceof Stalled || error instanceof NoRoom)
        throw error;
      const blob = await leases.discardDamaged(error, signal);
      if (blob) {
        log.warn("discarded a damaged layer of an image", { image: reference });
        const blobs = this.#damaged.get(reference)?.blobs ?? [];
        const count = blobs.filter((each) => each === blob).length;
        const pauseMs = count === 0 ? 0 : Math.min(DAMAGE_PAUSE_MS.first * 2 ** (count - 1), DAMAGE_PAUSE_MS.cap);
        this.#damaged.set(reference, { blobs: [...blobs, blob], untilMs: clock.monotonicMs() + pauseMs, error });
        throw count === 0 ? new Interrupted(error.message) : error;
      }
      throw (await attempt.wasCutShort(signal)) ? new Interrupted(error.message) : error;
    }
  }
}
