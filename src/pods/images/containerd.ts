/** The calls of containerd's own API that let a pull resume and be followed. CRI has none for that. */
import { bool, bytes, type Decoded, int64, type Message, message, repeated, string } from "../../cri/codec.ts";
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

const LEASES = "/containerd.services.leases.v1.Leases";
const CONTENT = "/containerd.services.content.v1.Content";

// biome-ignore format: a call a line
const CALLS = {
  createLease: [`${LEASES}/Create`, Id, Nothing],
  deleteLease: [`${LEASES}/Delete`, message({ id: [1, string], sync: [2, bool] }), Nothing],
  listLeases: [`${LEASES}/List`, Nothing, message({ leases: [1, repeated(Id)] })],
  listResources: [`${LEASES}/ListResources`, Id, message({ resources: [1, repeated(Resource)] })],
  listIngests: [`${CONTENT}/ListStatuses`, Nothing, message({ ingests: [1, repeated(Ingest)] })],
  abortIngest: [`${CONTENT}/Abort`, message({ ref: [1, string] }), Nothing],
  blobInfo: [`${CONTENT}/Info`, Digest, message({ info: [1, message({ size: [2, int64] })] })],
  deleteBlob: [`${CONTENT}/Delete`, Digest, Nothing],
  readBlob: [`${CONTENT}/Read`, Digest, message({ data: [2, bytes] })],
} as const;

type Call = keyof typeof CALLS;
type Request<C extends Call> = Parameters<(typeof CALLS)[C][1]["encode"]>[0];
type Reply<C extends Call> = Decoded<(typeof CALLS)[C][2]>;

export interface Containerd {
  call<C extends Call>(name: C, request: Request<C>, signal: AbortSignal): Promise<Reply<C>>;
  /** CRI's PullImage, with no deadline. What it downloads outlasts its failure for as long as the lease does. */
  pull(request: RequestOf<"PullImage">, lease: string, signal: AbortSignal): Promise<string>;
  /** Its connections to registries and proxies. */
  connections(): Promise<Connection[]>;
}

const NAMESPACE = { "containerd-namespace": "k8s.io" };
const CALL_TIMEOUT_MS = 120_000;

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

  async call<C extends Call>(name: C, request: Request<C>, signal: AbortSignal): Promise<Reply<C>> {
    const [path, input, output]: readonly [string, Message<unknown, unknown>, Message<unknown, unknown>] = CALLS[name];
    const reply = await this.#channel.call(path, input.encode(request), CALL_TIMEOUT_MS, signal, NAMESPACE);
    return output.decode(reply) as Reply<C>;
  }

  async pull(request: RequestOf<"PullImage">, lease: string, signal: AbortSignal): Promise<string> {
    const [input, output] = IMAGE_METHODS.PullImage;
    const path = "/runtime.v1.ImageService/PullImage";
    const headers = { ...NAMESPACE, "containerd-lease": lease };
    return output.decode(await this.#channel.call(path, input.encode(request), 0, signal, headers)).imageRef;
  }

  connections(): Promise<Connection[]> {
    return connectionsDialledBy(this.disk, this.socketPath);
  }
}
