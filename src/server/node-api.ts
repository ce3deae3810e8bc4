/** The node API, on its port and on any other stream. Its TLS and HTTP code is loaded at the first connection. */
import type { Duplex } from "node:stream";
import { InboundConnection, listen } from "../http/listener.ts";
import { problem } from "../problems/problem.ts";
import { onAbort, sleep, Topic } from "../system/async.ts";
import { messageOf, reasonOf } from "../system/errors.ts";
import type { NodeContext } from "./context.ts";
import { LIMITS } from "./limits.ts";
import type { HttpsServer } from "./server.ts";
import type { ServingCertificate } from "./tls/serving-certificate.ts";

const RETRY_MS = 5000;

export class NodeApi {
  /** Published when `port` changes. */
  readonly changed = new Topic();
  /** Set once it is open. */
  port: number | undefined;
  #issued: ServingCertificate | undefined;
  #server: Promise<HttpsServer> | undefined;

  constructor(
    private readonly context: NodeContext,
    private readonly signal: AbortSignal,
  ) {}

  /** Nothing that is wrong here stops the agent: the Node and its pods matter more than debugging them. */
  async start(): Promise<void> {
    const { settings, loops, system } = this.context;
    if (!settings.enableServer) return;
    if (settings.serverTLSBootstrap) {
      const issued = new (await import("./tls/serving-certificate.ts")).ServingCertificate(this.context);
      this.#issued = issued;
      loops.start("serving-certificate", (signal) => issued.run(signal));
    }
    // A mistake in a file is reported now, and not on the day that somebody needs the port.
    if (settings.tlsCertFile || settings["authentication.x509.clientCAFile"]) {
      await new (await import("./tls/files.ts")).TlsFiles(this.context).read();
    }
    if (settings.nodeApi === "gateway-only" || (await this.#open())) return;
    loops.start("node-api", async (signal) => {
      do await sleep(system.clock, RETRY_MS, signal);
      while (!(await this.#open()));
    });
  }

  /** Serves a stream that did not come through the port. TLS and authorization are the same. `from` is for the log. */
  serve(stream: Duplex, from: string, onAuthorized?: () => void): void {
    const connection = new InboundConnection(stream, from, this.context.system.clock);
    connection.onTrusted = onAuthorized;
    onAbort(
      connection.signal,
      onAbort(this.signal, () => connection.drop()),
    );
    connection.expireIn(LIMITS.requestMs);
    void this.#serve(connection);
  }

  async #open(): Promise<boolean> {
    const { settings, system, problems } = this.context;
    const { address, port } = settings;
    const limits = { maxConnections: LIMITS.connections, firstDeadlineMs: LIMITS.requestMs };
    try {
      await listen({ host: address, port, ...limits }, system.clock, (it) => void this.#serve(it), this.signal);
    } catch (error) {
      const message = `cannot listen on ${address} port ${port}: ${reasonOf(error)}`;
      problems.report("node api", problem("node-api-unavailable", message));
      return false;
    }
    problems.report("node api", undefined);
    this.port = port;
    this.changed.publish();
    return true;
  }

  async #serve(connection: InboundConnection): Promise<void> {
    this.#server ??= import("./server.ts").then((it) => new it.HttpsServer(this.context, this.#issued, this.signal));
    try {
      await (await this.#server).accept(connection);
    } catch (error) {
      if (!connection.signal.aborted) this.context.log.debug("cannot serve a connection", { cause: messageOf(error) });
      connection.drop();
    }
  }
}
