import { ProblemError } from "../problems/problem.ts";
import { VERSION } from "../system/version.ts";
import type { ConnectionConfig } from "./access.ts";

/** An `object-watch` follows one of the many objects that pods use, and never takes the place of a `watch`. */
export type WatchKind = "watch" | "object-watch";

export interface Request {
  method: "GET" | "POST" | "PUT" | "PATCH" | "DELETE";
  /** With its query, already escaped, and without the server's path prefix. */
  path: string;
  headers: Record<string, string>;
  body?: string | undefined;
  /** When its connection is replaced, a watch is ended after its present message, and a call is let finish. */
  kind: "call" | "heartbeat" | WatchKind;
  /** For a watch: whether that chunk of the reply ends a message. */
  endsMessage?: ((chunk: Uint8Array) => boolean) | undefined;
  /** The API server only passes it on, so the reply says nothing of the date or of the credential. */
  isRelayed?: boolean;
}

export function isWatch({ kind }: Request): boolean {
  return kind === "watch" || kind === "object-watch";
}

export interface Response {
  status: number;
  header(name: string): string | undefined;
  /** Throws if the stream is cut: a body that ends is whole. */
  body: AsyncIterable<Uint8Array>;
  /** What the whole connection has received, and how many replies are arriving on it now. */
  link?(): { receivedBytes: number; transfers: number };
}

/** Somewhere to send a request. The request lives until its body ends or the signal aborts; the caller owes one of them. */
export interface Channel {
  /** Whether all requests share one connection all the way to the server, so that one reply shows the rest alive. */
  readonly isEndToEnd?: boolean;
  send(request: Request, signal: AbortSignal): Promise<Response>;
}

/** The request's connection was closed on purpose, in favour of another. Trying again at once is right. */
export class ConnectionReplaced extends ProblemError {
  constructor() {
    super("connection-lost", "the connection to the API server was replaced");
  }
}

export class UpgradeRefused extends ProblemError {
  constructor(
    host: string,
    readonly status: number,
  ) {
    super("request-refused", `${host} answered ${status} to an upgrade`);
  }
}

/** Reads a whole body, and refuses one past `maxBytes`. */
export async function readBody(response: Response, maxBytes: number): Promise<Buffer> {
  const chunks: Uint8Array[] = [];
  let size = 0;
  for await (const chunk of response.body) {
    size += chunk.length;
    if (size > maxBytes) {
      throw new ProblemError("server-error", `the API server's reply is over the limit of ${maxBytes >> 10} KiB`);
    }
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}

/**
 * A request's path under the server's prefix, and its headers with the credential's. Throws if that has expired, so the
 * caller asks only once its socket is open and nothing is left to wait for.
 */
export function requestHead(
  config: ConnectionConfig,
  request: Request,
): { path: string; headers: ConnectionConfig["headers"] } {
  config.checkUnexpired?.();
  return {
    path: config.endpoint.server.pathname.replace(/\/+$/, "") + request.path,
    headers: { "user-agent": `limpet/${VERSION}`, ...request.headers, ...config.headers },
  };
}

/** Reads a small reply to its end, so that it outlives its request. */
export async function buffered(response: Response): Promise<Response> {
  const bytes = await readBody(response, 256 << 10);
  async function* body(): AsyncGenerator<Uint8Array> {
    yield bytes;
  }
  return { ...response, body: body() };
}
