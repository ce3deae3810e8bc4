/** gRPC calls over cleartext HTTP/2, with one reply or a stream of them. */
import { type ClientHttp2Session, connect, constants, type IncomingHttpHeaders } from "node:http2";
import { connect as dial, type NetConnectOpts, type Socket } from "node:net";
import type { Clock } from "../system/clock.ts";
import { reasonOf } from "../system/errors.ts";
import { formatDuration } from "../values/duration.ts";
import { FrameReader, frame, GRPC, GrpcError } from "./protocol.ts";

function checkStatus(trailers: IncomingHttpHeaders): void {
  const status = trailers["grpc-status"];
  if (status === "0") return;
  if (status === undefined) throw new GrpcError(GRPC.unavailable, "the connection ended before the reply did");
  let text = String(trailers["grpc-message"] ?? `gRPC status ${status}`);
  try {
    text = decodeURIComponent(text);
  } catch {
    // The protocol asks that a message which is wrongly encoded be shown as it is.
  }
  throw new GrpcError(Number(status), text);
}

/** For a server that is not trusted. */
export interface ChannelLimits {
  messageBytes: number;
  /** Of all that it sends, since HTTP/2 has frames that carry no message and may come without end. */
  rate: { burstBytes: number; bytesPerSecond: number };
}

interface Connection {
  session: ClientHttp2Session;
  socket: Socket;
  /** Why it was closed, if that was for its rate. */
  excess?: GrpcError;
}

/** One connection, made at the first call and again after it is lost. */
export class GrpcChannel {
  #open: Connection | undefined;

  constructor(
    private readonly target: NetConnectOpts,
    private readonly clock: Clock,
    private readonly limits?: ChannelLimits,
  ) {}

  async call(
    path: string,
    request: Uint8Array,
    timeoutMs: number,
    signal: AbortSignal,
    headers?: Record<string, string>,
  ): Promise<Buffer> {
    let reply: Buffer | undefined;
    const take = (message: Buffer): void => {
      if (reply) throw new GrpcError(GRPC.internal, "the reply has more than one message");
      reply = message;
    };
    await this.stream(path, request, take, signal, timeoutMs, headers);
    if (!reply) throw new GrpcError(GRPC.internal, "the reply has no message");
    return reply;
  }

  /** Resolves when the server ends the stream in good order. If `onMessage` throws, the call fails with that error. */
  stream(
    path: string,
    request: Uint8Array,
    onMessage: (message: Buffer) => void,
    signal: AbortSignal,
    timeoutMs?: number,
    headers?: Record<string, string>,
    /** The server is left to wait for further requests. */
    staysOpen = false,
  ): Promise<void> {
    const reader = new FrameReader(this.limits?.messageBytes);
    return new Promise<IncomingHttpHeaders>((resolve, reject) => {
      signal.throwIfAborted();
      const connection = this.#connection();
      const stream = connection.session.request({
        ":method": "POST",
        ":path": path,
        "content-type": "application/grpc",
        te: "trailers",
        ...headers,
        ...(timeoutMs && { "grpc-timeout": `${Math.min(99_999_999, Math.ceil(timeoutMs / 1000))}S` }),
      });
      let trailers: IncomingHttpHeaders = {};
      const fail = (error: unknown): void => {
        release();
        reject(connection.excess ?? error);
        stream.off("data", read).close(constants.NGHTTP2_CANCEL);
      };
      const abort = (): void => fail(signal.reason);
      const late = (): void => fail(new GrpcError(GRPC.deadline, `no answer in ${formatDuration(timeoutMs ?? 0)}`));
      const cancelTimer = timeoutMs ? this.clock.after(timeoutMs, late) : undefined;
      const release = (): void => {
        cancelTimer?.();
        signal.removeEventListener("abort", abort);
      };
      const read = (chunk: Buffer): void => {
        try {
          for (const message of reader.push(chunk)) onMessage(message);
        } catch (error) {
          fail(error);
        }
      };
      signal.addEventListener("abort", abort);
      // A failure may come as headers alone.
      for (const event of ["response", "trailers"]) {
        stream.on(event, (headers: IncomingHttpHeaders) => {
          trailers = headers;
        });
      }
      stream.on("data", read);
      stream.on("error", (error: Error) => fail(new GrpcError(GRPC.unavailable, reasonOf(error.cause ?? error))));
      stream.on("close", () => {
        release();
        if (connection.excess) reject(connection.excess);
        else resolve(trailers);
      });
      if (staysOpen) stream.write(frame(request));
      else stream.end(frame(request));
    }).then((trailers) => {
      checkStatus(trailers);
      reader.end();
    });
  }

  /** The socket's descriptor, once it is connected. Undefined if it cannot be, which the next call reports. */
  async descriptor(): Promise<number | undefined> {
    const { socket } = this.#connection();
    if (socket.connecting) await new Promise((resolve) => socket.once("connect", resolve).once("close", resolve));
    // It is not public API.
    const fd: unknown = Reflect.get(socket, "_handle")?.fd;
    return typeof fd === "number" && fd >= 0 ? fd : undefined;
  }

  /** Fails the calls in flight. A later call connects again. */
  close(): void {
    this.#open?.session.destroy();
    this.#open?.socket.destroy();
    this.#open = undefined;
  }

  #connection(): Connection {
    if (this.#open && !this.#open.session.closed && !this.#open.session.destroyed) return this.#open;
    const socket = dial(this.target);
    const session = connect("http://localhost", { createConnection: () => socket });
    // Each stream is told of the failure too.
    session.on("error", () => socket.destroy());
    session.on("goaway", () => session.close());
    session.on("close", () => socket.destroy());
    this.#open = { session, socket };
    if (this.limits) this.#limitRate(this.#open, this.limits.rate);
    return this.#open;
  }

  /** It polls once a second, since node:http2 takes the socket's data for itself. */
  #limitRate(connection: Connection, { burstBytes, bytesPerSecond }: ChannelLimits["rate"]): void {
    const { session, socket } = connection;
    let allowedBytes = burstBytes;
    const poll = (): void => {
      allowedBytes += bytesPerSecond;
      if (socket.bytesRead > allowedBytes) {
        connection.excess = new GrpcError(GRPC.internal, `it sends over ${bytesPerSecond >> 10} KiB a second`);
        return void session.destroy();
      }
      allowedBytes = Math.min(allowedBytes, socket.bytesRead + burstBytes);
      cancel = this.clock.after(1000, poll);
    };
    let cancel = this.clock.after(1000, poll);
    session.on("close", () => cancel());
  }
}
