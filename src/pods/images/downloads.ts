import type * as cri from "../../cri/messages.ts";
import type { RequestOf, Runtime } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus } from "../../grpc/protocol.ts";
import { scoped, sleep, Topic } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Log } from "../../system/log.ts";
import type { ImageName } from "../spec/image-name.ts";
import type { PullLeases } from "./leases.ts";
import { canonicalName } from "./names.ts";
import type { PullBoard } from "./pull-board.ts";
import { PullMonitor, STALLED_MS } from "./pull-monitor.ts";
import type { PullQueue } from "./pull-queue.ts";
import type { Login, PullRecords } from "./pull-records.ts";

interface DownloadParts {
  clock: Clock;
  log: Log;
  runtime: Runtime;
  queue: PullQueue;
  leases: PullLeases;
  board: PullBoard;
  records: PullRecords;
  /** Writes what the runtime has unpacked to the disk. */
  flush(signal: AbortSignal): Promise<void>;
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
const POLL_MS = { first: 2000, later: 5000 };
const RESUME_MS = 1000;
/** In a row. An optional pull has a copy to fall back on, and one in the background keeps the next waiting. */
const MAX_STALLS = { needed: Infinity, optional: 1, background: 3 };

/** A try that has failed in a way that the next one may well mend. */
class Interrupted extends Error {}

class Stalled extends Interrupted {
  constructor(readonly hasAdvanced: boolean) {
    super(`the registry has sent nothing for ${STALLED_MS / 1000} s`);
  }
}

/** Pulls images for the whole node. With containerd, each try goes on from where the last one ended. */
export class Downloads {
  readonly pulled = new Topic();
  /** Canonical names. Two pulls of one image would share a lease, so the second waits. */
  readonly #active = new Set<string>();
  readonly #ended = new Topic();
  /** A registry that serves a wrong layer must not be asked for it again and again with no pause. */
  readonly #damaged = new Set<string>();

  constructor(private readonly parts: DownloadParts) {}

  get active(): string[] {
    return [...this.#active];
  }

  async find(reference: string, signal: AbortSignal): Promise<cri.Image | undefined> {
    return (await this.parts.runtime.call("ImageStatus", { image: { image: reference } }, signal)).image;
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
    while (this.#active.has(key)) await this.#ended.next(clock, Infinity, signal);
    this.#active.add(key);
    board.noteTurn(reference, true);
    try {
      const local = await this.find(reference, signal);
      return local && download.accepts(local) ? local : await this.#tryLogins(download, local, signal);
    } finally {
      board.noteTurn(reference, false);
      this.#active.delete(key);
      this.#ended.publish();
    }
  }

  async #tryLogins(download: Download, local: cri.Image | undefined, signal: AbortSignal): Promise<cri.Image> {
    const { records, leases, flush } = this.parts;
    const { reference } = download.name;
    const logins = await download.logins(signal);
    const endIntent = await records.intend(reference, local, logins);
    let failure: unknown;
    /** The runtime may have made the image though the call failed. */
    let isInDoubt = true;
    try {
      for (const login of logins) {
        const request = { image: { image: reference }, auth: login.auth, sandboxConfig: download.sandboxConfig };
        const imageRef = await this.#try(reference, request, signal).catch((error) => {
          if (signal.aborted || error instanceof Interrupted || hasGrpcStatus(error, GRPC.unavailable)) throw error;
          failure ??= error;
        });
        if (imageRef === undefined) continue;
        const image = await this.find(imageRef, signal);
        if (!image) throw new Error("it was removed as soon as it was pulled");
        records.notePulled(image, login);
        isInDoubt = false;
        this.#damaged.delete(reference);
        if (leases.containerd) await flush(signal);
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

  async #try(reference: string, request: RequestOf<"PullImage">, signal: AbortSignal): Promise<string> {
    const { clock, log, runtime, leases } = this.parts;
    const { containerd } = leases;
    const lease = await leases.take(reference, signal);
    if (!containerd || !lease) return (await runtime.call("PullImage", request, signal, NO_DEADLINE)).imageRef;
    const monitor = new PullMonitor(containerd, lease, clock);
    await monitor.begin(signal);
    try {
      return await scoped(signal, (scope, abort) => {
        this.#untilStalled(reference, monitor, scope).catch(abort);
        return containerd.pull(request, lease, scope);
      });
    } catch (error) {
      if (signal.aborted || !(error instanceof Error) || error instanceof Stalled) throw error;
      if (await leases.discardDamaged(error, signal)) {
        log.warn("discarded a damaged layer of an image", { image: reference });
        if (this.#damaged.has(reference)) throw error;
        this.#damaged.add(reference);
        throw new Interrupted(error.message);
      }
      await monitor.readStored(signal);
      // With every layer stored, what failed was not the download.
      const { bytes, totalBytes } = monitor.stored;
      throw monitor.hasAdvanced && bytes < totalBytes ? new Interrupted(error.message) : error;
    }
  }

  async #untilStalled(reference: string, monitor: PullMonitor, signal: AbortSignal): Promise<never> {
    const { clock, board } = this.parts;
    for (let waitMs = POLL_MS.first; ; waitMs = POLL_MS.later) {
      await sleep(clock, waitMs, signal);
      await monitor.poll(signal);
      signal.throwIfAborted();
      board.noteProgress(reference, monitor.progress);
      if (monitor.hasStalled) throw new Stalled(monitor.hasAdvanced);
    }
  }
}
