/** Reads files from a static web server, over the agent's own dialer: its proxies, and its TLS that needs no clock. */
import { proxyFromEnvironment } from "../config/proxy-settings.ts";
import { webRoots } from "../pki/roots.ts";
import type { TrustedTime } from "../pki/trusted-time.ts";
import { ProblemError } from "../problems/problem.ts";
import { onAbort, scoped } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { anonymous } from "../transport/access.ts";
import type { Response } from "../transport/channel.ts";
import { dial } from "../transport/dial/dial.ts";
import { basicLogin } from "../transport/dial/proxy.ts";
import type { Connection, Network } from "../transport/network.ts";

export interface ReleaseServerParts {
  /** The release's folder. A user name and password in it go to that server alone. */
  folder: URL;
  network: Network;
  clock: Clock;
  time: TrustedTime;
  /** For the proxy variables. */
  env: Record<string, string | undefined>;
}

/** The server answered, with something other than the file. */
export class HttpRefusal extends Error {
  constructor(
    url: string,
    readonly status: number,
  ) {
    super(`${url}: the server answered ${status}. Check the URL, and that the whole release has been uploaded.`);
  }
}

/** A file that is not what the signed manifest says. */
export class BadFile extends Error {
  constructor(url: string, why: string) {
    super(`${url} ${why}. Upload the release again.`);
  }
}

/** A reply is given up once a period brings less than this. */
const LEAST_BYTES = 1024;
const PERIOD_MS = 30_000;
const STEP_TIMEOUT_MS = 20_000;
const MAX_REDIRECTS = 5;
const METER_EVERY_MS = 20;
/** What may have arrived and not been handed on yet: headers, and the contents of the socket's buffers. */
const SLACK_BYTES = { least: 64 << 10, most: 8 << 20 };

export class ReleaseServer {
  #open: { origin: string; connection: Connection } | undefined;
  /** What connections that are now closed have received. */
  #closedBytes = 0;

  constructor(private readonly parts: ReleaseServerParts) {}

  /** Without the login. */
  urlOf(file: string): string {
    const { origin, pathname } = this.parts.folder;
    return `${origin}${pathname.replace(/\/*$/, "/")}${file}`;
  }

  /**
   * Asks for a file from byte `from`. Each chunk comes with its position, which starts at 0 if the server has no Range
   * requests. `onChunk` must not be async: the socket waits only while the event loop does.
   */
  read(
    file: string,
    { from, maxBytes }: { from: number; maxBytes: number },
    onChunk: (chunk: Uint8Array, position: number) => void,
    parent: AbortSignal,
  ): Promise<void> {
    const url = this.urlOf(file);
    return scoped(parent, async (signal, abort) => {
      let arrived = 0;
      const watch = (): void => {
        if (arrived < LEAST_BYTES) abort(new ProblemError("connection-timeout", `${url}: the server fell silent`));
        else cancel = this.parts.clock.after(PERIOD_MS, watch);
        arrived = 0;
      };
      // The first period includes the dial.
      let cancel = this.parts.clock.after(2 * PERIOD_MS, watch);
      onAbort(signal, () => cancel());
      let delivered = 0;
      const slackBytes = SLACK_BYTES.least + Math.min(maxBytes, SLACK_BYTES.most);
      const startBytes = this.#receivedBytes();
      // Interim replies, chunk extensions and trailers never reach the body, so the socket's own count decides.
      const meter = (): void => {
        if (this.#receivedBytes() - startBytes <= 2 * delivered + slackBytes)
          stopMeter = this.parts.clock.after(METER_EVERY_MS, meter);
        else abort(new BadFile(url, "comes with far more than the file itself"));
      };
      let stopMeter = this.parts.clock.after(METER_EVERY_MS, meter);
      onAbort(signal, () => stopMeter());
      const response = await this.#follow(new URL(url), from > 0 ? { range: `bytes=${from}-` } : {}, signal);
      if (response.status !== 200 && response.status !== 206) throw new HttpRefusal(url, response.status);
      const start = response.status === 206 ? /^bytes (\d+)-/.exec(response.header("content-range") ?? "")?.[1] : 0;
      let position = Number(start);
      if (!(position <= from)) throw new HttpRefusal(url, response.status);
      for await (const chunk of response.body) {
        onChunk(chunk, position);
        position += chunk.length;
        arrived += chunk.length;
        delivered += chunk.length;
      }
    }).catch((error: unknown) => {
      this.close();
      throw error;
    });
  }

  #receivedBytes(): number {
    return this.#closedBytes + (this.#open?.connection.receivedBytes() ?? 0);
  }

  close(): void {
    this.#closedBytes = this.#receivedBytes();
    this.#open?.connection.forceClose(new Error("finished"));
    this.#open = undefined;
  }

  async #follow(first: URL, headers: Record<string, string>, signal: AbortSignal): Promise<Response> {
    let url = first;
    for (let redirects = 0; ; redirects++) {
      const response = await this.#get(url, headers, signal);
      const isRedirect = [301, 302, 303, 307, 308].includes(response.status) && redirects < MAX_REDIRECTS;
      const next = isRedirect ? URL.parse(response.header("location") ?? "", url.href) : null;
      if (!next || !/^https?:$/.test(next.protocol)) return response;
      // Nothing reads this reply's body.
      this.close();
      url = next;
    }
  }

  async #get(url: URL, own: Record<string, string>, signal: AbortSignal): Promise<Response> {
    const { folder, network, clock, time, env } = this.parts;
    const proxy = proxyFromEnvironment(url, env);
    // Most proxies open tunnels only to port 443, and want a request for plain HTTP sent to themselves.
    const relay = url.protocol === "http:" && proxy?.protocol.startsWith("http") ? proxy : undefined;
    const server = new URL((relay ?? url).origin);
    let connection = this.#open?.origin === server.origin ? this.#open.connection : undefined;
    if (!connection) {
      const access = anonymous({
        server,
        ca: server.protocol === "https:" ? webRoots() : undefined,
        serverName: undefined,
        insecure: false,
        proxy: relay ? undefined : proxy,
      });
      this.close();
      connection = await dial(network, clock, access, { stepTimeoutMs: STEP_TIMEOUT_MS, time }, signal);
      this.#open = { origin: server.origin, connection };
    }
    const headers = {
      "accept-encoding": "identity",
      ...own,
      // A cache could pair a new manifest with an old signature. The other files have the version in their names.
      ...(url.pathname.includes(".json") && { "cache-control": "no-cache" }),
      ...(folder.username && url.origin === folder.origin && { authorization: basicLogin(folder) }),
      ...(relay && { host: url.host, ...(relay.username && { "proxy-authorization": basicLogin(relay) }) }),
    };
    const path = (relay ? url.origin : "") + url.pathname + url.search;
    return connection.send({ method: "GET", path, headers, kind: "call" }, signal);
  }
}
