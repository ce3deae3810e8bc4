/**
 * The health ports, which answer one plain request on each connection. They read it themselves: `Bun.serve` cannot
 * limit its connections, and `node:http` would add 1.1 MiB of RSS (0.2 MiB of it private) to every idle device.
 */
import { ConfigError } from "../config/config-error.ts";
import type { Settings } from "../config/settings.ts";
import { type InboundConnection, listen } from "../http/listener.ts";
import type { Clock } from "../system/clock.ts";
import { reasonOf } from "../system/errors.ts";
import { healthRoutes } from "./routes.ts";
import type { HealthSource } from "./status-report.ts";

type Routes = (request: Request) => Response | Promise<Response>;

export const HEALTH_LIMITS = { maxConnections: 256, firstDeadlineMs: 10_000 };
const MAX_HEAD_BYTES = 16 << 10;
/** A body is never used. This much is read all the same, since closing with unread input could lose the answer. */
const MAX_REQUEST_BYTES = 256 << 10;

const REASONS: Record<number, string> = {
  200: "OK",
  400: "Bad Request",
  404: "Not Found",
  405: "Method Not Allowed",
  431: "Request Header Fields Too Large",
  500: "Internal Server Error",
};

async function answer(head: string, routes: Routes): Promise<Buffer> {
  const [, method, target] = /^([A-Z]{1,20}) (?:http:\/\/[^/\s]+)?(\/[!-~]*) HTTP\/1\.[01]\r?\n/.exec(head) ?? [];
  let response: Response;
  if (head.length > MAX_HEAD_BYTES) response = new Response("the request's headers are over 16 KiB\n", { status: 431 });
  else if (!method) response = new Response("this is not an HTTP/1 request\n", { status: 400 });
  // `Request` rejects some methods, such as TRACE. The routes answer every other method with 405, so POST stands for
  // all.
  else
    response = await routes(
      new Request(`http://device${target}`, { method: /^(GET|HEAD)$/.test(method) ? "GET" : "POST" }),
    );
  const headers = new Headers({ "content-type": "text/plain; charset=utf-8", ...Object.fromEntries(response.headers) });
  const body = Buffer.from(await response.arrayBuffer());
  headers.set("content-length", String(body.length));
  headers.set("connection", "close");
  const lines = [...headers].map(([name, value]) => `${name}: ${value}\r\n`).join("");
  const start = Buffer.from(`HTTP/1.1 ${response.status} ${REASONS[response.status] ?? ""}\r\n${lines}\r\n`);
  return method === "HEAD" ? start : Buffer.concat([start, body]);
}

function serveOnce(connection: InboundConnection, routes: Routes): void {
  const { socket } = connection;
  let head: string | undefined = "";
  let receivedBytes = 0;
  socket.on("data", (chunk: Buffer) => {
    receivedBytes += chunk.length;
    if (head === undefined) return receivedBytes > MAX_REQUEST_BYTES ? connection.drop() : undefined;
    head += chunk.toString("latin1", 0, MAX_HEAD_BYTES + 1);
    const end = head.search(/\n\r?\n/);
    if (end < 0 && head.length <= MAX_HEAD_BYTES) return;
    answer(end < 0 ? head : head.slice(0, end + 1), routes).then(
      (bytes) => socket.end(bytes),
      () => connection.drop(),
    );
    head = undefined;
  });
  socket.on("end", () => head !== undefined && connection.drop());
  socket.resume();
}

/** Opens the healthz port and the read-only port, those that are set, until the signal aborts. */
export async function serveHealth(
  settings: Settings,
  source: HealthSource,
  clock: Clock,
  signal: AbortSignal,
): Promise<void> {
  const { fetch } = healthRoutes(source);
  const listeners = [
    ["--healthz-port", settings.healthzBindAddress, settings.healthzPort],
    ["--read-only-port", settings.address, settings.readOnlyPort],
  ] as const;
  for (const [flag, host, port] of listeners) {
    if (port === 0) continue;
    try {
      await listen({ host, port, ...HEALTH_LIMITS }, clock, (connection) => serveOnce(connection, fetch), signal);
    } catch (error) {
      if (signal.aborted) return;
      const remedy = "Stop what holds the port (a kubelet?), or choose another port or address.";
      throw new ConfigError(flag, `cannot listen on ${host} port ${port}: ${reasonOf(error)}`, remedy);
    }
  }
}
