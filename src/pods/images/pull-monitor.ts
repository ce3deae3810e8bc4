/** Follows one try at a pull in containerd: how far it has got, and whether it has stalled. */
import * as v from "valibot";
import { unlessGone } from "../../grpc/protocol.ts";
import type { Clock } from "../../system/clock.ts";
import type { Containerd } from "./containerd.ts";

export interface Progress {
  bytes: number;
  /** 0 until the manifest has come. */
  totalBytes: number;
}

export const STALLED_MS = 60_000;
/** containerd holds up to this much of each layer in memory, where its figures do not show it. */
const BUFFER_BYTES = 1 << 20;
const MAX_MANIFEST_BYTES = 256 << 10;

const Manifest = v.pipe(
  v.string(),
  v.parseJson(),
  v.object({ layers: v.array(v.object({ digest: v.string(), size: v.number() })) }),
);

export class PullMonitor {
  /** What is on the disk, and so outlasts a failure. */
  stored: Progress = { bytes: 0, totalBytes: 0 };
  /** The least that the disk has yet to take: the rest of the layers that are on their way, and as much again unpacked. */
  bytesToCome = 0;
  /** Sizes by digest, from the lowest layer up. */
  readonly #layers = new Map<string, number>();
  readonly #wholeBlobs = new Set<string>();
  /** The bytes that each connection of this try has received, by its inode. */
  readonly #received = new Map<number, number>();
  #before = { bytes: 0, inodes: new Set<number>(), snapshots: new Set<string>() };
  #snapshots = new Set<string>();
  #partialLayers = 0;
  #quietSinceMs: number;

  constructor(
    private readonly containerd: Containerd,
    private readonly lease: string,
    private readonly clock: Clock,
  ) {
    this.#quietSinceMs = clock.monotonicMs();
  }

  /** On a slow link the stored figure stands still for minutes, so the bytes that have arrived since count too. */
  get progress(): Progress {
    const { bytes, totalBytes } = this.stored;
    const received = this.#before.bytes + this.#received.values().reduce((sum, each) => sum + each, 0);
    const most = Math.min(totalBytes, bytes + this.#partialLayers * BUFFER_BYTES);
    return { bytes: Math.max(bytes, Math.min(received, most)), totalBytes };
  }

  /** Their digests. Empty until the manifest has come. */
  get layers(): string[] {
    return [...this.#layers.keys()];
  }

  get addedBytes(): number {
    return this.stored.bytes - this.#before.bytes;
  }

  get hasAdvanced(): boolean {
    return this.addedBytes > 0;
  }

  /** The pull has a layer to unpack. containerd makes its snapshot before it asks for the layer. */
  get hasSnapshots(): boolean {
    return this.#snapshots.size > 0;
  }

  /** It has waited on a connection for a minute, and no byte has come. */
  get hasStalled(): boolean {
    return this.clock.monotonicMs() - this.#quietSinceMs >= STALLED_MS;
  }

  /** Call it before the pull begins. */
  async begin(signal: AbortSignal): Promise<void> {
    await this.readStored(signal);
    const inodes = new Set((await this.containerd.connections()).map(({ inode }) => inode));
    this.#before = { bytes: this.stored.bytes, inodes, snapshots: this.#snapshots };
    this.#quietSinceMs = this.clock.monotonicMs();
  }

  async poll(signal: AbortSignal): Promise<void> {
    await this.readStored(signal);
    const own = (await this.containerd.connections()).filter(({ inode }) => !this.#before.inodes.has(inode));
    // Bytes that lie unread wait for the disk, and not for the network.
    const moves = own.some((it) => it.unreadBytes > 0 || it.receivedBytes > (this.#received.get(it.inode) ?? 0));
    for (const { inode, receivedBytes } of own) this.#received.set(inode, receivedBytes);
    const isUnpacking = this.#partialLayers === 0 && !this.#snapshots.isSubsetOf(this.#before.snapshots);
    if (moves || isUnpacking || own.length === 0) this.#quietSinceMs = this.clock.monotonicMs();
  }

  /** A reading that fails leaves the last one standing. The pull itself reports what is wrong with containerd. */
  async readStored(signal: AbortSignal): Promise<void> {
    await this.#read(signal).catch(() => signal.throwIfAborted());
  }

  async #read(signal: AbortSignal): Promise<void> {
    const { containerd } = this;
    const { resources } = await containerd.call("listResources", { id: this.lease }, signal);
    this.#snapshots = new Set(resources.filter(({ type }) => type.startsWith("snapshots/")).map(({ id }) => id));
    for (const { id, type } of resources)
      if (type === "content" && !this.#wholeBlobs.has(id)) await this.#add(id, signal);
    const { ingests } = await containerd.call("listIngests", {}, signal);
    const missing = [...this.#layers.keys()].filter((digest) => !this.#wholeBlobs.has(digest));
    const partial = ingests.filter(({ ref }) => missing.some((digest) => ref.endsWith(digest)));
    const sum = (sizes: number[]): number => sizes.reduce((total, size) => total + size, 0);
    const whole = [...this.#layers].flatMap(([digest, size]) => (this.#wholeBlobs.has(digest) ? size : []));
    this.#partialLayers = partial.length;
    // A lower layer may be unpacked already though its blob was discarded.
    const first = missing.findIndex((digest) => partial.some(({ ref }) => ref.endsWith(digest)));
    const coming = first < 0 ? [] : missing.slice(first).map((digest) => this.#layers.get(digest) ?? 0);
    this.bytesToCome = 2 * sum(coming) - sum(partial.map(({ offset }) => offset));
    this.stored = {
      bytes: sum([...whole, ...partial.map(({ offset }) => offset)]),
      totalBytes: sum([...this.#layers.values()]),
    };
  }

  /** A manifest among the lease's blobs names the layers. The device may have some from another image. */
  async #add(digest: string, signal: AbortSignal): Promise<void> {
    const { containerd } = this;
    const sizeOf = async (blob: string): Promise<number | undefined> =>
      (await unlessGone(containerd.call("blobInfo", { digest: blob }, signal)))?.info.size;
    const size = await sizeOf(digest);
    if (size === undefined) return;
    if (size > 0 && size <= MAX_MANIFEST_BYTES && !this.#layers.has(digest)) {
      const { data } = await containerd.call("readBlob", { digest }, signal);
      const manifest = v.safeParse(Manifest, Buffer.from(data).toString());
      for (const layer of manifest.success ? manifest.output.layers : []) {
        this.#layers.set(layer.digest, layer.size);
        if ((await sizeOf(layer.digest)) !== undefined) this.#wholeBlobs.add(layer.digest);
      }
    }
    this.#wholeBlobs.add(digest);
  }
}
