/** HTTPS on any duplex stream: the handshake, then for each request authentication, authorization and a route. */
import type { MiddlewareHandler } from "hono";
import { type Exchange, FrontEnd, httpApp, statusResponse } from "../http/front-end.ts";
import { HttpError } from "../http/http-error.ts";
import type { InboundConnection } from "../http/listener.ts";
import { messageOf, oneLine } from "../system/errors.ts";
import { Auth } from "./auth.ts";
import type { CallEnv } from "./call.ts";
import type { NodeContext } from "./context.ts";
import { LIMITS } from "./limits.ts";
import { addNodeRoutes } from "./routes.ts";
import { isSession } from "./sessions.ts";
import { Handshaker, type Secured } from "./tls/handshake.ts";
import type { ServingCertificate } from "./tls/serving-certificate.ts";

export class HttpsServer {
  readonly #handshaker: Handshaker;
  readonly #auth: Auth;
  readonly #frontEnd: FrontEnd;
  readonly #handshakes = new WeakMap<InboundConnection, Secured>();

  constructor(
    private readonly context: NodeContext,
    issued: ServingCertificate | undefined,
    stopping: AbortSignal,
  ) {
    this.#handshaker = new Handshaker(context, issued);
    this.#auth = new Auth(context, stopping);
    const app = httpApp<CallEnv["Variables"]>().use(this.#admit);
    addNodeRoutes(app, context);
    app.onError((error, { env }) => this.#refusal(error, env));
    // Admitting a caller takes at most three reviews: one of its token, and two of its permissions.
    const answerMs = 3 * LIMITS.reviewMs + LIMITS.requestMs;
    this.#frontEnd = new FrontEnd({ app, answerMs, keepAliveMs: LIMITS.keepAliveMs });
  }

  async accept(connection: InboundConnection): Promise<void> {
    const secured = await this.#handshaker.secure(connection);
    this.#handshakes.set(connection, secured);
    this.#frontEnd.accept(connection, secured.socket);
  }

  readonly #admit: MiddlewareHandler<CallEnv> = async (c, next) => {
    const { method, path, headers, connection } = c.env;
    const user = await this.#auth.authenticate(
      await this.#handshakes.get(connection)?.certificate(),
      headers.authorization,
    );
    const [, resource = ""] = path.split("/");
    // A WebSocket starts with a GET, and permission to read must not be enough to run commands.
    await this.#auth.authorize(user, isSession(resource) ? "POST" : method, resource);
    if (headers["transfer-encoding"] || Number(headers["content-length"]))
      throw new HttpError(413, "no request takes a body");
    connection.signal.throwIfAborted();
    if (!connection.trusted) connection.onTrusted?.();
    connection.trusted = true;
    connection.expireIn(LIMITS.runtimeMs + LIMITS.requestMs);
    c.set("call", { ...c.env, resource, user: user.username });
    await next();
  };

  /** A refusal ends its connection, unless an authorized caller only asked for the wrong thing, as scrapers do again and again. */
  #refusal(error: Error, { connection, sink }: Exchange): Response {
    const status = error instanceof HttpError ? error.status : 500;
    const cause = messageOf(error);
    const level = status === 500 && !connection.signal.aborted ? "warn" : "debug";
    this.context.log[level]("a request to the node API failed", { status, cause, from: connection.address });
    // A client that upgrades parses a refusal as a Status, and would show plain text with a colon as an empty error.
    if ("socket" in sink) return statusResponse(status, oneLine(cause));
    const headers = {
      "Content-Type": "text/plain; charset=utf-8",
      "X-Content-Type-Options": "nosniff",
      Connection: connection.trusted && [400, 404, 405].includes(status) ? "keep-alive" : "close",
    };
    return new Response(`${oneLine(cause)}\n`, { status, headers });
  }
}
