/** Removes containerd's snapshots of layers, and makes them again from the same blobs. It needs no network. */
import * as v from "valibot";
import type { Runtime } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus, unlessGone } from "../../grpc/protocol.ts";
import { Slots } from "../../system/async.ts";
import type { Blob, Containerd, Snapshot } from "./containerd.ts";

const LEASE = "limpet-unpack";
/** With this type, containerd finds out by itself how a layer is compressed. */
const ANY_LAYER = "application/vnd.docker.image.rootfs.diff.tar";

const Config = v.pipe(v.string(), v.parseJson(), v.object({ rootfs: v.object({ diff_ids: v.array(v.string()) }) }));

/** An image's config names its topmost snapshot, once all are unpacked. */
function topSnapshotOf(config: Blob, snapshotter: string): string | undefined {
  return config.labels[`containerd.io/gc.ref.snapshot.${snapshotter}`];
}

/** The OCI's ChainID, which is the name of a layer's snapshot. */
function chainId(parent: string, diffId: string): string {
  return parent ? `sha256:${Bun.SHA256.hash(`${parent} ${diffId}`, "hex")}` : diffId;
}

function blobOf({ name, parent }: Pick<Snapshot, "name" | "parent">, blobs: Blob[]): Blob | undefined {
  return blobs.find(({ digest, labels }) => chainId(parent, labels["containerd.io/uncompressed"] ?? digest) === name);
}

/** Only a pull can mend the image. */
export class BlobGone extends Error {}

export class SnapshotRepair {
  /** All unpacking shares one lease. */
  readonly #turn = new Slots(1);

  constructor(
    private readonly parts: { containerd: Containerd; runtime: Runtime; snapshotter: string },
    private readonly signal: AbortSignal,
  ) {}

  /**
   * Removes these snapshots, with those of dead containers on top of them. One stays if it is in use, or if an image needs
   * it and its blob is gone.
   */
  async remove(doubtful: Snapshot[], all: Snapshot[]): Promise<Set<Snapshot>> {
    const { containerd, snapshotter } = this.parts;
    const removed = new Set<Snapshot>();
    if (doubtful.length === 0) return removed;
    const blobs = await containerd.blobs(this.signal);
    const tops = new Set(blobs.map((blob) => topSnapshotOf(blob, snapshotter)));
    const byParent = Map.groupBy(all, ({ parent }) => parent);
    const childrenOf = ({ name }: Snapshot): Snapshot[] => byParent.get(name) ?? [];
    const isOfImage = (it: Snapshot): boolean => tops.has(it.name) || childrenOf(it).some(isOfImage);
    const idle = await this.#idle(doubtful.flatMap(childrenOf).filter(({ kind }) => kind !== "committed"));
    const canGo = (it: Snapshot): boolean =>
      idle.has(it) ||
      (doubtful.includes(it) && (!isOfImage(it) || blobOf(it, blobs) !== undefined) && childrenOf(it).every(canGo));
    const addChildrenFirst = (it: Snapshot): void => {
      for (const child of childrenOf(it)) addChildrenFirst(child);
      removed.add(it);
    };
    for (const snapshot of doubtful.filter(canGo)) addChildrenFirst(snapshot);
    for (const config of blobs) await this.#holdSources(config, removed, blobs);
    for (const { name } of removed)
      await unlessGone(containerd.call("removeSnapshot", { snapshotter, key: name }, this.signal));
    return removed;
  }

  /**
   * Unpacks the layers that an image has lost. containerd would do that for a new container too, but only after the old
   * version has stopped, and within a deadline that a large layer on a memory card never meets.
   */
  async restore(imageId: string): Promise<void> {
    const { containerd, snapshotter } = this.parts;
    const config = await unlessGone(containerd.call("blobInfo", { digest: imageId }, this.signal));
    const top = config && topSnapshotOf(config.info, snapshotter);
    if (!top || (await this.#exists(top))) return;
    const release = await this.#turn.take(this.signal);
    try {
      await containerd.call("createLease", { id: LEASE }, this.signal);
      const blobs = await containerd.blobs(this.signal);
      const { data } = await containerd.call("readBlob", { digest: imageId }, this.signal);
      let parent = "";
      for (const diffId of v.parse(Config, Buffer.from(data).toString()).rootfs.diff_ids) {
        const name = chainId(parent, diffId);
        if (!(await this.#exists(name))) await this.#unpack(name, parent, blobs);
        parent = name;
      }
    } finally {
      await this.deleteLease().finally(release);
    }
  }

  async deleteLease(): Promise<void> {
    await unlessGone(this.parts.containerd.call("deleteLease", { id: LEASE }, this.signal));
  }

  /**
   * Has an image hold the blobs of the layers that it is about to lose, and the layer below them. containerd would collect
   * those that only a pull's lease or another image holds, as is usual under `discard_unpacked_layers`.
   */
  async #holdSources(config: Blob, removed: Set<Snapshot>, blobs: Blob[]): Promise<void> {
    const { containerd, snapshotter } = this.parts;
    const find = (name: string | undefined): Snapshot | undefined => removed.values().find((it) => it.name === name);
    const labels: Record<string, string> = {};
    for (let layer = find(topSnapshotOf(config, snapshotter)); layer; layer = find(layer.parent)) {
      const { name, parent } = layer;
      const blob = blobOf(layer, blobs);
      if (blob) labels[`containerd.io/gc.ref.content.limpet.${name}`] = blob.digest;
      if (parent) labels[`containerd.io/gc.ref.snapshot.${snapshotter}/limpet.${name}`] = parent;
    }
    const paths = Object.keys(labels).map((key) => `labels.${key}`);
    if (paths.length === 0) return;
    const request = { info: { digest: config.digest, labels }, mask: { paths } };
    await unlessGone(containerd.call("updateBlob", request, this.signal));
  }

  async #exists(key: string): Promise<boolean> {
    const { containerd, snapshotter } = this.parts;
    return (await unlessGone(containerd.call("statSnapshot", { snapshotter, key }, this.signal))) !== undefined;
  }

  async #unpack(name: string, parent: string, blobs: Blob[]): Promise<void> {
    const { containerd, snapshotter } = this.parts;
    const blob = blobOf({ name, parent }, blobs);
    if (!blob) throw new BlobGone(`the blob of the layer ${name} is gone`);
    const key = `${LEASE}-${crypto.randomUUID()}`;
    const { mounts } = await containerd.call("prepareSnapshot", { snapshotter, key, parent }, this.signal, LEASE);
    const diff = { mediaType: ANY_LAYER, digest: blob.digest, size: blob.size };
    const { applied } = await containerd.call("applyLayer", { diff, mounts }, this.signal, LEASE).catch((error) => {
      throw hasGrpcStatus(error, GRPC.notFound) ? new BlobGone(`the file of the blob ${blob.digest} is gone`) : error;
    });
    if (chainId(parent, applied.digest) !== name) throw new Error(`the blob ${blob.digest} is damaged`);
    await containerd.call("commitSnapshot", { snapshotter, name, key }, this.signal, LEASE).catch((error) => {
      // A pull or a sandbox has unpacked it meanwhile.
      if (!hasGrpcStatus(error, GRPC.alreadyExists)) throw error;
    });
  }

  /** A container's snapshot bears its id. That of a container which is not a pod's may hold someone's data. */
  async #idle(snapshots: Snapshot[]): Promise<Set<Snapshot>> {
    const { containerd, runtime } = this.parts;
    const { containers } = await runtime.call("ListContainers", {}, this.signal);
    const { sandboxes } = await runtime.call("ListPodSandbox", {}, this.signal);
    const live = [...containers, ...sandboxes].filter(({ state }) => state === "running" || state === "ready");
    const idle = new Set<Snapshot>();
    for (const snapshot of snapshots.filter(({ name }) => !live.some(({ id }) => name.includes(id)))) {
      const found = await unlessGone(containerd.call("getContainer", { id: snapshot.name }, this.signal));
      if (!found || found.container.labels["io.cri-containerd.kind"]) idle.add(snapshot);
    }
    return idle;
  }
}
