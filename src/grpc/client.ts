/** Unary gRPC calls over cleartext HTTP/2. */
import { type ClientHttp2Session, connect, constants, type IncomingHttpHeaders } from "node:http2";
import { connect as dial, type NetConnectOpts, type Socket } from "node:net";
import type { Clock } from "../system/clock.ts";
import { oneLine, reasonOf } from "../system/errors.ts";
import { formatDuration } from "../values/duration.ts";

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

export function frame(message: Uint8Array): Buffer {
  const framed = Buffer.allocUnsafe(PREFIX_BYTES + message.length);
  framed.writeUInt8(0, 0);
  framed.writeUInt32BE(message.length, 1);
  framed.set(message, PREFIX_BYTES);
  return framed;
}

/** The one message in a reply's body. A body that was cut is an error, never a shorter message. */
export function unframe(body: Buffer): Buffer {
  if (body.length < PREFIX_BYTES || body.readUInt32BE(1) !== body.length - PREFIX_BYTES) {
    throw new GrpcError(GRPC.internal, "the reply is not one whole gRPC message");
  }
  if (body[0] !== 0) throw new GrpcError(GRPC.internal, "the reply is compressed, which was not asked for");
  return body.subarray(PREFIX_BYTES);
}

function failureIn(trailers: IncomingHttpHeaders): GrpcError | undefined {
  const status = trailers["grpc-status"];
  if (status === "0") return undefined;
  if (status === undefined) return new GrpcError(GRPC.unavailable, "the connection ended before the reply did");
  const text = String(trailers["grpc-message"] ?? `gRPC status ${status}`);
  try {
    return new GrpcError(Number(status), decodeURIComponent(text));
  } catch {
    return new GrpcError(Number(status), text);
  }
}

/** One connection, made at the first call and again after it is lost. */
export class GrpcChannel {
  #open: { session: ClientHttp2Session; socket: Socket } | undefined;

  constructor(
    private readonly target: NetConnectOpts,
    private readonly clock: Clock,
  ) {}

  call(path: string, request: Uint8Array, timeoutMs: number, signal: AbortSignal): Promise<Buffer> {
    return new Promise<Buffer>((resolve, reject) => {
      signal.throwIfAborted();
      const stream = this.#session().request({
        ":method": "POST",
        ":path": path,
        "content-type": "application/grpc",
        "grpc-timeout": `${Math.min(99_999_999, Math.ceil(timeoutMs / 1000))}S`,
        te: "trailers",
      });
      const chunks: Buffer[] = [];
      let size = 0;
      let trailers: IncomingHttpHeaders = {};
      const fail = (error: unknown): void => {
        release();
        reject(error);
        stream.close(constants.NGHTTP2_CANCEL);
      };
      const abort = (): void => fail(signal.reason);
      const late = (): void => fail(new GrpcError(GRPC.deadline, `no answer in ${formatDuration(timeoutMs)}`));
      const cancelTimer = this.clock.after(timeoutMs, late);
      const release = (): void => {
        cancelTimer();
        signal.removeEventListener("abort", abort);
      };
      signal.addEventListener("abort", abort);
      // A failure may come as headers alone.
      for (const event of ["response", "trailers"]) {
        stream.on(event, (headers: IncomingHttpHeaders) => {
          trailers = headers;
        });
      }
      stream.on("data", (chunk: Buffer) => {
        size += chunk.length;
        if (size <= MAX_MESSAGE_BYTES + PREFIX_BYTES) chunks.push(chunk);
        else fail(new GrpcError(GRPC.internal, `the reply is over the limit of ${MAX_MESSAGE_BYTES >> 20} MiB`));
      });
      stream.on("error", (error: Error) => fail(new GrpcError(GRPC.unavailable, reasonOf(error.cause ?? error))));
      stream.on("close", () => {
        release();
        const failure = failureIn(trailers);
        if (failure) reject(failure);
        else resolve(Buffer.concat(chunks));
      });
      stream.end(frame(request));
    }).then(unframe);
  }

  /** Fails the calls in flight. A later call connects again. */
  close(): void {
    this.#open?.session.destroy();
    this.#open?.socket.destroy();
    this.#open = undefined;
  }

  #session(): ClientHttp2Session {
    if (this.#open && !this.#open.session.closed && !this.#open.session.destroyed) return this.#open.session;
    const socket = dial(this.target);
    const session = connect("http://localhost", { createConnection: () => socket });
    // Each stream is told of the failure too.
    session.on("error", () => socket.destroy());
    session.on("goaway", () => session.close());
    session.on("close", () => socket.destroy());
    this.#open = { session, socket };
    return session;
  }
}
