/** The request of an HTTP probe or hook. No proxy is ever used. */

import { isIP } from "node:net";
import { abortable } from "../../system/async.ts";
import { reasonOf } from "../../system/errors.ts";
import { KUBERNETES_VERSION } from "../../system/version.ts";
import { POST_QUANTUM_CURVES } from "../../values/tls.ts";
import { hostOf } from "../../values/url.ts";

/** As much of a page as the kubelet waits for. */
const MAX_BODY_BYTES = 10 << 10;
/** Go takes replies that are loosely written, such as a shell script's, and pods rely on that. */
const LENIENT = { insecureHTTPParser: true, maxHeaderSize: 256 << 10 };
const MAX_REDIRECTS = 10;

export interface ProbeHeader {
  name: string;
  value?: string | undefined;
}

export interface ProbeReply {
  status: number;
  location: string | undefined;
  /** Its beginning. */
  body: Buffer;
}

/** Names and values in turn. An empty Accept or User-Agent leaves that header out. */
function headerList(url: URL, given: ProbeHeader[]): string[] {
  const usual = {
    Host: url.host,
    "User-Agent": `kube-probe/${KUBERNETES_VERSION.slice(1, -2)}`,
    Accept: "*/*",
    Connection: "close",
  };
  return Object.entries(usual)
    .map(([name, value]): ProbeHeader => ({ name, value }))
    .filter(({ name }) => !given.some((each) => each.name.toLowerCase() === name.toLowerCase()))
    .concat(given.filter(({ name, value }) => value || !/^(accept|user-agent)$/i.test(name)))
    .flatMap(({ name, value = "" }) => [name, Buffer.from(value.replace(/[\r\n\0]/g, " ")).toString("latin1")]);
}

/** The body is read too, since closing on unread data would reset the connection and fill the server's log. */
async function get(url: URL, headers: ProbeHeader[], signal: AbortSignal): Promise<ProbeReply> {
  const { request } = url.protocol === "https:" ? await import("node:https") : await import("node:http");
  const { promise, resolve, reject } = Promise.withResolvers<ProbeReply>();
  // As for the kubelet, a probe asks whether the server is alive, not who it is.
  const tls = {
    rejectUnauthorized: false,
    ecdhCurve: POST_QUANTUM_CURVES,
    servername: isIP(hostOf(url)) ? "" : hostOf(url),
  };
  const asking = request(url, { agent: false, headers: headerList(url, headers), ...tls, ...LENIENT }, (reply) => {
    let size = 0;
    const chunks: Buffer[] = [];
    const {
      statusCode: status = 0,
      headers: { location },
    } = reply;
    const done = (): void => resolve({ status, location, body: Buffer.concat(chunks).subarray(0, MAX_BODY_BYTES) });
    // The status has come, and nothing that follows can change it.
    asking.prependListener("error", done);
    reply.on("error", done).on("close", done);
    reply.on("data", (chunk: Buffer) => {
      chunks.push(chunk);
      size += chunk.length;
      if (size >= MAX_BODY_BYTES) done();
    });
  });
  asking.on("error", (error) => reject(new Error(`Get "${url.origin}${url.pathname}": ${reasonOf(error)}`))).end();
  return abortable(promise, signal).finally(() => asking.destroy());
}

/** It follows redirects on the same host only, and takes any other as the answer. */
export async function probeHttp(first: URL, given: ProbeHeader[], signal: AbortSignal): Promise<ProbeReply> {
  let url = first;
  for (let redirects = 0; redirects < MAX_REDIRECTS; redirects++) {
    const reply = await get(url, given, signal);
    const location = [301, 302, 303, 307, 308].includes(reply.status) && reply.location;
    const next = location ? URL.parse(location, url.href) : undefined;
    if (next?.hostname !== first.hostname || !/^https?:$/.test(next.protocol)) return reply;
    url = next;
  }
  throw new Error(`stopped after ${MAX_REDIRECTS} redirects`);
}
