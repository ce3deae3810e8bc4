/** The calls of containerd's own API that let a pull resume and be followed, and an image be mended. CRI has none. */
import {
  bool,
  bytes,
  type Decoded,
  enumeration,
  int32,
  int64,
  type Message,
  message,
  repeated,
  string,
  stringMap,
} from "../../cri/codec.ts";
import { IMAGE_METHODS, type RequestOf } from "../../cri/runtime.ts";
import { GrpcChannel } from "../../grpc/client.ts";
import type { Clock } from "../../system/clock.ts";
import type { Disk } from "../../system/disk.ts";
import { type Connection, connectionsDialledBy } from "../../system/tcp-sockets.ts";

const Nothing = message({});
const Id = message({ id: [1, string] });
const Digest = message({ digest: [1, string] });
const Resource = message({ id: [1, string], type: [2, string] });
/** A blob that is partly downloaded. */
const Ingest = message({ ref: [3, string], offset: [4, int64] });
const Blob = message({ digest: [1, string], size: [2, int64], labels: [5, stringMap] });
const Descriptor = message({ mediaType: [1, string], digest: [2, string], size: [3, int64] });
const Mount = message({ type: [1, string], source: [2, string], target: [3, string], options: [4, repeated(string)] });
/** An unpacked layer, if it is committed. A container's own files are in an active one. */
const Snapshot = message({
  name: [1, string],
  parent: [2, string],
  kind: [3, enumeration("unknown", "view", "active", "committed")],
  createdAt: [4, message({ seconds: [1, int64], nanos: [2, int32] })],
});
/** With no action, it only opens the blob. */
const WriteRequest = message({ ref: [2, string] });
const LeasedResource = message({ id: [1, string], resource: [2, Resource] });
const SnapshotRequest = message({ snapshotter: [1, string], key: [2, string], parent: [3, string] });
const CommitRequest = message({
  snapshotter: [1, string],
  name: [2, string],
  key: [3, string],
});

export type Blob = Decoded<typeof Blob>;
export type Snapshot = Decoded<typeof Snapshot>;

const LEASES = "/containerd.services.leases.v1.Leases";
const CONTENT = "/containerd.services.content.v1.Content";
const SNAPSHOTS = "/containerd.services.snapshots.v1.Snapshots";

// biome-ignore format: a call a line
const CALLS = {
  createLease: [`${LEASES}/Create`, Id, Nothing],
  deleteLease: [`${LEASES}/Delete`, message({ id: [1, string], sync: [2, bool] }), Nothing],
  listLeases: [`${LEASES}/List`, Nothing, message({ leases: [1, repeated(Id)] })],
  listResources: [`${LEASES}/ListResources`, Id, message({ resources: [1, repeated(Resource)] })],
  addResource: [`${LEASES}/AddResource`, LeasedResource, Nothing],
  deleteResource: [`${LEASES}/DeleteResource`, LeasedResource, Nothing],
  listIngests: [`${CONTENT}/ListStatuses`, Nothing, message({ ingests: [1, repeated(Ingest)] })],
  abortIngest: [`${CONTENT}/Abort`, message({ ref: [1, string] }), Nothing],
  blobInfo: [`${CONTENT}/Info`, Digest, message({ info: [1, Blob] })],
  updateBlob: [`${CONTENT}/Update`, message({ info: [1, Blob], mask: [2, message({ paths: [1, repeated(string)] })] }), Nothing],
  deleteBlob: [`${CONTENT}/Delete`, Digest, Nothing],
  readBlob: [`${CONTENT}/Read`, Digest, message({ data: [2, bytes] })],
  prepareSnapshot: [`${SNAPSHOTS}/Prepare`, SnapshotRequest, message({ mounts: [1, repeated(Mount)] })],
  commitSnapshot: [`${SNAPSHOTS}/Commit`, CommitRequest, Nothing],
  statSnapshot: [`${SNAPSHOTS}/Stat`, SnapshotRequest, Nothing],
  snapshotUsage: [`${SNAPSHOTS}/Usage`, SnapshotRequest, message({ bytes: [1, int64] })],
  removeSnapshot: [`${SNAPSHOTS}/Remove`, SnapshotRequest, Nothing],
  applyLayer: ["/containerd.services.diff.v1.Diff/Apply", message({ diff: [1, Descriptor], mounts: [2, repeated(Mount)] }), message({ applied: [1, Descriptor] })],
  getContainer: ["/containerd.services.containers.v1.Containers/Get", Id, message({ container: [1, message({ labels: [2, stringMap] })] })],
} as const;

type Call = keyof typeof CALLS;
type Request<C extends Call> = Parameters<(typeof CALLS)[C][1]["encode"]>[0];
type Reply<C extends Call> = Decoded<(typeof CALLS)[C][2]>;

export interface Containerd {
  /** What the call makes is held by `lease`. */
  call<C extends Call>(name: C, request: Request<C>, signal: AbortSignal, lease?: string): Promise<Reply<C>>;
  snapshots(snapshotter: string, signal: AbortSignal): Promise<Snapshot[]>;
  blobs(signal: AbortSignal): Promise<Blob[]>;
  /** CRI's PullImage, with no deadline. What it downloads outlasts its failure for as long as the lease does. */
  pull(request: RequestOf<"PullImage">, lease: string, signal: AbortSignal): Promise<string>;
  /** Resolves once no pull can download that layer. That lasts until `signal` aborts. */
  lockLayer(digest: string, lease: string, signal: AbortSignal): Promise<unknown>;
  /** Its connections to registries and proxies. */
  connections(): Promise<Connection[]>;
}

const NAMESPACE = { "containerd-namespace": "k8s.io" };
const CALL_TIMEOUT_MS = 120_000;

function headersFor(lease: string | undefined): Record<string, string> {
  return lease ? { ...NAMESPACE, "containerd-lease": lease } : NAMESPACE;
}

/** Nothing is dialled until the first call. */
export class ContainerdClient implements Containerd {
  readonly #channel: GrpcChannel;

  constructor(
    private readonly socketPath: string,
    clock: Clock,
    private readonly disk: Disk,
  ) {
    this.#channel = new GrpcChannel({ path: socketPath }, clock);
  }

  async call<C extends Call>(name: C, request: Request<C>, signal: AbortSignal, lease?: string): Promise<Reply<C>> {
    const [path, input, output]: readonly [string, Message<unknown, unknown>, Message<unknown, unknown>] = CALLS[name];
    // Unpacking takes as long as the layer is large.
    const timeoutMs = name === "applyLayer" ? 0 : CALL_TIMEOUT_MS;
    const reply = await this.#channel.call(path, input.encode(request), timeoutMs, signal, headersFor(lease));
    return output.decode(reply) as Reply<C>;
  }

  snapshots(snapshotter: string, signal: AbortSignal): Promise<Snapshot[]> {
    return this.#list(`${SNAPSHOTS}/List`, SnapshotRequest.encode({ snapshotter }), Snapshot, signal);
  }

  blobs(signal: AbortSignal): Promise<Blob[]> {
    return this.#list(`${CONTENT}/List`, Nothing.encode({}), Blob, signal);
  }

  async pull(request: RequestOf<"PullImage">, lease: string, signal: AbortSignal): Promise<string> {
    const [input, output] = IMAGE_METHODS.PullImage;
    const path = "/runtime.v1.ImageService/PullImage";
    return output.decode(await this.#channel.call(path, input.encode(request), 0, signal, headersFor(lease))).imageRef;
  }

  /** A layer has one writer at a time, and a pull waits for its turn before it asks the registry. */
  lockLayer(digest: string, lease: string, signal: AbortSignal): Promise<unknown> {
    const request = WriteRequest.encode({ ref: `layer-${digest}` });
    return new Promise((resolve, reject) => {
      this.#channel
        .stream(`${CONTENT}/Write`, request, resolve, signal, 0, headersFor(lease), true)
        .then(resolve, reject);
    });
  }

  connections(): Promise<Connection[]> {
    return connectionsDialledBy(this.disk, this.socketPath);
  }

  async #list<T>(path: string, request: Uint8Array, item: Message<T, never>, signal: AbortSignal): Promise<T[]> {
    const Batch = message({ items: [1, repeated(item)] });
    const items: T[] = [];
    const take = (reply: Buffer): void => void items.push(...Batch.decode(reply).items);
    await this.#channel.stream(path, request, take, signal, CALL_TIMEOUT_MS, NAMESPACE);
    return items;
  }
}
