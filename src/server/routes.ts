import type { ServerResponse } from "node:http";
import { METRICS_TYPE } from "../values/prometheus.ts";
import type { Call, Outlet } from "./call.ts";
import type { Context } from "./context.ts";
import { HttpError } from "./http-error.ts";
import { LIMITS } from "./limits.ts";
import { serveLogs } from "./logs/route.ts";
import { resourceMetrics } from "./resource-metrics.ts";
import { isSession, serveSession } from "./sessions.ts";

const GZIP_FROM_BYTES = 512;

function send({ headers }: Call, response: ServerResponse, type: string, text: string): void {
  const gzip = text.length >= GZIP_FROM_BYTES && /\bgzip\b(?!;)/.test(headers["accept-encoding"] ?? "");
  const body = gzip ? Bun.gzipSync(text) : Buffer.from(text);
  if (gzip) response.setHeader("Content-Encoding", "gzip");
  response.writeHead(200, { "Content-Type": type, "Content-Length": body.length }).end(body);
}

/** The part of the kubelet's API that limpet serves. */
export class Routes {
  #streams = 0;

  constructor(private readonly context: Context) {}

  /** Resolves once the answer is complete. Throws a `HttpError`. */
  async serve(call: Call, outlet: Outlet): Promise<void> {
    const { context } = this;
    const { enableDebuggingHandlers, logsOnly } = context.settings;
    const [name = ""] = call.parts;
    if (!enableDebuggingHandlers && (name === "containerLogs" || isSession(name))) {
      throw new HttpError(405, "Debug endpoints are disabled on this node (enableDebuggingHandlers).");
    }
    if (logsOnly && name !== "containerLogs") throw new HttpError(405, "This node serves only logs (logsOnly).");
    if (call.method !== "GET" && !(call.method === "POST" && isSession(name))) {
      throw new HttpError(405, `${call.method} is not allowed here`);
    }
    if ("socket" in outlet) {
      if (isSession(name)) return this.#asStream(() => serveSession(context, name, call, outlet));
      throw new HttpError(400, "only exec, attach and portForward can be upgraded");
    }
    const { response } = outlet;
    if (isSession(name)) throw new HttpError(400, "Upgrade request required");
    if (name === "containerLogs") return this.#asStream(() => serveLogs(context, call, response));
    switch (call.parts.join("/")) {
      case "pods":
        return send(call, response, "application/json", JSON.stringify(context.pods.podList()));
      case "metrics/resource":
        return send(call, response, METRICS_TYPE, await resourceMetrics(context, call.visitor.signal));
      case "healthz":
      case "healthz/syncloop":
        if (context.loops.health().some(({ failure }) => failure)) throw new HttpError(500, "healthz check failed");
        return send(call, response, "text/plain; charset=utf-8", "ok");
      default:
        throw new HttpError(404, "404 page not found");
    }
  }

  async #asStream(work: () => Promise<void>): Promise<void> {
    if (this.#streams >= LIMITS.streams) {
      throw new HttpError(429, `this node already serves ${LIMITS.streams} streams. Close one, and try again`);
    }
    this.#streams++;
    try {
      await work();
    } finally {
      this.#streams--;
    }
  }
}
