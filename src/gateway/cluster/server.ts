/** The gateway's own port: what devices ask through the API server's proxy, and the health routes. */
import { createServer, type IncomingMessage, type ServerResponse, STATUS_CODES } from "node:http";
import type { Duplex } from "node:stream";
import type { InboundConnection } from "../../http/listener.ts";
import { HttpError } from "../../server/http-error.ts";
import { onAbort } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import { METRICS_TYPE } from "../../values/prometheus.ts";
import { type Action, HEADERS, KEEP_ALIVE_MS, REFUSALS, UPGRADE } from "../protocol.ts";
import { checkPath } from "./check.ts";
import type { Devices } from "./devices.ts";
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
  apiServers: Set<string>;
  /** Each gives the reason, if there is one. */
  whyUnhealthy(): string | undefined;
  whyNotReady(): string | undefined;
  metrics(): string;
}

interface Exchange {
  request: IncomingMessage;
  response: ServerResponse;
  connection: InboundConnection;
}

/** A device publishes a new key just before it uses it, and the gateway's watch may be this much later. */
const KEY_LAG_MS = 2000;
/** The first devices of a fleet wait in line for their ports to be stored. */
const ANSWER_MS = 120_000;
const JSON_TYPE = "application/json";

const header = (request: IncomingMessage, name: keyof typeof HEADERS): string =>
  String(request.headers[HEADERS[name]] ?? "");

function reply(response: ServerResponse, status: number, type: string, text: string): void {
  response.writeHead(status, { "Content-Type": type, "Content-Length": Buffer.byteLength(text) }).end(text);
}

function verdict(response: ServerResponse, failure: string | undefined): void {
  reply(response, failure ? 503 : 200, "text/plain; charset=utf-8", failure ?? "ok");
}

export class GatewayServer {
  readonly #http = createServer({ maxHeaderSize: LIMITS.headerBytes, keepAliveTimeout: 0 });
  readonly #connections = new WeakMap<Duplex, InboundConnection>();
  /** Connections on which a request is being answered. */
  readonly #busy = new WeakSet<InboundConnection>();
  readonly #proofs: Proofs;
  readonly #routes = new Map<string | undefined, (exchange: Exchange) => void | Promise<void>>([
    ["/healthz", ({ response }) => verdict(response, this.parts.whyUnhealthy())],
    ["/readyz", ({ response }) => verdict(response, this.parts.whyNotReady())],
    ["/metrics", ({ response }) => reply(response, 200, METRICS_TYPE, this.parts.metrics())],
    ["/v1/challenge", (exchange) => this.#challenge(exchange)],
    ["/v1/wait", (exchange) => this.#wait(exchange)],
    ["/v1/answer", (exchange) => this.#answer(exchange)],
    ["/v1/check", (exchange) => this.#check(exchange)],
  ]);

  constructor(private readonly parts: ServerParts) {
    this.#proofs = new Proofs(parts.clock);
    this.#http.on("request", (request, response) => void this.#handle(request, response));
    this.#http.on("upgrade", (request, socket) => this.#upgrade(request, socket));
    this.#http.on("clientError", (_, socket) => this.#connections.get(socket)?.drop());
  }

  accept(connection: InboundConnection): void {
    this.#connections.set(connection.socket, connection);
    this.#http.emit("connection", connection.socket);
    connection.socket.resume();
  }

  async #handle(request: IncomingMessage, response: ServerResponse): Promise<void> {
    const connection = this.#connections.get(request.socket);
    // Pipelining would let one connection hold any number of requests.
    if (!connection || this.#busy.has(connection)) return connection?.drop();
    this.#busy.add(connection);
    connection.expireIn(ANSWER_MS);
    response.once("finish", () => {
      this.#busy.delete(connection);
      connection.expireIn(LIMITS.keepAliveMs);
    });
    // A device sets its idea of the date by the API server's replies, which then adds its own.
    response.sendDate = false;
    try {
      const route = this.#routes.get(request.url?.split("?")[0]);
      if (!route) throw new HttpError(404, "the gateway has no such route");
      if (request.method !== "GET") throw new HttpError(405, "the gateway takes only GET");
      await route({ request, response, connection });
    } catch (error) {
      if (connection.signal.aborted || response.headersSent) return connection.drop();
      const code = error instanceof HttpError ? error.status : 500;
      const message = messageOf(error);
      this.parts.log[code === 500 ? "warn" : "debug"]("a request was refused", { code, cause: message });
      reply(response, code, JSON_TYPE, JSON.stringify({ kind: "Status", code, message }));
    }
  }

  #challenge({ response }: Exchange): void {
    const notReady = this.parts.whyNotReady();
    if (notReady) throw new HttpError(503, `the gateway is not ready: ${notReady}`);
    reply(response, 200, JSON_TYPE, JSON.stringify({ nonce: this.#proofs.nonce() }));
  }

  /** Resolves to the name that the request proves, and the key that it does so with. */
  async #prove(action: Action, { request, connection }: Exchange): Promise<{ node: string; key: string }> {
    const { index, clock, counts } = this.parts;
    const node = header(request, "node");
    const proof = { action, node, nonce: header(request, "nonce"), signature: header(request, "signature") };
    const endMs = clock.monotonicMs() + KEY_LAG_MS;
    let tried: string | undefined;
    do {
      const key = index.nodes?.get(node)?.key;
      if (key && key !== tried && this.#proofs.accept(proof, key)) {
        counts.proofs.accepted++;
        return { node, key };
      }
      tried = key;
    } while (await index.keyChanged.next(clock, endMs - clock.monotonicMs(), connection.signal));
    counts.proofs.refused++;
    throw new HttpError(REFUSALS.unproven, "the gateway cannot match the signature to a key on that Node");
  }

  async #wait(exchange: Exchange): Promise<void> {
    const { request, response, connection } = exchange;
    const { advertiseAddress: address, devices, apiServers, index, clock, log } = this.parts;
    const { node, key } = await this.#prove("wait", exchange);
    connection.trusted = true;
    const device = await devices.withPort(node, connection.signal);
    connection.signal.throwIfAborted();
    if (index.nodes?.get(node)?.key !== key) throw new HttpError(REFUSALS.unproven, "the Node's key has just changed");
    connection.clearDeadline();
    apiServers.add(connection.address);
    const send = (line: object): void => {
      // A line is tiny, so a stream that has filled its buffers is not being read.
      if (!response.writableEnded && !response.write(`${JSON.stringify(line)}\n`)) connection.drop();
    };
    response.writeHead(200, { "Content-Type": JSON_TYPE, Connection: "close" });
    send({ address, port: device.port });
    if (header(request, "keepAlive")) {
      const keepAlive = (): void => {
        cancel = clock.after(KEEP_ALIVE_MS, keepAlive);
        send({});
      };
      let cancel = clock.after(KEEP_ALIVE_MS, keepAlive);
      onAbort(connection.signal, () => cancel());
    }
    const stream = { send, end: (): void => void response.end(), signal: connection.signal };
    device.attach(stream, key, Boolean(header(request, "lost")));
    log.debug("a device is waiting", { node, port: device.port });
  }

  #answer({ request, response }: Exchange): void {
    this.parts.devices.find(header(request, "node"))?.answer(header(request, "ticket"));
    response.writeHead(204).end();
  }

  async #check(exchange: Exchange): Promise<void> {
    const { advertiseAddress: address, devices, clock } = this.parts;
    const device = devices.find((await this.#prove("check", exchange)).node);
    if (!device?.isWaiting) throw new HttpError(REFUSALS.unreachable, "this node holds no stream to the gateway");
    await checkPath(address, device, clock, exchange.connection.signal);
    reply(exchange.response, 200, JSON_TYPE, JSON.stringify({ address, port: device.port }));
  }

  /** A probe only shows that an upgrade gets through. */
  #upgrade(request: IncomingMessage, socket: Duplex): void {
    const connection = this.#connections.get(socket);
    if (!connection || this.#busy.has(connection)) return void socket.destroy();
    const ticket = header(request, "ticket");
    const device = request.url === "/v1/tunnel" ? this.parts.devices.find(header(request, "node")) : undefined;
    const isAwaited = device?.claim(ticket) ?? false;
    const status = isAwaited || request.url === "/v1/probe" ? 101 : REFUSALS.ticketUnknown;
    const headers = status === 101 ? `Connection: Upgrade\r\nUpgrade: ${UPGRADE}` : "Content-Length: 0";
    socket.write(`HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\n${headers}\r\n\r\n`);
    if (!device || !isAwaited) {
      connection.expireIn(LIMITS.requestMs);
      socket.end(() => socket.destroy());
      return;
    }
    connection.trusted = true;
    connection.clearDeadline();
    device.join(ticket, { connection, socket });
  }
}
