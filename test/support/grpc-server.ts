/** Serves gRPC on a Unix socket, with streams, for what limpet calls. */
import { once } from "node:events";
import { rm } from "node:fs/promises";
import { createServer, type ServerHttp2Stream } from "node:http2";
import { FrameReader, frame, GRPC, GrpcError } from "../../src/grpc/protocol.ts";
import { onAbort } from "../../src/system/async.ts";
import { messageOf } from "../../src/system/errors.ts";

/**
 * Yields each reply: one for a plain call, any number for a stream. A `GrpcError` that it throws gives the call its
 * status. `signal` aborts when the caller has gone.
 */
export type GrpcHandler = (request: Buffer, signal: AbortSignal) => AsyncIterable<Uint8Array>;

const MAX_CALLS_PER_CONNECTION = 100;

async function readRequest(stream: ServerHttp2Stream, signal: AbortSignal): Promise<Buffer> {
  const reader = new FrameReader();
  const { promise, resolve, reject } = Promise.withResolvers<Buffer>();
  const read = (chunk: Buffer): void => {
    try {
      const [request] = reader.push(chunk);
      if (!request) return;
      resolve(request);
    } catch (error) {
      reject(error);
    }
    stream.off("data", read);
  };
  stream.on("data", read).on("end", () => reject(new GrpcError(GRPC.internal, "the request has no whole message")));
  return promise.finally(onAbort(signal, () => reject(signal.reason)));
}

async function answer(stream: ServerHttp2Stream, path: string, handler: GrpcHandler | undefined): Promise<void> {
  const call = new AbortController();
  const { signal } = call;
  stream.on("error", () => call.abort()).on("close", () => call.abort());
  stream.respond({ ":status": 200, "content-type": "application/grpc" }, { waitForTrailers: true });
  let trailers: Record<string, string> = { "grpc-status": "0" };
  try {
    if (!handler) throw new GrpcError(GRPC.unimplemented, `unknown method ${path}`);
    for await (const reply of handler(await readRequest(stream, signal), signal)) {
      signal.throwIfAborted();
      if (!stream.write(frame(reply))) await once(stream, "drain", { signal });
    }
  } catch (error) {
    const status = error instanceof GrpcError ? error.status : GRPC.unknown;
    trailers = { "grpc-status": String(status), "grpc-message": encodeURIComponent(messageOf(error).toWellFormed()) };
  }
  if (signal.aborted) return;
  stream.on("wantTrailers", () => stream.sendTrailers(trailers));
  stream.resume().end();
}

/** Resolves once it listens, in place of any socket left at that path, and serves until the signal aborts. */
export async function serveGrpc(
  socketPath: string,
  handlers: ReadonlyMap<string, GrpcHandler>,
  signal: AbortSignal,
): Promise<void> {
  const server = createServer({ settings: { maxConcurrentStreams: MAX_CALLS_PER_CONNECTION } });
  server.on("session", (session) => {
    const detach = onAbort(signal, () => session.destroy());
    session.on("close", detach);
  });
  server.on("stream", (stream: ServerHttp2Stream, { ":path": path = "" }) => {
    answer(stream, path, handlers.get(path)).catch(() => stream.destroy());
  });
  await rm(socketPath, { force: true });
  await once(server.listen(socketPath), "listening");
  onAbort(signal, () => server.close());
}
