/** The TLS-terminating half of a relay: a load balancer that can misbehave. */
import type { IncomingHttpHeaders } from "node:http";
import { createSecureServer, type Http2ServerRequest, type Http2ServerResponse, type Http2Session } from "node:http2";
import { createServer } from "node:https";
import type { Server } from "node:net";
import type { TLSSocket } from "node:tls";
import { type Cluster, hostPort } from "./cluster.ts";
import type { KeyPair } from "./pki.ts";
import { listen } from "./ports.ts";

export interface SeenRequest {
  method: string;
  /** With the query, and without the path prefix. */
  path: string;
  headers: IncomingHttpHeaders;
  body: string;
  /** Counts from 1, in the order of each connection's first request. */
  connection: number;
  /** By `performance.now()`. */
  time: number;
}

/** An answer in the API server's place, "hang" for none, or undefined to pass the request on. The default body is a Status. */
export type Verdict = { status: number; headers?: Record<string, string>; body?: string } | "hang" | undefined;

type Target = Pick<Cluster, "local" | "ca" | "serving">;

const HOP_BY_HOP = /^(:.*|connection|keep-alive|transfer-encoding|content-length|host|te|upgrade)$/;

export class Balancer {
  port = 0;
  readonly requests: SeenRequest[] = [];
  /** Decides on each request, for example `() => ({ status: 429, headers: { "retry-after": "2" } })`. */
  intercept?: (request: SeenRequest) => Verdict | Promise<Verdict>;

  readonly #server: Server;
  readonly #sessions = new Set<Http2Session>();
  readonly #connections = new Map<number | undefined, number>();
  readonly #identities = new Map<string, Promise<KeyPair>>();
  #wedgedUpTo = 0;

  private constructor(
    private readonly target: Target,
    protocol: "http1" | "http2",
    private readonly pathPrefix: string,
  ) {
    const tls = { ...target.serving, ca: target.ca.cert, requestCert: true, rejectUnauthorized: false };
    // The two servers' requests and responses are alike in all that is used here.
    const handle = (request: unknown, response: unknown): void =>
      void this.#handle(request as Http2ServerRequest, response as Http2ServerResponse);
    this.#server =
      protocol === "http2"
        ? createSecureServer(tls, handle)
        : createServer({ ...tls, ALPNProtocols: ["http/1.1"], keepAliveTimeout: 0, requestTimeout: 0 }, handle);
    this.#server.on("session", (session: Http2Session) => {
      this.#sessions.add(session);
      session.on("error", () => {}).on("close", () => this.#sessions.delete(session));
    });
  }

  static async start(target: Target, protocol: "http1" | "http2", pathPrefix = ""): Promise<Balancer> {
    const balancer = new Balancer(target, protocol, pathPrefix);
    balancer.port = await listen(balancer.#server);
    return balancer;
  }

  /** Connections used so far still answer PING, but no request or watch. New ones work. */
  wedge(): void {
    this.#wedgedUpTo = this.#connections.size;
  }

  /** Sends GOAWAY on each HTTP/2 connection. Streams in flight go on. */
  goaway(): void {
    for (const session of this.#sessions) session.goaway();
  }

  stop(): void {
    this.#server.close();
    for (const session of this.#sessions) session.destroy();
  }

  async #handle(request: Http2ServerRequest, response: Http2ServerResponse): Promise<void> {
    const gone = new AbortController();
    response.on("close", () => gone.abort());
    try {
      const socket = request.socket as TLSSocket;
      const connection = this.#connections.get(socket.remotePort) ?? this.#connections.size + 1;
      this.#connections.set(socket.remotePort, connection);
      const identity = await this.#identity(socket);
      const body = Buffer.concat(await Array.fromAsync(request));
      const { method, headers, url } = request;
      const path = url.slice(this.pathPrefix.length);
      const seen = { method, path, headers, body: body.toString(), connection, time: performance.now() };
      this.requests.push(seen);

      const wedged = (): boolean => connection <= this.#wedgedUpTo;
      const verdict: Verdict = url.startsWith(`${this.pathPrefix}/`) ? await this.intercept?.(seen) : { status: 404 };
      if (verdict === "hang" || wedged()) return;
      if (verdict) {
        const status = {
          kind: "Status",
          apiVersion: "v1",
          status: "Failure",
          message: "from the relay",
          code: verdict.status,
        };
        response.writeHead(verdict.status, { "content-type": "application/json", ...verdict.headers });
        response.end(verdict.body ?? JSON.stringify(status));
        return;
      }

      const reply = await fetch(`https://${hostPort(this.target.local.host, this.target.local.port)}${path}`, {
        method,
        headers: { "accept-encoding": "identity", ...endToEnd(Object.entries(headers)) },
        body: body.length > 0 ? body : undefined,
        tls: { ca: this.target.ca.cert, ...identity },
        decompress: false,
        signal: gone.signal,
      });
      response.writeHead(reply.status, endToEnd([...reply.headers]));
      // A watch's headers must not wait for its first event.
      (response as { flushHeaders?: () => void }).flushHeaders?.();
      for await (const chunk of reply.body ?? []) if (!wedged()) response.write(chunk);
      if (!wedged()) response.end();
    } catch {
      if (gone.signal.aborted) return;
      if (response.headersSent) response.destroy(new Error("the API server went away"));
      else response.writeHead(502).end();
    }
  }

  /** The client's key is not ours to use, so the API server is shown a twin of its certificate. */
  #identity(socket: TLSSocket): Promise<KeyPair> | undefined {
    if (!socket.authorized) return undefined;
    const { subject, fingerprint256, valid_from, valid_to } = socket.getPeerCertificate();
    const name = [...[subject.O ?? []].flat().map((group) => `O=${group}`), `CN=${subject.CN}`].join(", ");
    const twin =
      this.#identities.get(fingerprint256) ??
      this.target.ca.issue(name, { notBefore: new Date(valid_from), notAfter: new Date(valid_to) });
    this.#identities.set(fingerprint256, twin);
    return twin;
  }
}

function endToEnd(headers: [string, unknown][]): Record<string, string> {
  return Object.fromEntries(
    headers.filter(([name]) => !HOP_BY_HOP.test(name)).map(([name, value]) => [name, String(value)]),
  );
}
