/** What both ends of gRPC share: statuses, and the framing of messages. */
import { oneLine } from "../system/errors.ts";

export const GRPC = {
  unknown: 2,
  deadline: 4,
  notFound: 5,
  alreadyExists: 6,
  unimplemented: 12,
  internal: 13,
  unavailable: 14,
} as const;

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

/** Cuts a body into its messages as it arrives. It keeps no chunk, so one that comes a byte at a time costs no more. */
export class FrameReader {
  readonly #prefix: Buffer = Buffer.alloc(PREFIX_BYTES);
  /** What is being filled: the prefix, or the message that it has announced. */
  #part = this.#prefix;
  #filled = 0;

  constructor(private readonly maxBytes = MAX_MESSAGE_BYTES) {}

  /** The messages that `chunk` completes. One that is too large is refused by its prefix, before it is read. */
  push(chunk: Buffer): Buffer[] {
    const messages: Buffer[] = [];
    for (let at = 0; ; this.#filled = 0) {
      const copied = chunk.copy(this.#part, this.#filled, at);
      at += copied;
      this.#filled += copied;
      if (this.#filled < this.#part.length) return messages;
      if (this.#part !== this.#prefix) messages.push(this.#part);
      this.#part = this.#part === this.#prefix ? Buffer.allocUnsafe(this.#announcedBytes()) : this.#prefix;
    }
  }

  /** A body that was cut is an error, never a shorter one. */
  end(): void {
    if (this.#filled > 0 || this.#part !== this.#prefix)
      throw new GrpcError(GRPC.internal, "the body ends in the middle of a message");
  }

  #announcedBytes(): number {
    if (this.#prefix[0] !== 0) throw new GrpcError(GRPC.internal, "a message is compressed, which was not asked for");
    const bytes = this.#prefix.readUInt32BE(1);
    if (bytes <= this.maxBytes) return bytes;
    throw new GrpcError(GRPC.internal, `a message is over the limit of ${this.maxBytes / 2 ** 20} MiB`);
  }
}
