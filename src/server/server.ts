/** HTTPS on the node API's connections: the handshake, then for each request the guard and a route. */
import { createServer as createHttpServer, type IncomingMessage, STATUS_CODES } from "node:http";
import type { Duplex } from "node:stream";
import { createServer as createTlsServer, type PeerCertificate, type Server, type TLSSocket } from "node:tls";
import { onAbort, Slots } from "../system/async.ts";
import { codeOf, messageOf, oneLine } from "../system/errors.ts";
import type { InboundConnection } from "../transport/listener.ts";
import { Auth } from "./auth.ts";
import type { Call, Outlet } from "./call.ts";
import type { Context } from "./context.ts";
import { HttpError } from "./http-error.ts";
import { LIMITS } from "./limits.ts";
import { Routes } from "./routes.ts";
import { isSession } from "./sessions.ts";
import type { IssuedCertificate } from "./tls/issued.ts";
import { type Material, TlsMaterial } from "./tls/material.ts";

interface Connection {
  visitor: InboundConnection;
  socket: TLSSocket;
  /** The caller's certificate, if `verifiedBy` vouched for it. */
  certificate: PeerCertificate | undefined;
  verifiedBy: string | undefined;
  busy: boolean;
}

const peerOf = (socket: TLSSocket | InboundConnection["socket"]): string =>
  `${socket.remoteAddress} ${socket.remotePort} ${socket.localAddress}`;

export class HttpsServer {
  readonly #material: TlsMaterial;
  readonly #guard: Auth;
  readonly #routes: Routes;
  readonly #http = createHttpServer({ maxHeaderSize: LIMITS.headerBytes, keepAliveTimeout: 0 });
  readonly #handshakes = new Slots(LIMITS.handshakes);
  /** A TLS socket does not lead back to the one that it wraps, so the two are matched by their addresses. */
  readonly #shakingHands = new Map<string, InboundConnection>();
  readonly #connections = new WeakMap<Duplex, Connection>();
  #tls: { material: Material; server: Server } | undefined;

  constructor(
    private readonly context: Context,
    issued: IssuedCertificate | undefined,
    stopping: AbortSignal,
  ) {
    this.#material = new TlsMaterial(context, issued);
    this.#guard = new Auth(context, stopping);
    this.#routes = new Routes(context);
    // Left alone, the server would itself answer a request that has an Expect header, ahead of the guard.
    for (const event of ["request", "checkContinue", "checkExpectation"] as const) {
      this.#http.on(event, (request, response) => void this.#handle(request, { response }));
    }
    this.#http.on("upgrade", (request, socket, head) => void this.#handle(request, { socket, head }));
    this.#http.on("clientError", (error, socket) => this.#unreadable(error, socket));
  }

  async accept(visitor: InboundConnection): Promise<void> {
    const peer = peerOf(visitor.socket);
    this.context.system.clock.after(LIMITS.handshakeSlotMs, await this.#handshakes.take(visitor.signal));
    const server = this.#tlsServer(await this.#material.current());
    visitor.signal.throwIfAborted();
    visitor.socket.setKeepAlive(true, LIMITS.probeAfterMs);
    this.#shakingHands.set(peer, visitor);
    onAbort(visitor.signal, () => this.#shakingHands.get(peer) === visitor && this.#shakingHands.delete(peer));
    server.emit("connection", visitor.socket);
  }

  /** A new server for new material also ends the resumption of sessions that the old CA verified. */
  #tlsServer(material: Material): Server {
    if (this.#tls && Bun.deepEquals(this.#tls.material, material)) return this.#tls.server;
    const { pair, clientCa } = material;
    if (!pair) throw new Error("there is no usable serving certificate");
    const server = createTlsServer({
      ...{ cert: pair.certificatePem, key: pair.keyPem, minVersion: "TLSv1.2", ALPNProtocols: ["http/1.1"] },
      // With no CA of our own, the runtime would verify against the public ones.
      ...{ ca: clientCa, requestCert: clientCa !== undefined, rejectUnauthorized: false },
      // As in Go, an intermediate CA in the file is an anchor without its root.
      allowPartialTrustChain: true,
    });
    server.on("secureConnection", (socket) => this.#secured(socket, clientCa));
    server.on("tlsClientError", (_, socket) => socket.destroy());
    this.#tls = { material, server };
    return server;
  }

  #secured(socket: TLSSocket, verifiedBy: string | undefined): void {
    const visitor = this.#shakingHands.get(peerOf(socket));
    socket.on("error", () => visitor?.drop());
    if (!visitor) return void socket.destroy();
    onAbort(visitor.signal, () => socket.destroy());
    const certificate = verifiedBy && socket.authorized ? socket.getPeerCertificate() : undefined;
    this.#connections.set(socket, { visitor, socket, certificate, verifiedBy, busy: false });
    this.#http.emit("connection", socket);
  }

  async #handle(request: IncomingMessage, outlet: Outlet): Promise<void> {
    const connection = this.#connections.get(request.socket);
    // No client of this API pipelines, and it would let one connection hold any number of requests.
    if (!connection || connection.busy) return connection?.visitor.drop();
    const { visitor, socket } = connection;
    connection.busy = true;
    // Two reviews of a caller and one of a token are the most that a verdict takes.
    visitor.expireIn(3 * LIMITS.reviewMs + LIMITS.requestMs);
    if ("response" in outlet) {
      outlet.response.once("finish", () => {
        connection.busy = false;
        // Not a reset: the kernel may still be sending the end of the reply to a slow reader.
        if (visitor.trusted) visitor.expireIn(LIMITS.keepAliveMs, () => socket.destroy());
      });
    }
    try {
      const call = await this.#admit(request, connection);
      visitor.trusted = true;
      visitor.expireIn(LIMITS.runtimeMs + LIMITS.requestMs);
      await this.#routes.serve(call, outlet);
    } catch (error) {
      if (!visitor.signal.aborted) this.#refuse(error, outlet, visitor);
    }
  }

  async #admit(request: IncomingMessage, { visitor, certificate, verifiedBy }: Connection): Promise<Call> {
    const { method = "", url = "", headers } = request;
    const stillTrusted = (await this.#material.current()).clientCa === verifiedBy;
    const user = await this.#guard.authenticate(stillTrusted ? certificate : undefined, headers.authorization);
    // The guard and the routes read the same parts, which are never decoded or normalised: no name needs that.
    const [, path = "", query] = /^\/([^?]*)(?:\?(.*))?$/.exec(url) ?? [];
    const parts = path.replace(/\/$/, "").split("/");
    const [name = ""] = parts;
    // A WebSocket starts with a GET, and permission to read must not be enough to run commands.
    await this.#guard.authorize(user, isSession(name) ? "POST" : method, name);
    if (headers["transfer-encoding"] || Number(headers["content-length"]))
      throw new HttpError(413, "no request takes a body");
    visitor.signal.throwIfAborted();
    return { method, parts, query: new URLSearchParams(query), headers, user: user.username, visitor };
  }

  /** The command of an exec is part of its URL, so an honest caller can pass the limit on headers. */
  #unreadable(error: Error, socket: Duplex): void {
    const connection = this.#connections.get(socket);
    if (!connection || socket.writableEnded) return;
    if (connection.busy || codeOf(error) !== "HPE_HEADER_OVERFLOW") return void connection.visitor.drop();
    const message = `the request's URL and headers are over ${LIMITS.headerBytes >> 10} KiB. Send a long command on stdin`;
    this.#refuse(new HttpError(431, message), { socket, head: Buffer.alloc(0) }, connection.visitor);
  }

  /** Every refusal ends its connection. */
  #refuse(error: unknown, outlet: Outlet, visitor: InboundConnection): void {
    const status = error instanceof HttpError ? error.status : 500;
    const cause = messageOf(error);
    this.context.log[status === 500 ? "warn" : "debug"]("a request to the node API failed", {
      status,
      cause,
      from: visitor.address,
    });
    const message = oneLine(cause);
    // A client that upgrades reads a refusal as a Status. Plain text with a colon passes for an empty one, in YAML.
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
      Connection: "close",
    };
    visitor.expireIn(LIMITS.requestMs);
    if ("socket" in outlet) {
      const lines = Object.entries(headers).map(([name, value]) => `${name}: ${value}\r\n`);
      const { socket } = outlet;
      socket.end(`HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\n${lines.join("")}\r\n${body}`, () => socket.destroy());
    } else if (outlet.response.headersSent) visitor.drop();
    else outlet.response.writeHead(status, headers).end(body);
  }
}
