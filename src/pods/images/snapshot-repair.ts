/** Replaces containerd's snapshots of layers with new ones from the same blobs. It needs no network. */
import type { Runtime } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus, unlessGone } from "../../grpc/protocol.ts";
import { forEachDespiteFailures } from "../chore.ts";
import type { Blob, Containerd, Snapshot } from "./containerd.ts";

export interface Layer {
  snapshot: Snapshot;
  blob: Blob;
}

const LEASE = "limpet-unpack";
/** With this type, containerd finds out by itself how a layer is compressed. */
const ANY_LAYER = "application/vnd.docker.image.rootfs.diff.tar";

/** An image's config names its topmost snapshot, once all are unpacked. */
export function topSnapshotOf(config: Blob, snapshotter: string): string | undefined {
  return config.labels[`containerd.io/gc.ref.snapshot.${snapshotter}`];
}

/** The OCI's ChainID, which is the name of a layer's snapshot. */
function chainId(parent: string, diffId: string): string {
  return parent ? `sha256:${Bun.SHA256.hash(`${parent} ${diffId}`, "hex")}` : diffId;
}

function blobOf({ name, parent }: Snapshot, blobs: Blob[]): Blob | undefined {
  return blobs.find(({ digest, labels }) => chainId(parent, labels["containerd.io/uncompressed"] ?? digest) === name);
}

export class SnapshotRepair {
  constructor(
    private readonly parts: { containerd: Containerd; runtime: Runtime; snapshotter: string },
    private readonly signal: AbortSignal,
  ) {}

  /**
   * Removes these snapshots, with those of dead containers on top of them. One stays if it is in use, or if an image needs
   * it and its blob is gone. Gives the layers that images now lack, parents first. A partial pull unpacks its own.
   */
  async remove(doubtful: Snapshot[], all: Snapshot[]): Promise<{ removed: Set<Snapshot>; layers: Layer[] }> {
    const { containerd, snapshotter } = this.parts;
    const removed = new Set<Snapshot>();
    if (doubtful.length === 0) return { removed, layers: [] };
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

    const layers = [...removed].reverse().flatMap((snapshot) => {
      const blob = isOfImage(snapshot) && blobOf(snapshot, blobs);
      return blob ? { snapshot, blob } : [];
    });
    if (layers.length > 0) await containerd.call("createLease", { id: LEASE }, this.signal);
    // containerd collects a snapshot that has lost its last child.
    for (const { snapshot } of layers.filter(({ snapshot }) => snapshot.parent)) {
      const resource = { id: snapshot.parent, type: `snapshots/${snapshotter}` };
      await containerd.call("addResource", { id: LEASE, resource }, this.signal);
    }
    for (const { name } of removed)
      await unlessGone(containerd.call("removeSnapshot", { snapshotter, key: name }, this.signal));
    return { removed, layers };
  }

  async unpack(layers: Layer[]): Promise<void> {
    try {
      await forEachDespiteFailures(layers, (layer) => this.#unpack(layer));
    } finally {
      await this.end();
    }
  }

  async end(): Promise<void> {
    await unlessGone(this.parts.containerd.call("deleteLease", { id: LEASE }, this.signal));
  }

  async #unpack({ snapshot: { name, parent, labels }, blob: { digest, size } }: Layer): Promise<void> {
    const { containerd, snapshotter } = this.parts;
    const key = `${LEASE}-${crypto.randomUUID()}`;
    const { mounts } = await containerd.call("prepareSnapshot", { snapshotter, key, parent }, this.signal, LEASE);
    const diff = { mediaType: ANY_LAYER, digest, size };
    const { applied } = await containerd.call("applyLayer", { diff, mounts }, this.signal, LEASE);
    if (chainId(parent, applied.digest) !== name) throw new Error(`the blob ${digest} is damaged`);
    await containerd.call("commitSnapshot", { snapshotter, name, key, labels }, this.signal, LEASE).catch((error) => {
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
