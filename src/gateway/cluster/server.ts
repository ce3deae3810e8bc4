/** The gateway's own port: what devices ask through the API server's proxy, and the health routes. */
import { type Exchange, FrontEnd, httpApp, statusResponse, TAKEN_OVER } from "../../http/front-end.ts";
import { HttpError } from "../../http/http-error.ts";
import type { InboundConnection } from "../../http/listener.ts";
import { onAbort } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import { METRICS_TYPE } from "../../values/prometheus.ts";
import { type Action, HEADERS, KEEP_ALIVE_MS, REFUSALS, UPGRADE } from "../protocol.ts";
import type { ApiServers } from "./api-servers.ts";
import { checkPath } from "./check.ts";
import type { Devices } from "./devices.ts";
import { INSTANCE, INSTANCE_HEADER, refuseForeign } from "./instance.ts";
import { LIMITS } from "./limits.ts";
import type { Counts } from "./metrics.ts";
import type { NodeIndex } from "./nodes.ts";
import { Proofs } from "./proof.ts";

export interface ServerParts {
  advertiseAddress: string;
  clock: Clock;
  log: Log;
  counts: Counts;
  index: NodeIndex;
  devices: Devices;
  apiServers: ApiServers;
  isStandby(): boolean;
  /** Each gives the reason, if there is one. */
  whyUnhealthy(): string | undefined;
  whyNotReady(): string | undefined;
  metrics(): string;
}

/** A device publishes a new key just before it uses it, and the gateway's watch may be this much later. */
const KEY_LAG_MS = 2000;
/** The first devices of a fleet wait in line for their ports to be stored. */
const ANSWER_MS = 120_000;
const JSON_TYPE = "application/json";

const SWITCH = `HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: ${UPGRADE}\r\n\r\n`;

const header = ({ headers }: Exchange, name: keyof typeof HEADERS): string => String(headers[HEADERS[name]] ?? "");

function verdict(failure: string | undefined): Response {
  const headers = { "Content-Type": "text/plain; charset=utf-8", [INSTANCE_HEADER]: INSTANCE };
  return new Response(failure ?? "ok", { status: failure ? 503 : 200, headers });
}

export class GatewayServer {
  readonly #proofs: Proofs;
  readonly #frontEnd: FrontEnd;

  constructor(private readonly parts: ServerParts) {
    this.#proofs = new Proofs(parts.clock);
    const app = httpApp()
      .use(({ env }, next) => {
        if (env.method !== "GET") throw new HttpError(405, "the gateway takes only GET");
        refuseForeign(header(env, "nonce") || header(env, "ticket"));
        return next();
      })
      .get("/healthz", () => verdict(parts.whyUnhealthy()))
      .get("/readyz", () => verdict(parts.whyNotReady()))
      .get("/metrics", (c) => c.body(parts.metrics(), 200, { "Content-Type": METRICS_TYPE }))
      .get("/v1/challenge", () => this.#challenge())
      .get("/v1/wait", ({ env }) => this.#wait(env))
      .get("/v1/answer", ({ env }) => this.#answer(env))
      .get("/v1/check", ({ env }) => this.#check(env))
      .get("/v1/tunnel", ({ env }) => this.#tunnel(env))
      .get("/v1/probe", ({ env }) => this.#probe(env))
      .notFound(() => statusResponse(404, "the gateway has no such route"))
      .onError((error, { env }) => {
        const code = error instanceof HttpError ? error.status : 500;
        const level = code === 500 && !env.connection.signal.aborted ? "warn" : "debug";
        parts.log[level]("a request was refused", { code, cause: messageOf(error) });
        return statusResponse(code, messageOf(error));
      });
    this.#frontEnd = new FrontEnd({ app, answerMs: ANSWER_MS, keepAliveMs: LIMITS.keepAliveMs });
  }

  accept(connection: InboundConnection): void {
    this.#frontEnd.accept(connection);
  }

  #challenge(): Response {
    const notReady = this.parts.whyNotReady();
    if (!notReady) return Response.json({ nonce: this.#proofs.nonce() });
    return statusResponse(this.parts.isStandby() ? REFUSALS.misdirected : 503, `the gateway is not ready: ${notReady}`);
  }

  /** Resolves to the name that the request proves, and the key that it does so with. */
  async #prove(action: Action, exchange: Exchange): Promise<{ node: string; key: string }> {
    const { index, clock, counts } = this.parts;
    const node = header(exchange, "node");
    const proof = { action, node, nonce: header(exchange, "nonce"), signature: header(exchange, "signature") };
    const endMs = clock.monotonicMs() + KEY_LAG_MS;
    let tried: string | undefined;
    do {
      const key = index.nodes?.get(node)?.key;
      if (key && key !== tried && this.#proofs.accept(proof, key)) {
        counts.proofs.accepted++;
        return { node, key };
      }
      tried = key;
    } while (await index.keyChanged.next(clock, endMs - clock.monotonicMs(), exchange.connection.signal));
    counts.proofs.refused++;
    throw new HttpError(REFUSALS.unproven, "the gateway cannot match the signature to a key on that Node");
  }

  async #wait(exchange: Exchange): Promise<Response> {
    const { sink, connection } = exchange;
    if ("socket" in sink) throw new HttpError(400, "a stream cannot be upgraded");
    const { response } = sink;
    const { advertiseAddress: address, devices, apiServers, index, clock, log } = this.parts;
    const { node, key } = await this.#prove("wait", exchange);
    connection.trusted = true;
    const device = await devices.withPort(node, connection.signal);
    connection.signal.throwIfAborted();
    if (index.nodes?.get(node)?.key !== key) throw new HttpError(REFUSALS.unproven, "the Node's key has just changed");
    connection.clearDeadline();
    apiServers.noteStream(node, connection.address);
    const send = (line: object): void => {
      // A line is tiny, so a stream that has filled its buffers is not being read.
      if (!response.writableEnded && !response.write(`${JSON.stringify(line)}\n`)) connection.drop();
    };
    response.writeHead(200, { "Content-Type": JSON_TYPE, Connection: "close" });
    send({ address, port: device.port });
    if (header(exchange, "keepAlive")) {
      const keepAlive = (): void => {
        cancel = clock.after(KEEP_ALIVE_MS, keepAlive);
        send({});
      };
      let cancel = clock.after(KEEP_ALIVE_MS, keepAlive);
      onAbort(connection.signal, () => cancel());
    }
    const stream = { send, end: (): void => void response.end(), signal: connection.signal };
    device.attach(stream, key, Boolean(header(exchange, "lost")));
    log.debug("a device is waiting", { node, port: device.port });
    return TAKEN_OVER;
  }

  #answer(exchange: Exchange): Response {
    this.parts.devices.find(header(exchange, "node"))?.answer(header(exchange, "ticket"));
    return new Response(null, { status: 204 });
  }

  async #check(exchange: Exchange): Promise<Response> {
    const { advertiseAddress: address, devices, clock } = this.parts;
    const device = devices.find((await this.#prove("check", exchange)).node);
    if (!device?.isWaiting) throw new HttpError(REFUSALS.unreachable, "this node holds no stream to the gateway");
    await checkPath(address, device, clock, exchange.connection.signal);
    return Response.json({ address, port: device.port });
  }

  #tunnel(exchange: Exchange): Response {
    const { sink, connection } = exchange;
    const ticket = header(exchange, "ticket");
    const device = this.parts.devices.find(header(exchange, "node"));
    if ("response" in sink || !device?.claim(ticket))
      throw new HttpError(REFUSALS.ticketUnknown, "no caller waits for that ticket");
    sink.socket.write(SWITCH);
    connection.trusted = true;
    connection.clearDeadline();
    device.join(ticket, { connection, socket: sink.socket });
    return TAKEN_OVER;
  }

  /** Only shows that an upgrade gets through. */
  #probe({ sink, connection }: Exchange): Response {
    if ("response" in sink) throw new HttpError(400, "a probe must be an upgrade");
    connection.expireIn(LIMITS.requestMs);
    sink.socket.end(SWITCH, () => sink.socket.destroy());
    return TAKEN_OVER;
  }
}
