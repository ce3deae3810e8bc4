/**
 * containerd records a layer as unpacked at once, and leaves its files to the kernel for half a minute. A power cut in
 * that time leaves them empty for good. So limpet lists the snapshots that it has seen flushed, and after a boot has any
 * other unpacked again, whoever made it: a pull, `ctr images import`, or containerd for a sandbox.
 */
import type { Image } from "../../cri/messages.ts";
import type { Runtime } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus, unlessGone } from "../../grpc/protocol.ts";
import { abortable, withDeadline } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import type { System } from "../../system/system.ts";
import type { Containerd, Snapshot } from "./containerd.ts";
import type { ImageFile } from "./image-file.ts";
import type { PullLeases } from "./leases.ts";
import { BlobGone, SnapshotRepair } from "./snapshot-repair.ts";

interface SnapshotsParts extends Pick<System, "run"> {
  bootId: string;
  clock: Clock;
  log: Log;
  runtime: Runtime;
  leases: Pick<PullLeases, "containerd">;
  file: ImageFile;
  stopping: AbortSignal;
}

interface Store {
  containerd: Containerd;
  snapshotter: string;
  folder: string;
  repair: SnapshotRepair;
}

const FLUSH_MS = 120_000;

/** The names of a layer's snapshots repeat when an image is removed and comes again. Their dates do not. */
function keyOf({ name, createdAt }: Snapshot): string {
  return Bun.hash(`${name} ${createdAt.seconds} ${createdAt.nanos}`).toString(36);
}

function layersOf(snapshots: Snapshot[]): Snapshot[] {
  return snapshots.filter(({ kind, name }) => kind === "committed" && name.startsWith("sha256:"));
}

export class Snapshots {
  /** Gives undefined if the socket serves CRI alone. */
  #opened: Promise<Store | undefined> | undefined;
  /** Pods have gone ahead without the check. `flush` tries it again. */
  #hasCheckFailed = false;

  constructor(private readonly parts: SnapshotsParts) {}

  /** Resolves once no layer is left that a power cut may have damaged. Nothing may start before. */
  async untilChecked(signal: AbortSignal): Promise<void> {
    await this.#store(signal);
  }

  /**
   * Unpacks those of the image's layers that the check has removed. False if a blob for that is gone, so that the image
   * cannot run. After any other failure, containerd tries it in its turn.
   */
  async tryUnpack({ id }: Image, signal: AbortSignal): Promise<boolean> {
    const store = await this.#store(signal);
    try {
      if (store) await abortable(store.repair.restore(id), signal);
      return true;
    } catch (error) {
      if (signal.aborted || hasGrpcStatus(error, GRPC.unavailable)) throw error;
      this.parts.log.warn("cannot unpack an image again", { image: id, cause: messageOf(error) });
      return !(error instanceof BlobGone);
    }
  }

  /** Writes the layers that are new to the disk. With none, it writes nothing. */
  async flush(signal: AbortSignal): Promise<void> {
    const { bootId, clock, run, file } = this.parts;
    const store = (await this.#store(signal)) ?? (await this.#checkAgain(signal));
    if (!store) return;
    const keys = layersOf(await store.containerd.snapshots(store.snapshotter, signal)).map(keyOf);
    if (new Set(keys).isSubsetOf(new Set(file.state.flushed?.snapshots))) return;
    const late = (): Error => new Error("sync did not finish in time");
    const command = { argv: ["sync", "-f", store.folder], maxOutputBytes: 4096 };
    const { exit } = await withDeadline(clock, FLUSH_MS, signal, late, (own) => run(command, own));
    if (exit !== 0) throw new Error(`sync ended with ${exit}`);
    file.state.flushed = { bootId, snapshots: keys };
    await file.save();
  }

  /** An image that cannot be flushed may run all the same, since the next boot unpacks it again. */
  async tryFlush(signal: AbortSignal): Promise<void> {
    await this.flush(signal).catch((error) => {
      signal.throwIfAborted();
      this.parts.log.warn("cannot flush a new image to the disk", { cause: messageOf(error) });
    });
  }

  /** What the unpacked layers take up on which no container stands. Infinity if that cannot be told. */
  async idleBytes(signal: AbortSignal): Promise<number> {
    const store = await this.#store(signal);
    if (!store) return Infinity;
    const { containerd, snapshotter } = store;
    const all = await containerd.snapshots(snapshotter, signal);
    const used = new Set(all.filter(({ kind }) => kind !== "committed").map(({ name }) => name));
    for (const name of used) used.add(all.find((each) => each.name === name)?.parent ?? "");
    let bytes = 0;
    for (const { name: key } of all.filter(({ name }) => !used.has(name)))
      bytes += (await unlessGone(containerd.call("snapshotUsage", { snapshotter, key }, signal)))?.bytes ?? 0;
    return bytes;
  }

  async #checkAgain(signal: AbortSignal): Promise<Store | undefined> {
    const { containerd } = this.parts.leases;
    if (!containerd || !this.#hasCheckFailed) return undefined;
    const store = await abortable(this.#open(containerd), signal);
    this.#opened = Promise.resolve(store);
    return store;
  }

  async #store(signal: AbortSignal): Promise<Store | undefined> {
    const { containerd } = this.parts.leases;
    if (!containerd) return undefined;
    this.#opened ??= this.#open(containerd).catch((error) => {
      if (this.parts.stopping.aborted || hasGrpcStatus(error, GRPC.unavailable, GRPC.deadline)) {
        this.#opened = undefined;
        throw error;
      }
      // No pod would ever start if this were tried until it works.
      this.#hasCheckFailed = !hasGrpcStatus(error, GRPC.unimplemented);
      if (this.#hasCheckFailed)
        this.parts.log.warn("cannot check images for the damage of a power cut", { cause: messageOf(error) });
      return undefined;
    });
    return abortable(this.#opened, signal);
  }

  async #open(containerd: Containerd): Promise<Store> {
    const { bootId, log, runtime, file, stopping } = this.parts;
    const folder = (await runtime.call("ImageFsInfo", {}, stopping)).filesystems[0]?.mountpoint ?? "/";
    const [, snapshotter = "overlayfs"] = /io\.containerd\.snapshotter\.v1\.([^/]+)/.exec(folder) ?? [];
    const repair = new SnapshotRepair({ containerd, runtime, snapshotter }, stopping);
    // An agent that was killed in a repair has left its lease.
    await repair.deleteLease();
    const store = { containerd, snapshotter, folder, repair };
    const { flushed } = file.state;
    if (flushed?.bootId === bootId) return store;

    const all = await containerd.snapshots(snapshotter, stopping);
    // What was on the device before limpet's first start is taken as it is.
    const known = new Set(flushed?.snapshots ?? all.map(keyOf));
    const doubtful = layersOf(all).filter((snapshot) => !known.has(keyOf(snapshot)));
    const removed = await repair.remove(doubtful, all);
    file.state.flushed = { bootId, snapshots: layersOf(all.filter((each) => !removed.has(each))).map(keyOf) };
    await file.save();
    const count = layersOf([...removed]).length;
    if (count > 0) log.warn("layers that were not flushed before the boot will be unpacked again", { count });
    return store;
  }
}
