/** HTTPS on any duplex stream: the handshake, then for each request authentication, authorization and a route. */
import { createServer, type IncomingMessage, STATUS_CODES } from "node:http";
import type { Duplex } from "node:stream";
import type { InboundConnection } from "../http/listener.ts";
import { codeOf, messageOf, oneLine } from "../system/errors.ts";
import { Auth } from "./auth.ts";
import type { Call, Outlet } from "./call.ts";
import type { Context } from "./context.ts";
import { HttpError } from "./http-error.ts";
import { LIMITS } from "./limits.ts";
import { nodeRoutes } from "./routes.ts";
import { isSession } from "./sessions.ts";
import { Handshaker, type Secured } from "./tls/handshake.ts";
import type { ServingCertificate } from "./tls/serving-certificate.ts";

interface Caller extends Secured {
  connection: InboundConnection;
  /** A request is being answered. */
  busy: boolean;
}

export class HttpsServer {
  readonly #handshaker: Handshaker;
  readonly #auth: Auth;
  readonly #routes: ReturnType<typeof nodeRoutes>;
  readonly #http = createServer({ maxHeaderSize: LIMITS.headerBytes, keepAliveTimeout: 0 });
  readonly #callers = new WeakMap<Duplex, Caller>();

  constructor(
    private readonly context: Context,
    issued: ServingCertificate | undefined,
    stopping: AbortSignal,
  ) {
    this.#handshaker = new Handshaker(context, issued);
    this.#auth = new Auth(context, stopping);
    this.#routes = nodeRoutes(context);
    // Left alone, the server would itself answer a request that has an Expect header, before it is authenticated.
    for (const event of ["request", "checkContinue", "checkExpectation"] as const) {
      this.#http.on(event, (request, response) => void this.#handle(request, { response }));
    }
    this.#http.on("upgrade", (request, socket, head) => void this.#handle(request, { socket, head }));
    this.#http.on("clientError", (error, socket) => this.#unreadable(error, socket));
  }

  async accept(connection: InboundConnection): Promise<void> {
    const secured = await this.#handshaker.secure(connection);
    this.#callers.set(secured.socket, { ...secured, connection, busy: false });
    this.#http.emit("connection", secured.socket);
  }

  async #handle(request: IncomingMessage, outlet: Outlet): Promise<void> {
    const caller = this.#callers.get(request.socket);
    // No client of this API pipelines, and it would let one connection hold any number of requests.
    if (!caller || caller.busy) return caller?.connection.drop();
    const { connection, socket } = caller;
    caller.busy = true;
    // Admitting a caller takes at most three reviews: one of its token, and two of its permissions.
    connection.expireIn(3 * LIMITS.reviewMs + LIMITS.requestMs);
    if ("response" in outlet) {
      outlet.response.once("finish", () => {
        caller.busy = false;
        // Not a reset: the kernel may still be sending the end of the reply to a slow reader.
        if (connection.trusted) connection.expireIn(LIMITS.keepAliveMs, () => socket.destroy());
      });
    }
    try {
      const call = await this.#admit(request, caller, outlet);
      if (!connection.trusted) connection.onTrusted?.();
      connection.trusted = true;
      connection.expireIn(LIMITS.runtimeMs + LIMITS.requestMs);
      // The routes take the method and the path from the call, since a Request would alter some and refuse others.
      const answer = await this.#routes.fetch(new Request("https://node/"), call);
      if ("socket" in outlet || outlet.response.headersSent) return;
      const body = await answer.bytes();
      outlet.response.writeHead(answer.status, { ...answer.headers.toJSON(), "Content-Length": body.length }).end(body);
    } catch (error) {
      if (!connection.signal.aborted) this.#refuse(error, outlet, connection);
    }
  }

  async #admit(request: IncomingMessage, { connection, certificate }: Caller, outlet: Outlet): Promise<Call> {
    const { method = "", url = "", headers } = request;
    const user = await this.#auth.authenticate(await certificate(), headers.authorization);
    const [, path = "/", query] = /^(\/[^?]*?)\/?(?:\?(.*))?$/.exec(url) ?? [];
    const [, resource = ""] = path.split("/");
    // A WebSocket starts with a GET, and permission to read must not be enough to run commands.
    await this.#auth.authorize(user, isSession(resource) ? "POST" : method, resource);
    if (headers["transfer-encoding"] || Number(headers["content-length"]))
      throw new HttpError(413, "no request takes a body");
    connection.signal.throwIfAborted();
    return {
      method,
      path,
      resource,
      query: new URLSearchParams(query),
      headers,
      user: user.username,
      connection,
      outlet,
    };
  }

  /** The command of an exec is part of its URL, so an honest caller can pass the limit on headers. */
  #unreadable(error: Error, socket: Duplex): void {
    const caller = this.#callers.get(socket);
    if (!caller || socket.writableEnded) return;
    if (caller.busy || codeOf(error) !== "HPE_HEADER_OVERFLOW") return void caller.connection.drop();
    const message = `the request's URL and headers are over ${LIMITS.headerBytes >> 10} KiB. Send a long command on stdin`;
    this.#refuse(new HttpError(431, message), { socket, head: Buffer.alloc(0) }, caller.connection);
  }

  /** A refusal ends its connection, unless an authorized caller only asked for the wrong thing, as scrapers do again and again. */
  #refuse(error: unknown, outlet: Outlet, connection: InboundConnection): void {
    const status = error instanceof HttpError ? error.status : 500;
    const cause = messageOf(error);
    this.context.log[status === 500 ? "warn" : "debug"]("a request to the node API failed", {
      status,
      cause,
      from: connection.address,
    });
    const message = oneLine(cause);
    // A client that upgrades parses a refusal as a Status, and would show plain text with a colon as an empty error.
    const [type, body] =
      "socket" in outlet
        ? [
            "application/json",
            JSON.stringify({ kind: "Status", apiVersion: "v1", status: "Failure", message, code: status }),
          ]
        : ["text/plain; charset=utf-8", `${message}\n`];
    const headers = {
      "Content-Type": type,
      "X-Content-Type-Options": "nosniff",
      "Content-Length": Buffer.byteLength(body),
      Connection:
        "response" in outlet && connection.trusted && [400, 404, 405].includes(status) ? "keep-alive" : "close",
    };
    connection.expireIn(LIMITS.requestMs);
    if ("socket" in outlet) {
      const lines = Object.entries(headers).map(([name, value]) => `${name}: ${value}\r\n`);
      const { socket } = outlet;
      socket.end(`HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\n${lines.join("")}\r\n${body}`, () => {
        // A caller that is still sending its headers would get a reset in place of the reason. The deadline ends it.
        if (status !== 431) socket.destroy();
      });
    } else if (outlet.response.headersSent) connection.drop();
    else outlet.response.writeHead(status, headers).end(body);
  }
}
