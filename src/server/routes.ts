import type { Handler, Hono, MiddlewareHandler } from "hono";
import { TAKEN_OVER } from "../http/front-end.ts";
import { HttpError } from "../http/http-error.ts";
import { METRICS_TYPE } from "../values/prometheus.ts";
import type { Call, CallEnv, Target } from "./call.ts";
import { type Context, type NodeContext, runsPods } from "./context.ts";
import { LIMITS } from "./limits.ts";
import { serveLogs } from "./logs/route.ts";
import type { Pages } from "./monitoring/monitoring.ts";
import { isSession, type SessionKind, serveSession } from "./sessions.ts";

const GZIP_FROM_BYTES = 512;
/** A weight of 0 refuses it. */
const ACCEPTS_GZIP = /\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))/i;

function reply({ headers }: Pick<Call, "headers">, type: string, text: string): Response {
  const gzip = text.length >= GZIP_FROM_BYTES && ACCEPTS_GZIP.test(headers["accept-encoding"] ?? "");
  if (!gzip) return new Response(text, { headers: { "Content-Type": type } });
  return new Response(Bun.gzipSync(text), { headers: { "Content-Type": type, "Content-Encoding": "gzip" } });
}

/** Refuses what the settings turn off, and a method or an upgrade that the path does not take. */
function onlyWhatIsServed({ settings }: NodeContext): MiddlewareHandler<CallEnv> {
  return (c, next) => {
    const { method, resource, sink } = c.var.call;
    const isLogs = resource === "containerLogs";
    if (!settings.enableDebuggingHandlers && (isLogs || isSession(resource) || resource === "runningpods")) {
      throw new HttpError(405, "Debug endpoints are disabled on this node (enableDebuggingHandlers).");
    }
    if (settings.logsOnly && !isLogs) throw new HttpError(405, "This node serves only logs (logsOnly).");
    if (method !== "GET" && !(method === "POST" && isSession(resource))) {
      throw new HttpError(405, `${method} is not allowed here`);
    }
    if ("socket" in sink && !isSession(resource)) {
      throw new HttpError(400, "only exec, attach and portForward can be upgraded");
    }
    return next();
  };
}

/** The part of the kubelet's API that limpet serves, and limpet's own routes. A refusal is thrown as an `HttpError`. */
export function addNodeRoutes(app: Hono<CallEnv>, context: NodeContext): void {
  const { health, loops } = context;
  const healthz: Handler<CallEnv> = ({ env }) => {
    if (loops.whyStuck()) throw new HttpError(500, "healthz check failed");
    return reply(env, "text/plain; charset=utf-8", "ok");
  };
  const readyz: Handler<CallEnv> = ({ env }) => {
    const failure = health.readiness().find((check) => check.failure)?.failure;
    if (failure) throw new HttpError(503, `readyz check failed: ${failure}`);
    return reply(env, "text/plain; charset=utf-8", "ok");
  };
  app
    .use(onlyWhatIsServed(context))
    .get("/healthz", healthz)
    .get("/healthz/syncloop", healthz)
    .get("/readyz", readyz)
    .get("/status", ({ env }) => reply(env, "application/json", JSON.stringify(health.report())))
    .get("/events", ({ env }) => reply(env, "application/json", JSON.stringify(health.history())))
    .notFound(() => {
      const served = "This node has no runtime, and serves /status, /events, /healthz, /readyz and /metrics";
      throw new HttpError(404, runsPods(context) ? "404 page not found" : `404 page not found. ${served}`);
    });
  if (runsPods(context)) addPodRoutes(app, context);
  else app.get("/metrics", ({ env }) => reply(env, METRICS_TYPE, health.metrics()));
}

/** A stream is written straight to the call's sink, and its route returns when it has ended. */
function addPodRoutes(app: Hono<CallEnv>, context: Context): void {
  let streams = 0;
  const stream =
    (serve: (call: Call, target: Target) => Promise<void>): Handler<CallEnv> =>
    async (c) => {
      if (streams >= LIMITS.streams) {
        throw new HttpError(429, `this node already serves ${LIMITS.streams} streams. Close one, and try again`);
      }
      streams++;
      await serve(c.var.call, c.req.param()).finally(() => streams--);
      return TAKEN_OVER;
    };
  const session = (kind: SessionKind): Handler<CallEnv> =>
    stream((call, target) => serveSession(context, kind, call, target));
  let pages: Promise<Pages> | undefined;
  const page =
    (name: keyof Pages): Handler<CallEnv> =>
    async ({ var: { call } }) => {
      pages ??= import("./monitoring/monitoring.ts").then(({ monitoringPages }) => monitoringPages(context));
      return reply(call, ...(await (await pages)[name](call)));
    };
  const logs = stream((call, target) => serveLogs(context, call, target));

  app
    .get("/pods", ({ env }) => reply(env, "application/json", JSON.stringify(context.pods.podList())))
    .on("GET", ["/runningpods", "/runningpods/"], ({ env }) =>
      reply(env, "application/json", JSON.stringify(context.pods.runningPodList())),
    )
    .get("/configz", page("configz"))
    .get("/stats/summary", page("summary"))
    .get("/metrics", page("metrics"))
    .get("/metrics/cadvisor", page("cadvisor"))
    .get("/metrics/probes", page("probes"))
    .get("/metrics/resource", page("resource"))
    .get("/metrics/slis", page("slis"))
    .get("/containerLogs/:namespace/:pod/:container", logs)
    .all("/exec/:namespace/:pod/:container", session("exec"))
    .all("/exec/:namespace/:pod/:uid/:container", session("exec"))
    .all("/attach/:namespace/:pod/:container", session("attach"))
    .all("/attach/:namespace/:pod/:uid/:container", session("attach"))
    .all("/portForward/:namespace/:pod/:uid?", session("portForward"));
}
