/** What both ends of gRPC share: statuses, and the framing of messages. */
import { oneLine } from "../system/errors.ts";

export const GRPC = { unknown: 2, deadline: 4, notFound: 5, unimplemented: 12, internal: 13, unavailable: 14 } as const;

/** The kubelet's limit too. */
export const MAX_MESSAGE_BYTES = 16 << 20;
const PREFIX_BYTES = 5;

export class GrpcError extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(oneLine(message));
  }
}

export function hasGrpcStatus(error: unknown, ...statuses: number[]): error is GrpcError {
  return error instanceof GrpcError && statuses.includes(error.status);
}

/** Undefined if the server says that there is no such thing. */
export function unlessGone<T>(work: Promise<T>): Promise<T | undefined> {
  return work.catch((error) => {
    if (hasGrpcStatus(error, GRPC.notFound)) return undefined;
    throw error;
  });
}

export function frame(message: Uint8Array): Buffer {
  const framed = Buffer.allocUnsafe(PREFIX_BYTES + message.length);
  framed.writeUInt8(0, 0);
  framed.writeUInt32BE(message.length, 1);
  framed.set(message, PREFIX_BYTES);
  return framed;
}

/** Cuts a body into its messages as it arrives. */
export class FrameReader {
  #chunks: Buffer[] = [];
  #size = 0;
  #needed = PREFIX_BYTES;

  constructor(private readonly maxBytes = MAX_MESSAGE_BYTES) {}

  /** The messages that `chunk` completes. One that is too large is refused by its prefix, before it is read. */
  push(chunk: Buffer): Buffer[] {
    this.#chunks.push(chunk);
    this.#size += chunk.length;
    if (this.#size < this.#needed) return [];
    const messages: Buffer[] = [];
    let rest = Buffer.concat(this.#chunks);
    for (this.#needed = PREFIX_BYTES; rest.length >= PREFIX_BYTES; this.#needed = PREFIX_BYTES) {
      if (rest[0] !== 0) throw new GrpcError(GRPC.internal, "a message is compressed, which was not asked for");
      this.#needed += rest.readUInt32BE(1);
      if (this.#needed > PREFIX_BYTES + this.maxBytes)
        throw new GrpcError(GRPC.internal, `a message is over the limit of ${this.maxBytes / 2 ** 20} MiB`);
      if (rest.length < this.#needed) break;
      messages.push(rest.subarray(PREFIX_BYTES, this.#needed));
      rest = rest.subarray(this.#needed);
    }
    this.#chunks = rest.length > 0 ? [rest] : [];
    this.#size = rest.length;
    return messages;
  }

  /** A body that was cut is an error, never a shorter one. */
  end(): void {
    if (this.#size > 0) throw new GrpcError(GRPC.internal, "the body ends in the middle of a message");
  }
}
