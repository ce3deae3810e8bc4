/** HTTP/1.1 on inbound connections, for the health routes, the node API and the gateway. Each brings a hono app. */
import {
  createServer,
  type IncomingHttpHeaders,
  type IncomingMessage,
  type ServerResponse,
  STATUS_CODES,
} from "node:http";
import type { Duplex } from "node:stream";
import { Hono } from "hono/tiny";
import { codeOf } from "../system/errors.ts";
import type { InboundConnection } from "./listener.ts";

export interface Upgrade {
  socket: Duplex;
  /** What the caller sent after its headers. */
  head: Buffer;
}

/** Where an answer goes. */
export type ResponseSink = { response: ServerResponse } | Upgrade;

/** One request, as a route gets it in `c.env`. A `Request` would alter some methods and paths, and refuse others. */
export interface Exchange {
  method: string;
  /** As it was sent, but for a final slash. A normalised /metrics/../exec would be another route's. */
  path: string;
  query: URLSearchParams;
  headers: IncomingHttpHeaders;
  connection: InboundConnection;
  sink: ResponseSink;
}

/** What a route returns that has written to its sink itself. */
export const TAKEN_OVER: Response = new Response(null);

export function httpApp<Variables extends object = object>(): Hono<{ Bindings: Exchange; Variables: Variables }> {
  return new Hono({ getPath: (_, options) => options?.env?.path ?? "" });
}

/** How Kubernetes's clients expect a refusal. */
export function statusResponse(code: number, message: string): Response {
  return Response.json({ kind: "Status", apiVersion: "v1", status: "Failure", message, code }, { status: code });
}

export interface FrontEndOptions {
  app: { fetch(request: Request, exchange: Exchange): Response | Promise<Response> };
  /** From a request's headers to its answer. A route may set another deadline on the connection. */
  answerMs: number;
  /** From an answer to the next request. Without it, a connection carries one request, which may be typed by hand. */
  keepAliveMs?: number;
}

interface Caller {
  connection: InboundConnection;
  isAnswering: boolean;
}

export const MAX_HEADER_BYTES = 16 << 10;
/** How long a caller may take to read a last answer. */
const LINGER_MS = 10_000;
const TARGET = /^(?:https?:\/\/[^/]+)?(\/[^?]*?)\/?(?:\?(.*))?$/;

export class FrontEnd {
  readonly #callers = new WeakMap<Duplex, Caller>();
  readonly #parser: ReturnType<typeof createServer>;

  constructor(private readonly options: FrontEndOptions) {
    this.#parser = createServer({
      maxHeaderSize: MAX_HEADER_BYTES,
      keepAliveTimeout: 0,
      requireHostHeader: false,
      insecureHTTPParser: options.keepAliveMs === undefined,
    });
    // Left alone, the parser would itself answer a request that has an Expect header, before the app has seen it.
    for (const event of ["request", "checkContinue", "checkExpectation"] as const) {
      this.#parser.on(event, (request, response) => this.#handle(request, { response }));
    }
    this.#parser.on("upgrade", (request, socket, head) => this.#handle(request, { socket, head }));
    this.#parser.on("clientError", (error, socket) => this.#refuseUnreadable(error, socket));
  }

  /** `stream` is the connection's own socket, or TLS on top of it. */
  accept(connection: InboundConnection, stream: Duplex = connection.socket): void {
    this.#callers.set(stream, { connection, isAnswering: false });
    this.#parser.emit("connection", stream);
    stream.resume();
  }

  #handle(request: IncomingMessage, sink: ResponseSink): void {
    const { answerMs, keepAliveMs } = this.options;
    const caller = this.#callers.get(request.socket);
    // Pipelining would let one connection hold any number of requests.
    if (caller?.isAnswering && keepAliveMs !== undefined) caller.connection.drop();
    if (!caller || caller.isAnswering) return;
    const { connection } = caller;
    caller.isAnswering = true;
    connection.expireIn(answerMs);
    if ("response" in sink) {
      // Through the API server's proxy, the only date must be the API server's own: devices go by it.
      sink.response.sendDate = false;
      if (keepAliveMs === undefined) sink.response.setHeader("Connection", "close");
      sink.response.once("finish", () => {
        if (keepAliveMs === undefined) return;
        caller.isAnswering = false;
        // Not a reset: the kernel may still be sending the end of the answer to a slow reader.
        connection.expireIn(keepAliveMs, () => request.socket.destroy());
      });
    }
    const [, path = "/", query] = TARGET.exec(request.url ?? "") ?? [];
    const { method = "", headers } = request;
    this.#answer({ method, path, query: new URLSearchParams(query), headers, connection, sink }).catch(() =>
      connection.drop(),
    );
  }

  async #answer(exchange: Exchange): Promise<void> {
    const { connection, sink } = exchange;
    const answer = await this.options.app.fetch(new Request("http://limpet/"), exchange);
    if (answer === TAKEN_OVER || connection.signal.aborted) return;
    if ("socket" in sink) return endWith(answer, sink.socket, connection, () => sink.socket.destroy());
    const body = await answer.bytes();
    // This throws, and so drops the connection, if a stream has failed after its start.
    sink.response.writeHead(answer.status, { ...answer.headers.toJSON(), "content-length": body.length }).end(body);
  }

  /** The command of an exec is part of its URL, so an honest caller can pass the limit on headers. */
  #refuseUnreadable(error: Error, socket: Duplex): void {
    const caller = this.#callers.get(socket);
    if (!caller || socket.writableEnded) return;
    if (caller.isAnswering || !codeOf(error)?.startsWith("HPE_")) {
      if (!caller.isAnswering || this.options.keepAliveMs !== undefined) caller.connection.drop();
      return;
    }
    caller.isAnswering = true;
    const answer =
      codeOf(error) === "HPE_HEADER_OVERFLOW"
        ? statusResponse(
            431,
            `the request's URL and headers are over ${MAX_HEADER_BYTES >> 10} KiB. Send a long command on stdin`,
          )
        : statusResponse(400, "this is not an HTTP/1 request");
    // A caller that is still sending would get a reset in place of the reason, so only the deadline ends the socket.
    void endWith(answer, socket, caller.connection);
  }
}

/** For a socket that the parser no longer writes to. */
async function endWith(
  answer: Response,
  socket: Duplex,
  connection: InboundConnection,
  onSent?: () => void,
): Promise<void> {
  const body = await answer.text();
  const headers = { ...answer.headers.toJSON(), "content-length": Buffer.byteLength(body), connection: "close" };
  const head = Object.entries(headers)
    .map(([name, value]) => `${name}: ${value}\r\n`)
    .join("");
  connection.expireIn(LINGER_MS);
  socket.end(`HTTP/1.1 ${answer.status} ${STATUS_CODES[answer.status]}\r\n${head}\r\n${body}`, onSent);
}
