/** Where the bytes to and from the API server go. */
import type { Request, Response } from "../transport/channel.ts";
import type { Network } from "../transport/network.ts";

export const PURPOSES = [
  "heartbeat",
  "node",
  "pods",
  "configMapsAndSecrets",
  "events",
  "gateway",
  "handshakes",
  "other",
] as const;
export type Purpose = (typeof PURPOSES)[number];
export type BytesByPurpose = Record<Purpose, number>;

const BY_RESOURCE = new Map<string | undefined, Purpose>([
  ["leases", "heartbeat"],
  ["nodes", "node"],
  ...["pods", "services", "serviceaccounts", "runtimeclasses"].map((resource) => [resource, "pods"] as const),
  ["configmaps", "configMapsAndSecrets"],
  ["secrets", "configMapsAndSecrets"],
  ["events", "events"],
]);
const RESOURCE = /^\/(?:api|apis\/[^/]+)\/[^/]+\/(?:namespaces\/[^/]+\/)?([^/?]+)/;
/** About what a message costs besides its body: headers, framing and acknowledgements. */
const OVERHEAD_BYTES = 150;
/** Bytes are divided once the messages about match them. On a lossy link they never do, and this many must serve. */
const ENOUGH_WEIGHT = 4096;

/**
 * Requests share packets, so the kernel can count only their sum. What it has counted since the last look is divided
 * among the purposes by the size of their messages in that time. Handshakes are counted exactly.
 */
export class DataUse {
  /** The network to use in place of the one given. */
  readonly network: Network;
  readonly #bytes: BytesByPurpose = Object.fromEntries(PURPOSES.map((each) => [each, 0])) as BytesByPurpose;
  readonly #weights = new Map<Purpose, number>();
  #dividedBytes = 0;

  constructor(private readonly inner: Network) {
    const onBytes = (bytes: number): void => this.#weigh("gateway", OVERHEAD_BYTES + bytes);
    this.network = {
      resolve: (host, timeoutMs, signal) => inner.resolve(host, timeoutMs, signal),
      upgrade: (access, request, options, signal) => inner.upgrade(access, request, { ...options, onBytes }, signal),
      traffic: () => inner.traffic(),
      connect: async (access, options, signal) => {
        const connection = await inner.connect(access, options, signal);
        const send = async (request: Request, own: AbortSignal): Promise<Response> => {
          const purpose = request.isRelayed
            ? "gateway"
            : (BY_RESOURCE.get(RESOURCE.exec(request.path)?.[1]) ?? "other");
          this.#weigh(purpose, OVERHEAD_BYTES + (request.body?.length ?? 0));
          const response = await connection.send(request, own);
          return { ...response, body: this.#weighed(purpose, response.body) };
        };
        return { ...connection, send };
      },
    };
  }

  /** Since the start, with IP and TCP headers. The last few may be missing, while their message is still arriving. */
  bytes(): BytesByPurpose {
    const { sentBytes, receivedBytes, handshakeBytes } = this.inner.traffic();
    const fresh = Math.max(0, sentBytes + receivedBytes - handshakeBytes - this.#dividedBytes);
    const total = [...this.#weights.values()].reduce((sum, weight) => sum + weight, 0);
    if (total >= ENOUGH_WEIGHT || (fresh > total / 2 && fresh < 2 * total)) this.#divide(fresh, total);
    return { ...this.#bytes, handshakes: handshakeBytes };
  }

  #divide(bytes: number, totalWeight: number): void {
    let left = bytes;
    for (const [purpose, weight] of this.#weights) {
      this.#weights.delete(purpose);
      const share = this.#weights.size === 0 ? left : Math.floor((bytes * weight) / totalWeight);
      this.#bytes[purpose] += share;
      left -= share;
    }
    this.#dividedBytes += bytes;
  }

  #weigh(purpose: Purpose, bytes: number): void {
    this.#weights.set(purpose, (this.#weights.get(purpose) ?? 0) + bytes);
  }

  async *#weighed(purpose: Purpose, body: Response["body"]): AsyncGenerator<Uint8Array> {
    this.#weigh(purpose, OVERHEAD_BYTES);
    for await (const chunk of body) {
      this.#weigh(purpose, OVERHEAD_BYTES + chunk.length);
      yield chunk;
    }
  }
}
