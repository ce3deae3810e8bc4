/** The network side of probes and hooks. Each resolves on success and throws on failure. No proxy is ever used. */

import { connect, isIP, type Socket } from "node:net";
import { connect as connectTls } from "node:tls";
import { int32, message, string } from "../../cri/codec.ts";
import { GrpcChannel } from "../../grpc/client.ts";
import { abortable } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { reasonOf } from "../../system/errors.ts";
import { KUBERNETES_VERSION } from "../../system/version.ts";
import { hostOf, portOf } from "../../values/url.ts";

const MAX_REPLY_BYTES = 16 << 10;
const MAX_REDIRECTS = 10;
const SERVING = 1;

export interface Header {
  name: string;
  value?: string | undefined;
}

async function using<T>(
  socket: Socket,
  where: string,
  signal: AbortSignal,
  talk: (done: (result: T) => void) => void,
): Promise<T> {
  const { promise, resolve, reject } = Promise.withResolvers<T>();
  socket.on("error", (error) => reject(new Error(`${where}: ${reasonOf(error)}`)));
  talk(resolve);
  return abortable(promise, signal).finally(() => socket.destroy());
}

export function knockTcp(host: string, port: number, signal: AbortSignal): Promise<void> {
  const socket = connect({ host, port });
  return using<void>(socket, `dial tcp ${host}:${port}`, signal, (done) => socket.on("connect", done));
}

/** Informational replies, such as 103, come ahead of the real one. */
function finalReply(reply: string): string {
  return reply.replace(/^(HTTP\/1\.\d 1\d\d.*?\r?\n\r?\n)+/s, "");
}

/** The body is read too, since closing on unread data would reset the connection and fill the server's log. */
function isWhole(reply: string): boolean {
  const [, head, body = ""] = /^(.*?)\r?\n\r?\n(.*)$/s.exec(reply) ?? [];
  if (head === undefined) return false;
  const length = /^HTTP\S+ [23]04/.test(head) ? "0" : /^content-length:\s*(\d+)/im.exec(head)?.[1];
  return length === undefined ? /(^|\n)0\r\n\r\n$/.test(body) : body.length >= Number(length);
}

function get(url: URL, headers: Header[], signal: AbortSignal): Promise<string> {
  const secure = url.protocol === "https:";
  const [host, port] = [hostOf(url), portOf(url)];
  // As for the kubelet, a probe asks whether the server is alive, not who it is.
  const socket = secure
    ? connectTls({ host, port, rejectUnauthorized: false, servername: isIP(host) ? undefined : host })
    : connect({ host, port });
  const usual = {
    Host: url.host,
    "User-Agent": `kube-probe/${KUBERNETES_VERSION.slice(1, -2)}`,
    Accept: "*/*",
    Connection: "close",
  };
  const lines = Object.entries(usual)
    .map(([name, value]): Header => ({ name, value }))
    .filter(({ name }) => !headers.some((given) => given.name.toLowerCase() === name.toLowerCase()))
    .concat(headers.filter(({ name, value }) => value || !/^(accept|user-agent)$/i.test(name)))
    .map(({ name, value = "" }) => `${name}: ${value}`.replace(/[\r\n\0]/g, " "));
  return using<string>(socket, `Get "${url.origin}${url.pathname}"`, signal, (done) => {
    let reply = "";
    socket.on("data", (chunk: Buffer) => {
      reply += chunk.toString("latin1");
      if (reply.length >= MAX_REPLY_BYTES || isWhole(finalReply(reply))) done(finalReply(reply));
    });
    socket.on("close", () => done(finalReply(reply)));
    socket.write([`GET ${url.pathname}${url.search} HTTP/1.1`, ...lines, "", ""].join("\r\n"));
  });
}

/** Gives the status. It follows redirects on the same host only, and takes any other as the answer. */
export async function knockHttp(first: URL, headers: Header[], signal: AbortSignal): Promise<number> {
  let url = first;
  for (let redirects = 0; redirects < MAX_REDIRECTS; redirects++) {
    const head = (await get(url, headers, signal)).split(/\r?\n\r?\n/, 1)[0] ?? "";
    const status = Number(/^HTTP\/1\.\d (\d{3})/.exec(head)?.[1]);
    if (!status) throw new Error(`Get "${url.origin}${url.pathname}": the reply is not HTTP`);
    const location = [301, 302, 303, 307, 308].includes(status) ? /^location:\s*(\S+)/im.exec(head)?.[1] : undefined;
    const next = location ? URL.parse(location, url.href) : undefined;
    if (next?.hostname !== first.hostname || !/^https?:$/.test(next.protocol)) return status;
    url = next;
  }
  throw new Error(`stopped after ${MAX_REDIRECTS} redirects`);
}

const HealthRequest = message({ service: [1, string] });
const HealthReply = message({ status: [1, int32] });

export async function knockGrpc(
  host: string,
  port: number,
  service: string,
  timeoutMs: number,
  clock: Clock,
  signal: AbortSignal,
): Promise<void> {
  const channel = new GrpcChannel({ host, port }, clock);
  try {
    const reply = await channel.call(
      "/grpc.health.v1.Health/Check",
      HealthRequest.encode({ service }),
      timeoutMs,
      signal,
    );
    const { status } = HealthReply.decode(reply);
    if (status !== SERVING) throw new Error(`service unhealthy (responded with status ${status})`);
  } finally {
    channel.close();
  }
}
