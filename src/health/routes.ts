import type { Context } from "hono";
import { type Exchange, FrontEnd, httpApp } from "../http/front-end.ts";
import { METRICS_TYPE } from "../values/prometheus.ts";
import type { HealthCheck, HealthSource } from "./status-report.ts";

const ANSWER_MS = 10_000;

/** Kubernetes's format: `ok`, or with `?verbose` and on failure a line for each check. */
function verdict(
  c: Context<{ Bindings: Exchange; Variables: object }>,
  route: string,
  checks: HealthCheck[],
): Response {
  const excluded = c.env.query.getAll("exclude");
  const passed = checks.every(({ name, failure }) => !failure || excluded.includes(name));
  if (passed && !c.env.query.has("verbose")) return c.text("ok");
  const lines = checks.map(({ name, failure }) => {
    if (excluded.includes(name)) return `[+]${name} excluded: ok\n`;
    return failure ? `[-]${name} failed: reason withheld\n` : `[+]${name} ok\n`;
  });
  return c.text(`${lines.join("")}${route} check ${passed ? "passed" : "failed"}\n`, passed ? 200 : 500);
}

/** The read-only routes. */
export function healthFrontEnd(source: HealthSource, servesStats = false): FrontEnd {
  const app = httpApp();
  app.use(async (c, next) => {
    c.header("X-Content-Type-Options", "nosniff");
    c.header("Cache-Control", "no-store");
    if (c.env.method === "GET" || c.env.method === "HEAD") return next();
    return c.text("only GET and HEAD are allowed\n", 405, { Allow: "GET, HEAD" });
  });
  const groups = { healthz: (): HealthCheck[] => source.liveness(), readyz: (): HealthCheck[] => source.readiness() };
  for (const [route, checks] of Object.entries(groups)) {
    app.get(`/${route}`, (c) => verdict(c, route, checks()));
    app.get(`/${route}/:name`, (c) => {
      const check = checks().find(({ name }) => name === c.req.param("name"));
      if (!check) return c.notFound();
      return check.failure ? c.text(`internal server error: ${check.failure}\n`, 500) : c.text("ok");
    });
  }
  app.get("/status", (c) => c.json(source.report()));
  app.get("/events", (c) => c.json(source.history()));
  app.get("/pods", (c) => c.body(JSON.stringify(source.podList()), 200, { "Content-Type": "application/json" }));
  app.get("/metrics", (c) => c.body(source.metrics(), 200, { "Content-Type": METRICS_TYPE }));
  for (const name of servesStats ? (["summary", "cadvisor", "probes", "resource"] as const) : []) {
    app.get(name === "summary" ? "/stats/summary" : `/metrics/${name}`, async (c) => {
      const page = await source.stats?.(name, c.env);
      return page ? c.body(page[1], 200, { "Content-Type": page[0] }) : c.notFound();
    });
  }
  return new FrontEnd({ app, answerMs: ANSWER_MS });
}
